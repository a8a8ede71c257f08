"""Seeded random spaces, episode shapes and options, through appends and from each format to the other and back."""

import os

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import offrl
from offrl.data.checks.check import check
from offrl.data.schema import limits
from offrl.data.store import header
from tests.counting import assert_same, random_space, rows_of, samples_of


def random_rows(rng, observation_space, action_space, lengths):
    ends, count = np.cumsum(lengths) - 1, lengths.sum()
    now = np.arange(count) + np.repeat(np.arange(len(lengths)), lengths)  # each episode has one more state than steps
    states, flags = samples_of(observation_space, int(count + len(lengths))), np.zeros(count, int)
    flags[ends] = rng.integers(1, 4, len(ends))
    rows = {"obs": rows_of(states, now), "next_obs": rows_of(states, now + 1)}
    rows |= {"action": samples_of(action_space, int(count), seed=1), "reward": rng.normal(size=count)}
    rows |= {"terminated": flags & 1 > 0, "truncated": flags & 2 > 0}
    if rng.random() < 0.5:
        rows["propensity"] = rng.choice([np.nan, 1e-300, 0.3, 1], count)
    if isinstance(action_space, Discrete):
        masks = rng.integers(2, size=(count + len(lengths), action_space.n), dtype=np.int8)
        rows |= {"action_mask": masks[now], "next_action_mask": masks[now + 1]}
    return rows


@pytest.mark.parametrize("seed", range(16))
def test_random_data_comes_back_byte_for_byte(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(header, "CHUNK_BYTES", int(rng.choice([512, 4096])))
    monkeypatch.setattr(limits, "BLOCK_BYTES", int(rng.choice([2000, 1 << 20])))
    spaces = {"observation_space": random_space(rng), "action_space": random_space(rng, seed % 3 // 2)}
    if seed % 4 == 0:
        spaces["action_space"] = Discrete(int(rng.integers(1, 6)), start=int(rng.integers(-2, 3)))
    lengths = rng.choice([1, 1, 2, 3, 8, 63, 64, 65], rng.integers(1, 7))
    rows = random_rows(rng, *spaces.values(), lengths)
    first, other = ("h5", "zarr")[:: 1 if seed % 2 else -1]
    compress = rng.choice([None, False, True], 3)

    cuts = sorted({0, int(rng.choice(lengths.cumsum())), int(lengths.sum())})
    for part in map(slice, cuts, cuts[1:]):
        data = offrl.from_arrays(
            tmp_path / f"a.{first}", **rows_of(rows, part), **spaces, append=True, compress=compress[0]
        )
    there = offrl.convert(data, tmp_path / f"b.{other}", compress=compress[1])
    back = offrl.convert(there.path, tmp_path / f"c.{first}", compress=compress[2])

    start, stop = sorted(rng.integers(lengths.sum() + 1, size=2))
    for copy in (data, there, back):
        assert_same(copy.transitions(), rows)
        assert_same(copy.transitions(start, stop), rows_of(rows, slice(start, stop)))
        assert [copy.observation_space, copy.action_space] == list(spaces.values())
        assert copy.fingerprint == data.fingerprint
    assert check(back)["episodes"] == len(lengths)
