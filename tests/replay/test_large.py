import itertools
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.utils.data import DataLoader

import offrl
from offrl import Loader, OffrlError
from offrl.data.dataset import store_of
from offrl.replay import prefetching, samplers, table
from tests.counting import counting_rows
from tests.replay.test_loader import drawn, ring_of


@pytest.fixture
def data(tmp_path):
    return offrl.from_arrays(tmp_path / "d.h5", **counting_rows([1003]))


@pytest.fixture
def small_blocks(monkeypatch, data):
    """Blocks of 16 rows, and 9 windows of 7 blocks."""
    monkeypatch.setattr(samplers, "WINDOW_BLOCKS", 7)
    monkeypatch.setattr(samplers, "BLOCK_BYTES", 16 * table.map_store(store_of(data)).row_bytes())


def test_blocks_serve_each_row_once_from_a_few_blocks_at_a_time_and_resume(data, small_blocks):
    rows = table.map_store(store_of(data))
    epochs = samplers.Blocks(rows, 1).draw(3 * 1003)[0].reshape(3, 1003)
    assert (np.sort(epochs) == np.arange(1003)).all() and (epochs[0] != epochs[1]).mean() > 0.9
    assert len(set(epochs[0, :100] // 16)) == 7
    state, pieces = samplers.Blocks(rows, 1).state(), []
    for _ in range(51):
        (resumed := samplers.Blocks(rows, 1)).restore(state)
        pieces.append(resumed.draw(59)[0])
        state = resumed.state()
    np.testing.assert_array_equal(np.concatenate(pieces), epochs.ravel())


@pytest.mark.parametrize("sampler", ["shuffle", "uniform", "blocks"])
def test_cold_rows_are_requested_before_they_are_drawn_and_warm_ones_never(data, small_blocks, monkeypatch, sampler):
    monkeypatch.setattr(prefetching, "ROWS_BETWEEN_LOOKS", 8)
    monkeypatch.setattr(table, "available_memory", lambda: 1000)
    rows, requested, start = table.map_store(store_of(data)), set(), prefetching.Prefetcher._start

    def note(self, starts, stops):
        requested.update(*map(range, starts, stops))
        start(self, starts, stops)

    monkeypatch.setattr(prefetching.Prefetcher, "_start", note)
    for is_cold in (False, True):
        monkeypatch.setattr(prefetching, "disk_reads", itertools.count(step=int(is_cold)).__next__)
        own, plain = (samplers.Sampling(sampler, 1)(rows) for _ in range(2))
        prefetcher, expected = prefetching.Prefetcher(rows, own, 0, 1), plain.draw(328)[0].reshape(-1, 8)
        for now, following in itertools.pairwise(expected):
            prefetcher.expect(8)
            np.testing.assert_array_equal(own.draw(8)[0], now)
            assert {*now, *following} <= requested if is_cold else not requested
        assert len(requested) < 700


@pytest.mark.parametrize("how", [{}, {"persistent_workers": True}])
def test_workers_repeat_no_row_within_an_epoch_and_no_order_across_them(data, how):
    (loader := Loader(data, batch_size=59)).sample()
    batches = DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context="fork", **how)
    first, second = (drawn(batches, 17).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(1003)) and first != second


def test_a_spawned_worker_gives_the_rows_of_forked_ones(data):
    found = []
    for context, count in [("spawn", 1), ("fork", 2)]:
        how = {"num_workers": count, "multiprocessing_context": context, "generator": torch.Generator().manual_seed(1)}
        batches = itertools.islice(DataLoader(Loader(data, 59), batch_size=None, **how), 17)
        found.append(torch.cat([batch.obs[:, 0] for batch in batches]).tolist())
    assert found[0] == found[1] and sorted(found[0]) == list(range(1003))


def test_workers_refuse_what_changes_in_the_main_process(data):
    buffer = offrl.RingBuffer(5, Box(0, 1, (1,)), Discrete(2))
    for loader, cause in [(Loader(data, sampler="prioritized"), "priorities"), (Loader(buffer), "buffer")]:
        batches = iter(DataLoader(loader, batch_size=None, num_workers=1, multiprocessing_context="fork"))
        with pytest.raises(OffrlError, match=f"{cause}. Use num_workers=0"):
            next(batches)
        batches._shutdown_workers()  # the garbage collector would wait 5 s for them


def test_a_pickled_loader_goes_on_where_it_was_unless_its_store_changed(data):
    for loader in (Loader(ring_of(20), 8), Loader(data, 8)):
        loader.sample()
        copy = pickle.loads(saved := pickle.dumps(loader))
        assert all(torch.equal(copy.sample().obs, loader.sample().obs) for _ in range(200))
    offrl.from_arrays(data.path, **counting_rows([3]), append=True)
    with pytest.raises(OffrlError, match="has changed"):
        pickle.loads(saved)
