import copy
import dataclasses
import gc
import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offrl
from offrl import Loader, OffrlError
from offrl.replay.samplers import SAMPLERS
from tests.counting import counting_rows, rows_of

RANDOM_SAMPLERS = [name for name in SAMPLERS if name != "sequential"]


def fill(ring, count):
    rows = counting_rows([count])
    for row in range(count):
        ring.add(**rows_of(rows, row))
    return ring


def ring_of(count, capacity=5000):
    return fill(offrl.RingBuffer(capacity, Box(-np.inf, np.inf, (1,)), Discrete(3)), count)


@pytest.fixture(params=["store", "ring"])
def source(request, tmp_path):
    """Makes a source of so many rows, in which obs is the row's number."""
    if request.param == "ring":
        return ring_of
    return lambda count: offrl.from_arrays(tmp_path / f"{count}.h5", **counting_rows([count]))


def drawn(loader, batches):
    return torch.cat([batch.index for batch in itertools.islice(loader, batches)]).numpy()


@pytest.mark.parametrize("sampler", RANDOM_SAMPLERS)
def test_an_epoch_has_each_filled_row_once_in_a_fresh_order(source, sampler):
    loader = Loader(source(1000), batch_size=64, sampler=sampler)
    epochs = [list(loader.epoch()) for _ in range(2)]
    assert [len(batch.reward) for batch in epochs[0]] == [64] * 15 + [40]
    assert len(loader) == 16
    first, second = (torch.cat([batch.obs[:, 0] for batch in epoch]).tolist() for epoch in epochs)
    assert sorted(first) == sorted(second) == list(range(1000))
    assert first != second


@pytest.mark.parametrize("count", [1, 2, 63, 64, 65, 129])
def test_endless_shuffling_serves_whole_permutations_in_full_batches(source, count):
    epochs = drawn(Loader(source(count), batch_size=7), count).reshape(7, count)
    assert (np.sort(epochs) == np.arange(count)).all()


def assert_even(counts):
    """Pearson's statistic is within five deviations of what independent draws give."""
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), counts.size - 1
    assert statistic < freedom + 5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("count", [5, 64, 100])
def test_shuffling_favours_no_position_and_no_neighbour(count):
    epochs = drawn(Loader(ring_of(count), batch_size=count * 4000), 1).reshape(4000, count)
    assert_even(np.bincount((epochs * count + np.arange(count)).ravel()))
    pairs = np.bincount((epochs[:, :-1] * count + epochs[:, 1:]).ravel(), minlength=count**2)
    assert_even(pairs.reshape(count, count)[~np.eye(count, dtype=bool)])


def test_uniform_draws_are_even_and_with_replacement(source):
    index = drawn(Loader(source(50), batch_size=500, sampler="uniform"), 100)
    assert_even(np.bincount(index, minlength=50))
    assert (index[1:] == index[:-1]).mean() == pytest.approx(1 / 50, rel=0.15)


@pytest.mark.parametrize("sampler", RANDOM_SAMPLERS)
def test_the_seed_decides_the_rows(source, sampler):
    data = source(100)
    first, again, other = (drawn(Loader(data, 8, sampler=sampler, seed=seed), 20).tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_loader_sees_rows_that_are_added_to_its_ring(sampler):
    ring = ring_of(3, capacity=10)
    loader = Loader(ring, batch_size=200, sampler=sampler)
    assert set(loader.sample().obs[:, 0].tolist()) == {0, 1, 2}
    fill(ring, 25)
    assert set(loader.sample().obs[:, 0].tolist()) == set(range(15, 25))


def test_priorities_set_the_frequencies_and_weights_anneal_to_undo_them(source):
    loader = Loader(source(5), batch_size=2000, sampler="prioritized", alpha=0.5, beta=0.5, beta_batches=2)
    loader.update_priorities(torch.arange(5), torch.tensor([1.0, -4, 9, 16, 100], requires_grad=True))
    priority = np.array([1, 2, 3, 4, 10])
    for beta in (0.5, 0.75, 1, 1):
        batch = loader.sample()
        np.testing.assert_allclose(np.bincount(batch.index), 100 * priority, atol=2)
        np.testing.assert_allclose(batch.weight, priority[batch.index.numpy()] ** -float(beta), rtol=1e-5)


def test_a_new_row_gets_the_highest_priority_even_where_it_replaces_a_low_one():
    ring = ring_of(3, capacity=3)
    loader = Loader(ring, batch_size=900, sampler="prioritized", alpha=1)
    loader.sample()
    fill(ring, 1)
    loader.update_priorities([0, 1, 2], [0, 1, 4])  # the errors of the batch drawn before
    np.testing.assert_allclose(np.bincount(loader.sample().index), [400, 100, 400], atol=2)


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [([0, 1], [1], "one error a row"), ([3], [1], "0 to 2"), ([-1], [1], "0 to 2"), ([0], [np.nan], "NaN")],
)
def test_bad_priorities_are_refused(index, error, message):
    with pytest.raises(OffrlError, match=message):
        Loader(ring_of(3), sampler="prioritized").update_priorities(index, error)


@pytest.mark.parametrize(
    "setting",
    [{"batch_size": 0}, {"n_step": 1.5}, {"gamma": 2}, {"sampler": "shufle"}, {"device": "gpu"}, {"frame_stack": 33}],
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(OffrlError, match=next(iter(setting))):
        Loader(ring_of(3), **setting)


def tensors(batch):
    values = (getattr(batch, field.name) for field in dataclasses.fields(batch))
    return [value for value in values if value is not None]


def test_a_batch_outlives_later_batches_and_its_source_and_can_be_written_to(source):
    data = source(100)
    loader = Loader(data, batch_size=8)
    batch = loader.sample()
    kept = copy.deepcopy(tensors(batch))
    for later in itertools.islice(loader, 300):
        assert later.obs[:, 0].tolist() == later.index.tolist()
        for tensor in tensors(later):
            tensor.zero_()
    del data, loader
    gc.collect()
    torch.testing.assert_close(tensors(batch), kept)


def test_every_tensor_is_delivered_to_the_device(source):
    batch = Loader(source(9), batch_size=1, device="meta").sample()
    assert {(tensor.device.type, len(tensor)) for tensor in tensors(batch)} == {("meta", 1)}


def test_a_loader_keeps_the_rows_on_disk(store_path):
    data = offrl.from_arrays(store_path, **counting_rows([1000] * 500))
    next(Loader(data).epoch())  # compiles
    tracemalloc.start()
    next(Loader(data).epoch())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000 < offrl.info(data)["bytes"]


def test_a_data_loader_that_would_batch_again_is_told_not_to(data):
    with pytest.raises(offrl.OffrlError, match="Pass batch_size=None"):
        next(iter(torch.utils.data.DataLoader(offrl.Loader(data))))


def test_sequential_batches_go_through_the_rows_in_order_and_begin_again(data):
    loader = offrl.Loader(data, batch_size=60, sampler="sequential")
    assert [*loader.sample().index.tolist(), *loader.sample().index.tolist()] == [*range(100), *range(20)]
    assert [index for batch in loader.epoch() for index in batch.index.tolist()] == list(range(100))
