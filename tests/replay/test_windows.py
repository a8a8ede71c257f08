"""n-step windows on stores and on the ring buffer, against a naive walk over a list of transitions."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import offrl
from offrl import OffrlError
from offrl.replay.ring import Ring, table_of
from tests.counting import counting_rows, rows_of, samples_of

SPACES = Box(-np.inf, np.inf, (1,)), Discrete(3)


def masked_rows(lengths):
    rows = counting_rows(lengths)
    return rows | {"action_mask": rows["obs"] % 3 != range(3), "next_action_mask": rows["next_obs"] % 3 != range(3)}


def naive_window(rows, row, n_step, gamma, frames):
    ended = lambda at: rows["terminated"][at] or rows["truncated"][at]  # noqa: E731
    first = last = row
    while first > 0 and not ended(first - 1):
        first -= 1
    while last - row + 1 < n_step and not ended(last) and last + 1 < len(rows["obs"]):
        last += 1
    history = [rows["obs"][first]] * frames + list(rows["next_obs"][first : last + 1])
    stacks = [history[at - first : at - first + frames] for at in (row, last + 1)]
    goes_on = not ended(last) and last + 1 < len(rows["obs"])
    return {
        "obs": stacks[0] if frames > 1 else stacks[0][0],
        "next_obs": stacks[1] if frames > 1 else stacks[1][0],
        "action": rows["action"][row],
        "reward": sum(gamma**k * reward for k, reward in enumerate(rows["reward"][row : last + 1])),
        "discount": 0 if rows["terminated"][last] else gamma ** (last - row + 1),
        "has_next_action": goes_on,
        "next_action": rows["action"][last + 1 if goes_on else row],
        "action_mask": rows["action_mask"][row],
        "next_action_mask": rows["next_action_mask"][last],
    }


def assert_matches_naive(data, rows, n_step, frames):
    (batch,) = offrl.Loader(data, 10_000, n_step, 0.9, frame_stack=frames).epoch()
    held = {row % len(data): row for row in range(len(rows["obs"]))}  # the newest row at each position
    assert sorted(batch.index.tolist()) == sorted(held)
    windows = [naive_window(rows, held[index], n_step, 0.9, frames) for index in batch.index.tolist()]
    for name in windows[0]:
        expected = np.array([window[name] for window in windows], float)
        np.testing.assert_allclose(getattr(batch, name).numpy(), expected, rtol=1e-7, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("compress", [False, True])
def test_windows_on_a_store_of_several_chunks(store_path, compress):
    rows = masked_rows(np.random.default_rng(0).choice([1, 1, 1, 1, 2, 7], 1100))
    data = offrl.from_arrays(store_path, **rows, compress=compress)
    for n_step, frames in [(1, 1), (3, 4), (50, 1)]:
        assert_matches_naive(data, rows, n_step, frames)


@pytest.mark.parametrize(("capacity", "n_step", "frames"), [(1, 3, 2), (7, 1, 1), (7, 3, 4), (40, 5, 32), (500, 3, 3)])
def test_windows_on_a_ring_as_it_fills_and_wraps(capacity, n_step, frames):
    rows = masked_rows([3, 90, *np.random.default_rng(0).integers(1, 5, 60)])
    ring = offrl.RingBuffer(capacity, *SPACES, masks=True)
    for row in range(len(rows["obs"])):
        ring.add(**rows_of(rows, row))
        assert len(ring) == min(row + 1, capacity)
        if capacity < 10 or row % 7 == 0:
            assert_matches_naive(ring, rows_of(rows, slice(row + 1)), n_step, frames)


def test_a_time_limit_keeps_its_discount_and_both_flags_mean_terminal(tmp_path):
    flags = {"terminated": np.array([0, 0, 0, 1]), "truncated": np.array([0, 1, 0, 1])}
    data = offrl.from_arrays(tmp_path / "d.h5", **counting_rows([2, 2]) | flags | {"reward": [1, 2, 4, 8]})
    (batch,) = offrl.Loader(data, n_step=3, gamma=0.5).epoch()
    order = batch.index.argsort()
    assert batch.reward[order].tolist() == [2, 2, 8, 8]
    assert batch.discount[order].tolist() == [0.25, 0.5, 0, 0]
    assert batch.next_obs[order, 0].tolist() == [2, 2, 102, 102]


def test_a_jump_in_a_ring_cuts_the_episode_off():
    ring = offrl.RingBuffer(9, *SPACES)
    for obs in (0, 1, 100):
        ring.add([obs], 0, 1, [obs + 1], False)
    (batch,) = offrl.Loader(ring, n_step=3, gamma=0.5).epoch()
    assert batch.next_obs[batch.index.argsort(), 0].tolist() == [2, 2, 101]
    assert batch.discount[batch.index.argsort()].tolist() == [0.25, 0.5, 0.5]


@pytest.mark.parametrize("saved_at", [5, 42, 43, 70])
def test_a_restored_ring_goes_on_as_if_never_saved(saved_at):
    rows, buffer = masked_rows([4] * 20), offrl.RingBuffer(10, *SPACES, masks=True)
    earlier = Ring(10, table_of(buffer).schema)
    earlier.extend(rows_of(rows, slice(saved_at)))
    buffer._ring.restore(earlier.state())
    buffer._ring.extend(rows_of(rows, slice(saved_at, saved_at + 3)))
    assert_matches_naive(buffer, rows_of(rows, slice(saved_at + 3)), 3, 4)


def test_a_ring_refuses_bad_transitions_and_sampling_when_empty():
    ring = offrl.RingBuffer(5, *SPACES)
    for changes in ({"reward": np.nan}, {"action": 3}, {"obs": [1, 2]}, {"action_mask": [1, 1, 1]}):
        with pytest.raises(OffrlError, match=next(iter(changes)).removeprefix("action_")):
            ring.add(**rows_of(counting_rows([2]), 0) | changes)
    with pytest.raises(OffrlError, match="empty"):
        offrl.Loader(ring).sample()
    with pytest.raises(OffrlError, match="Discrete"):
        offrl.RingBuffer(5, SPACES[0], SPACES[0], masks=True)


def test_structured_values_arrive_nested_in_the_dtypes_that_torch_expects(store_path):
    parts = Tuple([Discrete(5, start=-2), Box(-1, 1, (2,), np.float64), MultiBinary(2)])
    space = Dict({"a/b": Box(0, 255, (8, 8, 3), np.uint8), "parts": parts})
    obs, action = samples_of(space, 4), samples_of(parts, 4, seed=1)
    rows = {"obs": obs, "action": action, "reward": np.ones(4), "terminated": [0, 0, 0, 1]}
    data = offrl.from_arrays(store_path, **rows, observation_space=space, action_space=parts)
    batch = offrl.Loader(data, batch_size=4).sample()
    found = [batch.obs["a/b"], *batch.obs["parts"], *batch.action]
    dtypes = [torch.uint8, *[torch.int64, torch.float32, torch.int64] * 2]
    for tensor, values, dtype in zip(found, [obs["a/b"], *obs["parts"], *action], dtypes, strict=True):
        torch.testing.assert_close(tensor, torch.tensor(values, dtype=dtype)[batch.index], rtol=0, atol=0)
