import json
import os
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import offrl
from offrl import OffrlError
from offrl.data.checks import jumps
from offrl.data.checks.check import check
from offrl.data.schema import limits
from offrl.data.schema.encoding import Encoding, Field
from offrl.data.schema.schema import Schema
from offrl.data.store import writer
from tests.counting import counting_rows

ROWS = counting_rows([5, 7])
TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def warnings_for(tmp_path):
    def run(**rows):
        count = len(rows["terminated"])
        rows = {"action": np.arange(count) % 2, "reward": np.zeros(count)} | rows
        return by_kind(offrl.from_arrays(tmp_path / "d.h5", **rows, overwrite=True))

    return run


def by_kind(data):
    result = check(data)
    assert json.loads(json.dumps(result)) == result
    return {warning["kind"]: warning for warning in result["warnings"]}


def test_sound_data_gives_its_counts_and_no_warning(store_path):
    offrl.from_arrays(store_path, **ROWS)
    counts = {"path": str(store_path), "transitions": 12, "episodes": 2}
    found = check(store_path)
    assert found.pop("unseen").startswith("The data is too small")
    assert found == counts | {"warnings": []}


def test_an_empty_store_is_sound(store_path):
    with writer.Writer(store_path, Schema(Box(0, 1), Discrete(2)), source={}, expected_rows=0) as empty:
        empty.commit()
    assert by_kind(store_path) == {}


@pytest.mark.parametrize(
    ("column", "row", "value", "message"),
    [
        ("obs", 6, np.nan, 'in row 6, "obs" is nan'),
        ("final_obs", 1, np.inf, 'in row 11, "final_obs" is inf'),
        ("action", 9, 3, r'in row 9, "action" is 3, and must be in Discrete\(3\)'),
        ("terminated", 4, 2, 'in row 4, "terminated" is 2, and must be 0 or 1'),
        ("episode_end", 0, 4, 'a flag ends episode 0 at row 4, and "episode_end" does not'),
        ("truncated", 8, 1, "a flag ends episode 1 at row 8"),
        ("truncated", 11, 0, "its flags do not end episode 1"),
    ],
)
def test_wrong_content_under_right_checksums_is_named(tmp_path, monkeypatch, column, row, value, message):
    extend = writer.Writer._extend

    def spoiled(self, name, values):
        if name == column:
            values = values.copy()
            (values.view("u1") if values.dtype == bool else values)[row] = value
        return extend(self, name, values)

    monkeypatch.setattr(writer.Writer, "_extend", spoiled)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 64)
    with pytest.raises(OffrlError, match=f"d.h5 is damaged: {message}"):
        check(offrl.from_arrays(tmp_path / "d.h5", **ROWS))


def test_a_flipped_byte_in_any_chunk_is_named(tmp_path):
    path = offrl.from_arrays(tmp_path / "d.zarr", **ROWS).path
    chunks = list(path.glob("*/c.*"))
    assert len(chunks) == 7
    for chunk in chunks:
        content = chunk.read_bytes()
        chunk.write_bytes(bytes([content[0] ^ 1]) + content[1:])
        with pytest.raises(OffrlError, match=f'chunk 0 of "{chunk.parent.name}" fails its checksum'):
            check(path)
        chunk.write_bytes(content)


def test_constant_features_are_named_but_still_pixels_are_not(warnings_for, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1)
    frames, vector = np.zeros((4, 8, 8), np.uint8), np.float32([[1, 2.5, 0]] * 3 + [[1, 2.5, 7]])
    moving = frames + np.eye(8, dtype=np.uint8) * np.arange(4, dtype=np.uint8)[:, None, None]
    found = warnings_for(obs={"v": vector, "still": frames, "moving": moving}, terminated=np.ones(4))
    assert found["constant_features"]["features"] == ["obs/v[0]", "obs/v[1]", "obs/still"]
    assert "obs/v[0] (always 1), obs/v[1] (always 2.5)" in found["constant_features"]["message"]


def test_actions_out_of_bounds_are_found_across_blocks(warnings_for, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 64)
    action = np.ones((12, 2), np.float32)
    action[5, 1], action[11] = 1.5, -2
    found = warnings_for(**ROWS | {"action": action, "action_space": Box(-1, 1, (2,))})["actions_out_of_bounds"]
    assert found["rows"] == [5, 11] and "action[1] is 1.5 in row 5" in found["message"]


@pytest.mark.parametrize(
    ("space", "action", "untaken"),
    [
        (Discrete(5, start=-1), ROWS["action"], [-1, 3]),
        (MultiDiscrete([3, 4], start=[0, 1]), ROWS["action"][:, None] + [0, 2], ["action[1] = 1"]),
        (Dict(a=Discrete(4)), {"a": ROWS["action"]}, ["action/a = 3"]),
    ],
)
def test_actions_never_taken_are_listed(warnings_for, space, action, untaken):
    assert warnings_for(**ROWS | {"action": action}, action_space=space)["actions_never_taken"]["actions"] == untaken


