"""merge, split, filter and relabel, in blocks that end inside episodes."""

import os

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.data.dataset import store_of
from offrl.data.schema import limits
from tests.counting import Counting, assert_same, counting_rows, joined

LENGTHS = [3, 1, 9, 1, 1, 14, 4, 2, 5, 3]
EPISODES = [counting_rows([length], number) for number, length in enumerate(LENGTHS)]
ROWS, RETURNS = joined(*EPISODES), [sum(episode["reward"]) for episode in EPISODES]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 64)  # 4 rows
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def write(tmp_path):
    return lambda name, **changes: offrl.from_arrays(tmp_path / f"{name}.h5", **ROWS | changes)


def observing(convert):
    return {"obs": convert(ROWS["obs"]), "next_obs": convert(ROWS["next_obs"])}


def numbers(data):
    return (data.transitions()["obs"][data.episodes["start"], 0] // 100).astype(int).tolist()


def test_merge_keeps_every_episode_in_order_across_formats(write, tmp_path, store_path):
    more = counting_rows([6, 1], first=10)
    other = offrl.from_arrays(tmp_path / "b.zarr", **more, propensity=[0.5] * 7)
    merged = offrl.merge([write("a"), str(other.path)], store_path)
    assert_same(merged.transitions(), joined(ROWS, more) | {"propensity": np.array([np.nan] * 43 + [0.5] * 7)})


@pytest.mark.parametrize(
    ("one", "other", "space"),
    [
        ({}, {"action": ROWS["action"] * 3 - 1}, Discrete(7, start=-1)),
        ({"action_space": Discrete(300)}, {}, Discrete(300)),
        ({"action": np.float32(ROWS["action"] / 4)}, {"action": ROWS["action"] - 0.1}, Box(-0.1, 1.9, (), np.float64)),
    ],
)
def test_merge_widens_inferred_actions_and_keeps_declared_ones(write, tmp_path, one, other, space):
    merged = offrl.merge([write("a", **one), write("b", **other)], tmp_path / "out.h5")
    assert merged.action_space == space
    assert merged.transitions()["action"].tolist() == [*(ROWS | one)["action"], *(ROWS | other)["action"]]


def test_inferred_nested_observations_join_declared_ones(write, tmp_path):
    space = Dict(x=Box(0, 5000, (1,)), id=Discrete(1000))
    nested = observing(lambda obs: {"x": obs, "id": obs[:, 0].astype(int)})
    merged = offrl.merge([write("a", **nested), write("b", **nested, observation_space=space)], tmp_path / "out.h5")
    assert merged.observation_space == space
    assert_same(merged.transitions()["next_obs"], joined(nested["next_obs"], nested["next_obs"]))


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ({}, observing(lambda obs: np.tile(obs, 2)), r"observations are Box\(\(2,\)"),
        ({"observation_space": Box(0, 5000, (1,))}, observing(lambda obs: obs + np.float64(0.1)), "float64"),
        ({"action_space": Discrete(3)}, {"action_space": Discrete(4)}, r"actions are Discrete\(4\), not Discrete\(3\)"),
        ({"action_space": Discrete(3)}, {"action": ROWS["action"] + 1}, r"actions are Discrete\(4\)"),
        ({}, {"action_mask": np.ones((43, 3))}, "only one has action masks"),
    ],
)
def test_merge_refuses_what_does_not_fit_or_would_be_rounded(write, tmp_path, one, other, message):
    with pytest.raises(OffrlError, match=f"Cannot merge .*b.h5 with .*a.h5: .*{message}"):
        offrl.merge([write("a", **one), write("b", **other)], tmp_path / "out.h5")
    assert not (tmp_path / "out.h5").exists()


def test_the_environment_is_named_only_while_the_data_is_its_own(tmp_path):
    a, b, c = (
        offrl.collect("CartPole-v1", tmp_path / f"{seed}.h5", 9, seed=seed, env_args=args, progress=False)
        for seed, args in enumerate([{}, {}, {"max_episode_steps": 4}])
    )
    assert offrl.info(offrl.merge([a, b], tmp_path / "ab.h5"))["env"] == "CartPole-v1"
    assert offrl.info(offrl.relabel(a, tmp_path / "r.h5", lambda rows: -rows["reward"]))["env"] is None
    with pytest.warns(OffrlWarning, match="different environments"):
        assert offrl.info(offrl.merge([a, c], tmp_path / "ac.h5"))["env"] is None
    with pytest.warns(OffrlWarning, match="more than once"):
        assert len(offrl.merge([a, a], tmp_path / "aa.h5")) == 18


