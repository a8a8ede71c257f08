"""Sequences and returns-to-go on stores and rings, against a naive walk over a list of transitions."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import offrl
from offrl import OffrlError
from offrl.data.dataset import store_of
from offrl.replay.returns import Returns
from offrl.replay.ring import Ring, table_of
from offrl.replay.samplers import Sampling
from offrl.replay.stream import Needs, Stream
from offrl.replay.table import map_store
from tests.counting import counting_rows, rows_of
from tests.replay.test_windows import SPACES, masked_rows, naive_window
from tests.scripted_cuda import ScriptedCuda


def random_rows(lengths):
    rows = masked_rows(lengths)
    return rows | {"reward": np.random.default_rng(0).normal(size=len(rows["reward"]))}


def naive_returns(rows, gamma):
    returns, total = [], 0.0
    for reward, ended in zip(rows["reward"][::-1], (rows["terminated"] | rows["truncated"])[::-1], strict=True):
        total = reward if ended else reward + gamma * total
        returns.append(total)
    return np.array(returns[::-1])


def naive_sequence(rows, drawn, oldest, length, lookback, n_step, frames):
    """Return the fields of each real step."""
    ended = rows["terminated"] | rows["truncated"]
    returns = naive_returns(rows, 0.9)
    start = drawn
    while start > 0 and not ended[start - 1]:
        start -= 1
    steps = []
    for row in range(max(drawn - lookback, start, oldest), len(ended)):
        step = naive_window(rows, row, n_step, 0.9, frames) | {"step": row - start, "return_to_go": returns[row]}
        step["last_action"] = rows["action"][row - 1] if row > start else 0
        step["last_reward"] = rows["reward"][row - 1] if row > start else 0
        steps.append(step | {"weight": 1})
        if ended[row] or len(steps) == length:
            break
    return steps


def loader_of(data, length, lookback, n_step, frames):
    options = {"sequence_length": length, "lookback": lookback, "returns_to_go": True, "frame_stack": frames}
    return offrl.Loader(data, 16, n_step, 0.9, **options)


def assert_matches_naive(loader, rows, held, length, *options):
    count = len(rows["obs"])
    row_at = {row % held: row for row in range(count)}  # the newest row at each position
    found, expected, seen = {}, {}, []
    for batch in loader.epoch():
        for b, index in enumerate(batch.index.tolist()):
            seen.append(index)
            real = naive_sequence(rows, row_at[index], count - held, length, *options)
            zeros = dict.fromkeys(["weight", "reward", "discount", "return_to_go", "has_next_action", "valid"], 0)
            steps = [step | {"valid": 1} for step in real] + [real[-1] | zeros] * (length - len(real))
            for name in steps[0]:
                found.setdefault(name, []).append(getattr(batch, name)[b].numpy())
                expected.setdefault(name, []).append([step[name] for step in steps])
    assert sorted(seen) == list(range(held))
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], np.array(values, float), rtol=1e-7, err_msg=name)


@pytest.mark.parametrize("options", [(1, 0, 1, 1), (5, 0, 1, 1), (5, 4, 3, 2), (12, 3, 2, 1)], ids=str)
def test_sequences_on_a_store(tmp_path, options):
    rows = random_rows(np.random.default_rng(0).choice([1, 2, 5, 6, 20], 22))
    data = offrl.from_arrays(tmp_path / "d.h5", **rows)
    assert_matches_naive(loader_of(data, *options), rows, len(data), *options)


@pytest.mark.parametrize(("capacity", "options"), [(1, (3, 2, 2, 2)), (7, (4, 2, 1, 1)), (20, (6, 5, 3, 32))], ids=str)
def test_sequences_on_a_ring_as_it_fills_and_wraps(capacity, options):
    rows = random_rows([3, 60, *np.random.default_rng(0).integers(1, 6, 45)])
    ring = offrl.RingBuffer(capacity, *SPACES, masks=True)
    loader = loader_of(ring, *options)
    for row in range(len(rows["obs"])):
        ring.add(**rows_of(rows, row))
        if row % (1 + capacity // 3) == 0:
            assert_matches_naive(loader, rows_of(rows, slice(row + 1)), len(ring), *options)


def test_a_ring_counts_steps_from_an_episodes_start_after_overwriting_it():
    ring = offrl.RingBuffer(4, *SPACES)
    loader = offrl.Loader(ring, 4, sequence_length=1)
    for episode in range(40):
        for step in range(3):
            ring.add([step], 0, episode, [step + 1], step == 2)
            (batch,) = loader.epoch()
            assert batch.step.tolist() == batch.obs[..., 0].tolist()


@pytest.mark.parametrize("gamma", [0.0, 0.9, 1.0])
def test_returns_on_a_store_of_several_chunks(store_path, gamma):
    rows = random_rows([128, 1, 127, 129, 2500, 1, 1, 300, 141])
    data = offrl.from_arrays(store_path, **rows)
    (batch,) = offrl.Loader(data, 10_000, 3, gamma, returns_to_go=True).epoch()
    np.testing.assert_allclose(batch.return_to_go, naive_returns(rows, gamma)[batch.index], rtol=1e-7)
    assert batch.valid is None


@pytest.mark.parametrize("gamma", [0.5, 0.999, 1.0])
@pytest.mark.parametrize("capacity", [100, 256, 700])
def test_returns_on_a_ring_are_the_sums_so_far_whenever_it_is_read(capacity, gamma):
    rows = random_rows([1500, 3, 400, 128, 600])
    ring = Ring(capacity, table_of(offrl.RingBuffer(1, *SPACES, masks=True)).schema)
    returns = Returns(ring.table, gamma)
    for row in range(len(rows["obs"])):
        ring.push(rows, row)
        if row % 37 == 0 or row % 128 in (0, 127):
            if 1300 < row < 2200:
                continue  # so that the whole ring is overwritten between two reads
            held = np.arange(ring.table.oldest, row + 1)
            found = returns.read(held, held, 1).ravel()
            np.testing.assert_allclose(found, naive_returns(rows_of(rows, held), gamma), rtol=1e-7)
            assert found.tolist() == Returns(ring.table, gamma).read(held, held, 1).ravel().tolist()
        if row == 383:  # the last of a block, which has just been read
            ring.cut()
            rows["truncated"][row] = True


def test_a_process_reads_its_share_of_the_chosen_episodes_in_a_learners_units(tmp_path):
    rows = counting_rows([2, 3, 2]) | {"action": np.arange(7), "reward": 2.0 ** np.arange(7)}
    table = map_store(store_of(offrl.from_arrays(tmp_path / "d.h5", **rows, action_space=Discrete(7))))
    options = {"sequence_length": 2, "lookback": 1, "returns_to_go": True, "mask_size": 7}
    needs = Needs(rows=3, gamma=1.0, recode_actions=lambda columns: columns["action"] + 10, **options)
    streams = [Stream(table, needs, Sampling("shuffle", 0), episodes=np.array([False, True, False])) for _ in range(2)]
    whole = streams[0].draw(3)
    order = whole["index"].argsort()
    assert whole["action"][order].tolist() == [[12, 13], [12, 13], [13, 14]]
    assert whole["last_action"][order].tolist() == [[0, 12], [0, 12], [12, 13]]
    assert whole["return_to_go"][order].tolist() == [[28, 24], [28, 24], [24, 16]]
    assert whole["action_mask"].shape == (3, 2, 7)
    for name, part in streams[1].draw(3, only=slice(0, None, 2)).items():
        np.testing.assert_array_equal(part, whole[name][::2], err_msg=name)


def test_last_actions_keep_the_form_of_their_space(tmp_path):
    rows = counting_rows([3]) | {"action": {"gear": np.array([1, 2, 3]), "steer": np.array([[0.5], [0.25], [1.0]])}}
    space = Dict(gear=Discrete(4), steer=Box(0, 1, (1,), np.float64))
    data = offrl.from_arrays(tmp_path / "d.h5", **rows, action_space=space)
    batch = offrl.Loader(data, 1, sequence_length=3, lookback=2).sample()
    assert batch.last_action["gear"].tolist() == [[0, 1, 2]]
    assert batch.last_action["steer"].tolist() == [[[0], [0.5], [0.25]]]
    assert batch.last_action["steer"].dtype == torch.float32


def test_a_sequence_has_the_priority_and_weight_of_its_drawn_row(tmp_path):
    data = offrl.from_arrays(tmp_path / "d.h5", **counting_rows([4, 2]))
    batches = []
    for options in ({}, {"sequence_length": 3, "lookback": 1}):
        loader = offrl.Loader(data, 32, sampler="prioritized", **options)
        index = loader.sample().index
        loader.update_priorities(index, index + 1.0)
        batches.append(loader.sample())
    plain, sequences = batches
    assert plain.weight.min() < 1 and not sequences.valid.all()
    assert torch.equal(sequences.index, plain.index)
    assert torch.equal(sequences.weight, plain.weight[:, None] * sequences.valid)


def test_a_pickled_loader_and_one_on_a_device_give_the_same_sequences(tmp_path, monkeypatch):
    data = offrl.from_arrays(tmp_path / "d.h5", **random_rows([4, 9, 2]))
    loader = loader_of(data, 4, 2, 2, 1)
    batches = [pickle.loads(pickle.dumps(loader)).sample()]
    expected = loader.sample()
    ScriptedCuda(monkeypatch)
    batches.append(loader_of(data, 4, 2, 2, 1).sample())
    for batch in batches:
        for name in offrl.Batch.__slots__:
            assert torch.equal(getattr(batch, name), getattr(expected, name)), name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_length": 0}, "sequence_length must be a whole number"),
        ({"sequence_length": 2.5}, "sequence_length must be a whole number"),
        ({"sequence_length": 4097}, "at most 4096"),
        ({"sequence_length": 4, "lookback": 4}, "less than sequence_length"),
        ({"sequence_length": 4, "lookback": -1}, "lookback must be a whole number"),
        ({"lookback": 2}, "Pass a sequence_length"),
        ({"returns_to_go": 0.99}, "True or False"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(OffrlError, match=message):
        offrl.Loader(offrl.RingBuffer(5, *SPACES), **options)
