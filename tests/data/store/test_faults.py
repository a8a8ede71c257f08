"""Other processes, read-only places, and files that have lost their end."""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest

import offrl
from offrl import OffrlError
from offrl.data.checks.check import check
from offrl.data.store import maps
from tests.counting import assert_same, counting_rows, joined

ROWS = counting_rows([5, 2500])

ENDLESS_WRITER = """
import itertools, sys
from pathlib import Path
from offrl.data.store.reader import Store
from offrl.data.store.writer import Writer
from tests.counting import counting_rows

path = Path(sys.argv[1])
with Writer(path, Store(path).header.schema, source={}, expected_rows=0, append=True) as writer:
    print("locked", flush=True)
    for episode in itertools.count(1):
        rows = counting_rows([300], episode)
        writer.append(rows, {"obs": rows["next_obs"][-1:]})
        writer.commit()
"""


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def whole_episodes(path):
    data = offrl.open_dataset(path)
    assert_same(data.transitions(), counting_rows([300] * (len(data) // 300)))
    return len(data) // 300


def test_another_process_that_appends_can_be_read_blocks_writers_and_can_be_killed(store_path):
    offrl.from_arrays(store_path, **counting_rows([300]))
    command = [sys.executable, "-c", ENDLESS_WRITER, store_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]) as process:
        try:
            assert process.stdout.readline() == b"locked\n"
            for mode in ("append", "overwrite"):
                with pytest.raises(OffrlError, match="another writer"):
                    offrl.from_arrays(store_path, **ROWS, **{mode: True})
            seen, deadline = [1], time.monotonic() + 30
            while len(set(seen)) < 5 and time.monotonic() < deadline:
                seen.append(whole_episodes(store_path))
        finally:
            process.kill()
    assert seen == sorted(seen) and len(set(seen)) == 5
    kept = whole_episodes(store_path)
    assert kept >= seen[-1]
    offrl.from_arrays(store_path, **counting_rows([300], kept), append=True)
    assert whole_episodes(store_path) == kept + 1


@contextmanager
def obeying_permissions():
    """Root ignores a file's mode through two Linux capabilities. This thread does without them meanwhile."""
    if os.geteuid() != 0:
        yield
        return
    if sys.platform != "linux":
        pytest.skip("root ignores permissions")
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)


@contextmanager
def read_only(folder):
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    try:
        with obeying_permissions():
            for path in paths:
                with pytest.raises(PermissionError):
                    (path / "probe" if path.is_dir() else path).open("ab")
            yield
    finally:
        for path in paths:
            path.chmod(0o755)


@pytest.mark.parametrize("compress", [False, True])
def test_a_read_only_store_trains_and_refuses_an_append(store_path, tmp_path_factory, monkeypatch, compress):
    monkeypatch.setattr(maps, "MOST_BYTES_IN_MEMORY", 9000)
    offrl.from_arrays(store_path, **ROWS, compress=compress)
    runs, how = tmp_path_factory.mktemp("runs"), {"updates": 2, "hidden": (4,), "engine": "eager", "progress": False}
    offrl.train("dqn", data=store_path, out=runs / "writable", **how)
    shutil.rmtree(maps.cache_folder())
    with read_only(store_path.parent):
        offrl.train("dqn", data=store_path, out=runs / "read-only", **how)
        assert check(store_path)["transitions"] == 2505
        with pytest.raises(OffrlError, match="Cannot write .*Permission denied"):
            offrl.from_arrays(store_path, **ROWS, append=True)
    assert_same(*(offrl.load_policy(run).q_values(ROWS["obs"]) for run in runs.iterdir()))


def test_a_store_that_may_not_be_read_gives_a_message(store_path):
    offrl.from_arrays(store_path, **ROWS)
    (store_path / "obs" / "c.1.0" if store_path.is_dir() else store_path).chmod(0)
    with obeying_permissions(), pytest.raises(OffrlError, match="Cannot read .*Permission denied"):
        offrl.Dataset(store_path).transitions()


def test_an_interrupted_overwrite_in_a_read_only_folder_says_where_the_store_is(tmp_path):
    offrl.from_arrays(tmp_path / "d.zarr", **ROWS).path.rename(tmp_path / ".d.zarr.replaced")
    with read_only(tmp_path), pytest.raises(OffrlError, match=r"as .*\.d\.zarr\.replaced.*Rename or copy it"):
        offrl.open_dataset(tmp_path / "d.zarr")


@pytest.mark.parametrize("compress", [False, True])
def test_a_file_cut_at_any_length_is_named_and_never_read_as_data(store_path, compress):
    offrl.from_arrays(store_path, **ROWS, compress=compress)
    for file in [path for path in store_path.rglob("*") if path.is_file()] or [store_path]:
        content = file.read_bytes()
        size = len(content.rstrip()) if file.suffix == ".json" else len(content)
        lengths = {0, size // 2, size - 1}
        if file == store_path:
            lengths |= {*range(0, 64, 3), *range(0, size, size // 60)}
        elif file.name == "zarr.json" and file.parent.name not in (store_path.name, "obs"):
            continue
        for length in lengths:
            file.write_bytes(content[:length])
            cause = (
                "is damaged: the file is cut short" if file == store_path and length else "is (damaged|not an offrl)"
            )
            with pytest.raises(OffrlError, match=f"{store_path.name} {cause}"):
                offrl.open_dataset(store_path).transitions()
        file.write_bytes(content)


def test_a_missing_hdf5_chunk_or_column_is_named(tmp_path):
    path = offrl.from_arrays(tmp_path / "d.h5", **ROWS).path
    with h5py.File(path, "r+") as file:
        file["reward"].resize(1024, axis=0)
        file["reward"].resize(2505, axis=0)  # h5py would now read zeros
    with pytest.raises(OffrlError, match='chunk 1 of "reward" is missing'):
        offrl.open_dataset(path)
    for stand_in, message in [(h5py.ExternalLink("other.h5", "obs"), "is a link"), (ROWS["obs"], "is not laid out")]:
        with h5py.File(path, "r+") as file:
            del file["obs"]
            file["obs"] = stand_in
        with pytest.raises(OffrlError, match=f'column "obs" .*{message}'):
            offrl.open_dataset(path)


def test_a_chunk_wiped_to_zeros_is_not_read_as_zeros(store_path):
    offrl.from_arrays(store_path, **ROWS)
    file, offset = store_path / "reward" / "c.1", 0
    if store_path.is_file():
        with h5py.File(file := store_path) as content:
            offset = content["reward"].id.get_chunk_info(1).byte_offset
    with file.open("r+b") as content:
        content.seek(offset)
        content.write(bytes(1024 * 8 + 4))  # its checksum too
    data = offrl.open_dataset(store_path)
    for _ in range(2):
        with pytest.raises(OffrlError, match='damaged: .*"reward" .* checksum'):
            data.transitions(1500, 1510)


def test_a_chunk_in_the_wrong_place_is_found_by_check_and_is_not_copied(store_path, tmp_path):
    offrl.from_arrays(store_path, **joined(ROWS, ROWS))
    if store_path.is_dir():
        shutil.copy(store_path / "reward" / "c.0", store_path / "reward" / "c.1")
    else:
        with h5py.File(store_path, "r+") as file:
            file["reward"][1024:2048] = np.array(file["reward"][:1024])
    out = tmp_path / "out.h5"
    for use in (
        check,
        lambda path: offrl.open_dataset(path).transitions(),
        lambda path: offrl.convert(path, out),
        lambda path: offrl.filter(path, out, max_length=5),
        lambda path: offrl.relabel(path, out, lambda rows: rows["reward"]),
    ):
        with pytest.raises(OffrlError, match='column "reward" does not match the checksum'):
            use(store_path)
    assert not out.exists()