@pytest.mark.parametrize(("fraction", "count"), [(0.8, 8), (0.01, 1), (0.99, 9)])
def test_split_deals_out_whole_episodes_in_order(write, tmp_path, store_path, fraction, count):
    parts = offrl.split(write("a"), store_path, tmp_path / "rest.h5", fraction=fraction)
    first, second = map(numbers, parts)
    assert len(first) == count and sorted(first + second) == list(range(10))
    for part in parts:
        assert_same(part.transitions(), joined(*(EPISODES[number] for number in sorted(numbers(part)))))


def test_split_follows_its_seed(write, tmp_path):
    data, outs = write("a"), (tmp_path / "x.h5", tmp_path / "y.h5")
    drawn = [numbers(offrl.split(data, *outs, fraction=0.5, seed=seed, overwrite=True)[0]) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"min_return": 3.75}, [number for number in range(10) if RETURNS[number] >= 3.75]),
        ({"max_return": 0}, [number for number in range(10) if RETURNS[number] <= 0]),
        ({"min_length": 3, "max_length": 5}, [0, 6, 8, 9]),
        ({"top": 0.3}, [0, 5, 6]),  # returns 3.75, 8.75 and 5.5; the last episode also has 3.75
        ({"top": 0.01}, [5]),
        ({"top": 1}, range(10)),
        ({"max_length": 2, "top": 0.5}, [3, 7]),
    ],
)
def test_filter_keeps_the_episodes_that_pass(write, tmp_path, options, kept):
    found = offrl.filter(write("a"), tmp_path / "out.h5", **options).transitions()
    assert_same(found, joined(*(EPISODES[number] for number in kept)))


def test_masks_propensities_and_compression_survive(tmp_path, store_path):
    data = offrl.collect(Counting(5, masked=True), tmp_path / "a.h5", 13, compress=True, progress=False)
    kept = offrl.filter(data, store_path, max_length=3)
    assert_same(kept.transitions(), data.transitions(10))
    assert store_of(kept).header.columns["obs"].compressed


def test_relabel_changes_only_the_rewards(write, store_path):
    def reward(rows):
        rows["next_obs"] *= 2  # its own copy
        return rows["next_obs"] + rows["terminated"][:, None]

    expected = ROWS | {"reward": 2.0 * ROWS["next_obs"][:, 0].astype(float) + ROWS["terminated"]}
    assert_same(offrl.relabel(write("a"), store_path, reward).transitions(), expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data, out: offrl.merge(data, out), "a list of datasets"),
        (lambda data, out: offrl.merge([data], data.path, overwrite=True), "which it is made from"),
        (lambda data, out: offrl.filter(data, data.path, top=1, overwrite=True), "which it is made from"),
        (lambda data, out: offrl.split(data, out, data.path, overwrite=True), "which it is made from"),
        (lambda data, out: offrl.split(data, out, out), "different names"),
        (lambda data, out: offrl.split(data, out.with_suffix(".zarr"), out.with_suffix(".zarr") / "b.h5"), "inside"),
        (lambda data, out: offrl.split(data, out, out.with_stem("b"), fraction=1), "between 0 and 1"),
        (lambda data, out: offrl.filter(data, out), "Say which episodes"),
        (lambda data, out: offrl.filter(data, out, top=10), "top is a fraction"),
        (lambda data, out: offrl.filter(data, out, min_length=15), "lengths from 1 to 14"),
        (lambda data, out: offrl.relabel(data, out, lambda rows: 1), r"got 4 rows and returned the shape \(\)"),
        (lambda data, out: offrl.relabel(data, out, lambda rows: np.where(rows["obs"] == 205, np.nan, 0)), "row 9 is"),
    ],
)
def test_a_refused_edit_leaves_nothing_and_changes_nothing(write, tmp_path, edit, message):
    data = write("a")
    before = data.path.read_bytes()
    with pytest.raises(OffrlError, match=message):
        edit(data, tmp_path / "out.h5")
    assert list(tmp_path.iterdir()) == [data.path] and data.path.read_bytes() == before


def test_demonstrations_have_no_returns_to_filter_by_until_they_are_relabelled(write, tmp_path):
    data = write("a", reward=None)
    with pytest.raises(OffrlError, match="has no reward"):
        offrl.filter(data, tmp_path / "out.h5", top=0.5)
    labelled = offrl.relabel(data, tmp_path / "out.h5", lambda rows: np.ones(len(rows["terminated"])))
    assert labelled.episodes["return"].tolist() == LENGTHS
