"""Gathering on a device, with the CPU as that device."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import offrl
from offrl.data.dataset import store_of
from offrl.replay.resident import Resident, device_bytes, resident_if_it_fits
from offrl.replay.samplers import Sampling
from offrl.replay.stream import Needs, Stream
from offrl.replay.table import map_store
from offrl.replay.windows import Windows
from tests.counting import counting_rows
from tests.gpu_cases import assert_resident_equals_windows, awkward_data
from tests.scripted_cuda import ScriptedCuda

CPU = torch.device("cpu")


def test_windows_equal_the_hosts_bit_for_bit(store_path):
    assert_resident_equals_windows(awkward_data(store_path), CPU)


@pytest.mark.parametrize("lengths", [[1], [5], [1, 2] * 1500], ids=["one row", "one episode", "several chunks"])
def test_stores_of_any_size(tmp_path, lengths):
    assert_resident_equals_windows(offrl.from_arrays(tmp_path / "d.h5", **counting_rows(lengths)), CPU)


def test_several_action_columns_are_recoded_as_one(tmp_path):
    rows = counting_rows([3, 2])
    rows["action"] = {"gear": np.arange(5), "steer": np.arange(10.0).reshape(5, 2)}
    space = Dict(gear=Discrete(5), steer=Box(0, 9, (2,), np.float64))
    table = map_store(store_of(offrl.from_arrays(tmp_path / "d.h5", **rows, action_space=space)))

    def recode(columns):
        return columns["action/gear"] * 100 + columns["action/steer"][:, 1]

    stream = Stream(table, Needs(rows=5, recode_actions=recode), Sampling("shuffle", 0))
    for reader in (stream, Resident(Windows(table, 1, 0.9), CPU, recode)):
        fields = reader.read(np.array([0, 2, 3]), np.ones(3, np.float32))
        assert fields["action"].tolist() == [1, 205, 307]
        assert fields["next_action"].tolist() == [103, 205, 409]
        assert not any("/" in name for name in fields)


def test_a_dataset_may_take_half_of_the_free_memory(tmp_path, monkeypatch):
    table = map_store(store_of(offrl.from_arrays(tmp_path / "d.h5", **counting_rows([3, 2]))))
    size = (5 + 2) * 4 + 5 * (8 + 8 + 1 + 1) + 2 * 8  # observations; action, reward and flags; episodes' ends
    assert device_bytes(table) == size and resident_if_it_fits(Windows(table, 1, 0.9), CPU) is None
    ScriptedCuda(monkeypatch)
    for free in (2 * size, 2 * size - 1):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, free=free: (free, 10**9))
        assert bool(resident_if_it_fits(Windows(table, 1, 0.9), CPU)) == (free == 2 * size)
    monkeypatch.setenv("OFFRL_GPU_DATA_GB", "lots")
    with pytest.raises(offrl.OffrlError, match="number of gigabytes"):
        resident_if_it_fits(Windows(table, 1, 0.9), CPU)


def test_a_loader_gives_the_same_batches_from_the_device(tmp_path, monkeypatch):
    data = awkward_data(tmp_path / "d.h5")
    expected = list(offrl.Loader(data, 16, 3, frame_stack=2).epoch())
    cuda = ScriptedCuda(monkeypatch)
    found = list(offrl.Loader(data, 16, 3, frame_stack=2).epoch())
    assert cuda.kept_for, "nothing was sent to the device"
    for name in offrl.Batch.__slots__:
        torch.testing.assert_close(*([getattr(b, name) for b in side] for side in (found, expected)), rtol=0, atol=0)
