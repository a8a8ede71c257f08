import numpy as np
import pytest
import torch

from offrl.nets.uploads import Uploader
from tests.scripted_cuda import Event, ScriptedCuda


@pytest.mark.parametrize("waits", [True, False], ids=["as written", "without the wait"])
def test_two_buffers_take_turns_and_neither_is_overwritten_while_a_copy_reads_it(monkeypatch, waits):
    cuda = ScriptedCuda(monkeypatch)
    cuda.main.is_behind, uploader = True, Uploader(torch.device("cpu"))
    if not waits:
        monkeypatch.setattr(Event, "synchronize", lambda event: None)
    blocks = [np.full((rows, 2), i + 1, np.uint8) for i, rows in enumerate([4, 4, 4, 1, 4, 9])]
    sent = [uploader.send({"image": block})["image"] for block in blocks]

    side = uploader._stream
    assert side.done == (4 if waits else 0) and not cuda.main.copies
    first, second, *later = (source.data_ptr() for _, source in side.copies)
    assert first != second and later[:3] == [first, second, first]
    assert cuda.kept_for == [cuda.main] * 6 and {tensor.dtype for tensor in sent} == {torch.uint8}
    side.finish(6)
    assert ([tensor.tolist() for tensor in sent] == [block.tolist() for block in blocks]) == waits