def test_an_action_that_its_mask_forbids_is_found(warnings_for):
    mask = np.eye(3)[ROWS["action"]]
    mask[7] = 1 - mask[7]
    found = warnings_for(**ROWS | {"action": ROWS["action"] + 5}, action_mask=mask, action_space=Discrete(3, start=5))
    assert list(found) == ["masked_actions_taken"] and found["masked_actions_taken"]["rows"] == [7]


def test_a_log_is_described_in_its_own_names_and_labels(store_path):
    features = Field("age"), Field("ward", labels=("east", "west")), Field("labs", width=2)
    encoding = Encoding(features, (Field("dose"),), (("high",), ("low",), ("none",), ("trial",)))
    schema = Schema(encoding.observation_space(np.float32), Discrete(4), encoding=encoding)
    obs = {"obs/labels": np.ones((12, 1)), "obs/numbers": ROWS["obs"] * [1, 1, 0]}
    with writer.Writer(store_path, schema, source={}, expected_rows=12) as log:
        log.append(ROWS | obs, {name: values[[4, 11]] for name, values in obs.items()})
        log.commit()
    found = by_kind(store_path)
    assert 'ward (always "west"), labs[1] (always 0)' in found["constant_features"]["message"]
    assert found["actions_never_taken"]["actions"] == ["trial"]


@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "FrozenLake-v1", TAXI])
def test_honest_random_data_gives_no_warning(tmp_path, env):
    assert by_kind(offrl.collect(env, tmp_path / "d.h5", 1500, progress=False)) == {}


def test_a_collision_is_not_a_misplaced_flag(tmp_path):
    data = offrl.collect("MountainCar-v0", tmp_path / "d.h5", 1500, policy=lambda obs: (2 * int(obs[1] > 0), 1.0))
    assert (data.transitions()["obs"][:, 0] <= -1.2).any()  # the wall stops the car dead
    assert "jumps" not in by_kind(data)


@pytest.mark.parametrize("length", [1, 10])
@pytest.mark.parametrize("draw", ["standard_normal", "standard_cauchy", "standard_exponential"])
def test_independent_rows_have_no_jumps(warnings_for, draw, length):
    obs = getattr(np.random.default_rng(0), draw)((3000, 3))
    assert warnings_for(obs=obs, terminated=np.arange(3000) % length == length - 1).keys() <= {"wild_values"}


@pytest.mark.filterwarnings("ignore:Without next_obs")
@pytest.mark.parametrize(
    ("flags", "cause", "words"),
    [
        (lambda ends: np.roll(ends, -1), "early", "1 row early"),
        (lambda ends: np.roll(ends, 1), "late", "1 row late"),
        (lambda ends: np.roll(ends, 2), "late", "2 rows late"),
        (np.zeros_like, "missing", "without a flag"),
    ],
)
def test_misplaced_flags_are_found_at_the_true_ends_of_cartpole(warnings_for, tmp_path, flags, cause, words):
    rows = offrl.collect("CartPole-v1", tmp_path / "true.h5", 400, progress=False).transitions()
    found = warnings_for(obs=rows["obs"], terminated=flags(rows["terminated"]))["jumps"]
    ends = set(np.flatnonzero(rows["terminated"][:-1]))
    assert set(found["rows"]) <= ends and found["count"] >= len(ends) * (0.7 if cause == "missing" else 1)
    assert found["flags"] == cause and words in found["message"] and f"({found['rows'][0]}, " in found["message"]


@pytest.mark.parametrize("piece", [1, 2, 7, 4096])
def test_a_jump_of_one_feature_is_found_wherever_blocks_end(warnings_for, monkeypatch, piece):
    monkeypatch.setattr(jumps, "PIECE_ROWS", piece)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 400)
    states = np.random.default_rng(0).normal(size=(91, 3)).cumsum(axis=0)
    for row in (0, 44, 89):
        states[row + 1 :, 1] += 500
    ends = np.arange(90) % 30 == 29
    found = warnings_for(obs=states[:-1], next_obs=states[1:], terminated=np.zeros(90), truncated=ends)["jumps"]
    assert found["rows"] == [0, 44, 89]


def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1 << 18)
    obs = np.random.default_rng(0).normal(size=(200_000, 8)).cumsum(axis=0)
    flags = np.arange(len(obs)) % 4 == 3
    data = offrl.from_arrays(tmp_path / "d.h5", obs=obs, action=flags * 1, reward=flags, terminated=flags)
    tracemalloc.start()
    found = check(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["episodes"] == 50_000 and peak < obs.nbytes / 3
