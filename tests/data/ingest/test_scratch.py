import subprocess
import sys

from offrl.data.ingest.scratch import Scratch

KILLED = """
import os, pathlib, sys
from offrl.data.ingest.scratch import Scratch
scratch = Scratch(pathlib.Path(sys.argv[1]))
(scratch.folder / "rows").write_text("1")
os.kill(os.getpid(), 9)
"""


def test_what_a_killed_process_left_is_removed_and_what_a_live_one_uses_is_not(tmp_path):
    with Scratch(tmp_path) as live:
        (live.folder / "rows").write_text("1")
        subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=False)
        assert len(list(tmp_path.glob("*/rows"))) == 2
        with Scratch(tmp_path):
            assert list(tmp_path.iterdir()) == [live.folder]
    assert list(tmp_path.iterdir()) == []
