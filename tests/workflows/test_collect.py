import signal
import sys
import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import offrl
from offrl import OffrlError
from offrl.data.dataset import store_of
from offrl.envs import recorder
from tests.counting import LEAVES, Counting, Sampling, assert_same, rows_of


@pytest.fixture
def collect(tmp_path):
    def run(env, steps, **options):
        replacing = {} if "append" in options else {"overwrite": True}
        return offrl.collect(env, tmp_path / "d.h5", steps, progress=False, **replacing, **options)

    return run


def lanes(mode, lengths=(2, 3, 5, 7), kind=SyncVectorEnv, **options):
    return kind([partial(Counting, length, **options) for length in lengths], autoreset_mode=mode)


def assert_equals_serial_replay(data, ending="truncated", masked=False):
    """Each episode is what a lone environment gives for the same actions, and none is missing."""
    rows, counts = data.transitions(), {}
    for start, length in data.episodes[["start", "length"]].to_numpy():
        env = Counting(int(rows["obs"][start, 0]), ending, masked)
        env.obs[1] = counts.get(env.length, -1)
        obs, info = env.reset()
        counts[env.length] = obs[1]
        for row in range(start, start + length):
            expected = {"obs": obs.tolist()} | ({"action_mask": info["action_mask"].tolist()} if masked else {})
            obs, reward, terminated, truncated, info = env.step(rows["action"][row])
            cut = row == start + length - 1 and not terminated
            expected |= {"next_obs": obs.tolist(), "reward": reward}
            expected |= {"terminated": terminated, "truncated": truncated or cut}
            expected |= {"next_action_mask": info["action_mask"].tolist()} if masked else {}
            assert {name: rows[name][row].tolist() for name in expected} == expected


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("kind", "ending", "masked"),
    [(SyncVectorEnv, "truncated", False), (SyncVectorEnv, "both", True), (AsyncVectorEnv, "terminated", True)],
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_parallel_episodes_equal_their_serial_replay(collect, mode, kind, ending, masked):
    env = lanes(mode, kind=kind, ending=ending, masked=masked)
    data = collect(env, 101)
    env.close()
    assert len(data) == 101
    assert_equals_serial_replay(data, ending, masked)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_the_reset_step_is_never_recorded(collect, mode, count):
    data = collect(lanes(mode, [3] * count) if mode else Counting, 24, num_envs=count)
    assert data.episodes[["length", "return"]].to_numpy().tolist() == [[3, 6]] * 8


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_budget_is_met_exactly(collect, mode):
    for steps in (1, 3, 4, 5, 10, 11, 14):
        data = collect(lanes(mode, (1, 2, 3, 5), ending="terminated"), steps)
        assert len(data) == steps
        assert_equals_serial_replay(data, "terminated")


def test_the_end_of_the_budget_keeps_earlier_flags_and_truncates_the_tail(store_path, capsys):
    rows = offrl.collect(Counting(3, "terminated"), store_path, 7).transitions()
    assert rows["terminated"].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert rows["truncated"].tolist() == [0, 0, 0, 0, 0, 0, 1]
    assert capsys.readouterr() == ("", "collect: 7/7\n")


@pytest.mark.parametrize("vectorization", [None, "vector_entry_point", "sync"])
def test_vectorised_cartpole_obeys_the_physics_and_its_time_limit(collect, vectorization):
    limit = {"max_episode_steps": 12}
    if vectorization:
        data = collect(gym.make_vec("CartPole-v1", 4, vectorization, **limit), 300)
    else:
        data = collect("CartPole-v1", 300, num_envs=4, env_args=limit)
    rows, single = data.transitions(), gym.make("CartPole-v1").unwrapped
    for obs, action, next_obs in zip(rows["obs"], rows["action"], rows["next_obs"], strict=True):
        single.reset()
        single.state = obs.astype(float)
        np.testing.assert_allclose(single.step(action)[0], next_obs, atol=1e-5)
    assert (rows["reward"].min(), data.episodes["length"].max()) == (1, 12)
    record = store_of(data).header.env
    assert (record.id, record.args) == ("CartPole-v1", limit)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_every_kind_of_space_is_recorded_as_the_environment_saw_it(collect, mode):
    env = Sampling(
        Dict({"a/b": Tuple(LEAVES)}), Tuple([leaf for leaf in LEAVES if leaf.shape or isinstance(leaf, Discrete)])
    )
    rows = collect(SyncVectorEnv([lambda: env], autoreset_mode=mode) if mode else env, 7).transitions()
    for row in range(7):
        np.testing.assert_equal(rows_of(rows["next_obs"], row), env.shown[row])
        np.testing.assert_equal(rows_of(rows["action"], row), env.actions[row])


@pytest.mark.parametrize(
    ("space", "chance"),
    [(Discrete(4, start=-2), 1 / 4), (MultiDiscrete([2, 3]), 1 / 6), (Tuple([Discrete(3), MultiBinary(2)]), 1 / 12)],
)
def test_random_actions_are_as_likely_as_their_propensity_says(collect, space, chance):
    table = collect(Sampling(Discrete(2), space), 2400).to_pandas()
    np.testing.assert_allclose(table["propensity"], chance)
    np.testing.assert_allclose(table.filter(regex="^action").value_counts(normalize=True), chance, atol=0.03)


@pytest.mark.parametrize(
    ("policy", "epsilon", "expected"),
    [
        (lambda obs: (1, 1.0), 0.3, [0.1, 0.8, 0.1]),
        (lambda obs: (1, [0, 1, 0]), 0.6, [0.2, 0.6, 0.2]),
        (lambda obs: 1, 1, [1 / 3] * 3),
    ],
)
def test_propensities_include_exploration(collect, policy, epsilon, expected):
    rows = collect(Counting, 2000, policy=policy, epsilon=epsilon, num_envs=4).transitions()
    np.testing.assert_allclose(rows["propensity"], np.take(expected, rows["action"]))
    np.testing.assert_allclose(np.bincount(rows["action"]) / 2000, expected, atol=0.04)


@pytest.mark.filterwarnings("ignore:The policy gives no probability")
def test_a_propensity_that_is_not_known_is_not_made_up(collect):
    assert "propensity" not in collect(Counting, 5, policy=lambda obs: 1, epsilon=0.5).transitions()
    assert "propensity" not in collect("Pendulum-v1", 5).transitions()
    rows = collect(Counting, 50, policy=lambda obs: (1, 0.5), epsilon=0.6).transitions()
    np.testing.assert_allclose(rows["propensity"], np.where(rows["action"] == 1, 0.4, np.nan))
    rows = collect(lanes("SameStep"), 20, policy=lambda obs: (1, 0.5) if obs[0] == 5 else 2).transitions()
    np.testing.assert_allclose(rows["propensity"], np.where(rows["action"] == 1, 0.5, np.nan))


def first_legal(obs, action_mask):
    return np.flatnonzero(action_mask)[0], 1.0


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("policy", "chances"), [("random", {0.5}), (first_legal, {0.25, 0.75})])
def test_illegal_actions_are_never_taken_and_no_policy_is_asked_without_a_legal_one(collect, mode, policy, chances):
    rows = collect(lanes(mode, masked=True), 200, policy=policy, epsilon=0.5).transitions()
    assert rows["action_mask"][np.arange(200), rows["action"]].all()
    assert set(rows["propensity"]) == chances


def test_a_run_acts_greedily_apart_from_exploration(collect, tmp_path):
    offrl.train("dqn", data=collect(Counting, 30), updates=1, out=tmp_path / "run", engine="eager", progress=False)
    rows = collect(Counting, 300, policy=tmp_path / "run", epsilon=0.3, num_envs=2).transitions()
    greedy = rows["action"] == offrl.load_policy(tmp_path / "run").q_values(rows["obs"]).argmax(axis=1)
    np.testing.assert_allclose(rows["propensity"], np.where(greedy, 0.8, 0.1))
    assert greedy.mean() == pytest.approx(0.8, abs=0.08)


def test_noise_is_scaled_to_the_bounds_and_stays_inside(collect):
    space = Box(np.float32([0, 300, 0]), np.float32([100, 500, 1]))
    action = collect(Sampling(Discrete(2), space), 1000, policy=lambda obs: [70, 450, 1], noise=0.1).transitions()[
        "action"
    ]
    np.testing.assert_allclose(action[:, :2].mean(axis=0), [70, 450], atol=1)
    np.testing.assert_allclose(action[:, :2].std(axis=0), [5, 10], rtol=0.1)
    assert action[:, 2].max() == 1


@pytest.mark.filterwarnings("ignore:The policy gives no probability")
def test_a_policy_can_be_named_as_module_and_function(collect, tmp_path, monkeypatch):
    (tmp_path / "always_two.py").write_text("def act(obs):\n    return 2\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert collect(Counting, 4, policy="always_two:act").transitions()["action"].tolist() == [2] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "CartPol-v1"}, 'Did you mean "CartPole-v1"'),
        ({"env": "CartPole-v1", "env_args": {"gravity": 1}}, "Cannot make CartPole-v1.*gravity"),
        ({"steps": 0}, "steps must be"),
        ({"epsilon": 1.5}, "between 0 and 1"),
        ({"env": lanes("SameStep"), "num_envs": 2}, "has 4"),
        ({"policy": "randon"}, "Unknown policy"),
        ({"policy": "math:absent"}, "no function"),
        ({"policy": lambda obs: 3}, r"must be in Discrete\(3\)"),
        ({"policy": lambda obs: None}, "does not fit"),
        ({"policy": lambda obs: 0, "noise": 0.1}, "for continuous actions"),
        *[
            ({"policy": lambda obs, p=p: (0, p)}, "beside its action")
            for p in (1.5, -0.7, 0, "a", [2, 3, 4], [0, 1, 0])
        ],
    ],
)
def test_bad_input_is_refused_before_anything_is_written(collect, tmp_path, options, message):
    with pytest.raises(OffrlError, match=message):
        collect(**{"env": Counting, "steps": 5} | options)
    assert not list(tmp_path.iterdir())


def at_step(number, act):
    return lambda env: act(env) if env.steps == number else None


def test_ctrl_c_keeps_all_that_was_collected(store_path):
    env = Counting(hook=at_step(91, lambda env: signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt, match="keeps the 91 transitions"):
        offrl.collect(env, store_path, 1000)
    assert offrl.open_dataset(store_path).episodes["length"].tolist() == [3] * 30 + [1]


@pytest.mark.parametrize(("step", "lengths"), [(92, [3] * 30 + [1]), (1, [2])])
def test_a_failing_environment_loses_neither_its_steps_nor_the_store_it_would_replace(store_path, step, lengths):
    offrl.collect(Counting, store_path, 2)
    with pytest.raises(ZeroDivisionError):
        offrl.collect(Counting(hook=at_step(step, lambda env: 1 / 0)), store_path, 1000, overwrite=True)
    assert offrl.open_dataset(store_path).episodes["length"].tolist() == lengths


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 20])
@pytest.mark.parametrize("step", [42, 60])
@pytest.mark.parametrize("spoil", [lambda env: env.obs.put(3, np.nan), lambda env: setattr(env, "reward", np.inf)])
def test_a_bad_number_stops_collection_and_earlier_episodes_stay(
    collect, tmp_path, monkeypatch, buffer_bytes, step, spoil
):
    monkeypatch.setattr(recorder, "BUFFER_BYTES", buffer_bytes)
    with pytest.raises(OffrlError, match="must be a finite number.* 40 rows of earlier episodes are kept"):
        collect(Counting(20, hook=at_step(step, spoil)), 100)
    assert offrl.open_dataset(tmp_path / "d.h5").episodes["length"].tolist() == [20, 20]


@pytest.mark.parametrize("obs", [0.5, [0.5], [1, 2, 3], "text"])
def test_an_observation_of_the_wrong_shape_is_not_stretched_to_fit(collect, obs):
    with pytest.raises(OffrlError, match="observation that is not in Box"):
        collect(gym.wrappers.TransformObservation(Counting(), lambda _: obs, None), 5)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "limits", [{"BUFFER_BYTES": 1}, {"BUFFER_BYTES": 4000}, {"ROWS_BETWEEN_FLUSHES": 1}, {"SECONDS_BETWEEN_COMMITS": 0}]
)
def test_the_data_does_not_depend_on_spilling_or_on_when_it_is_committed(collect, monkeypatch, mode, limits):
    expected = collect(lanes(mode, (1, 4, 23, 1000)), 130).transitions()
    for name, value in limits.items():
        monkeypatch.setattr(recorder, name, value)
    data = collect(lanes(mode, (1, 4, 23, 1000)), 130)
    assert_same(data.transitions(), expected)
    assert_equals_serial_replay(data)


def test_an_episode_far_larger_than_the_buffer_streams_to_disk(collect, monkeypatch):
    monkeypatch.setattr(recorder, "BUFFER_BYTES", 1 << 20)
    space = Box(0, 2000, (10_000,))
    env = gym.wrappers.TransformObservation(Counting(2000), lambda obs: np.full(10_000, obs[2]), space)
    tracemalloc.start()
    data = collect(env, 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6  # the observations are 40 MB
    assert data.transitions()["next_obs"][:, -1].tolist() == list(range(1, 1001))


def test_finished_episodes_can_be_read_while_collection_goes_on(store_path, monkeypatch):
    monkeypatch.setattr(recorder, "SECONDS_BETWEEN_COMMITS", 0)
    seen = []
    offrl.collect(
        Counting(hook=at_step(8, lambda env: seen.append(len(offrl.open_dataset(store_path))))), store_path, 9
    )
    assert seen == [6]


@pytest.mark.parametrize("num_envs", [1, 3])
def test_a_seed_gives_the_same_data_but_an_append_never_repeats_it(collect, num_envs):
    run = partial(collect, "CartPole-v1", 100, num_envs=num_envs)
    assert run(seed=1).fingerprint != run().fingerprint == run().fingerprint
    assert len(np.unique(run(append=True).transitions()["obs"], axis=0)) == 200
    with pytest.raises(OffrlError, match="data from CartPole-v1, not CartPole-v0"), pytest.warns(DeprecationWarning):
        collect("CartPole-v0", 5, append=True)


def test_a_policy_without_probabilities_gets_one_note_on_how_to_record_them(collect, recwarn):
    collect(Counting, 9, policy=lambda obs: (1, 1.0))
    collect(Counting, 9, policy=lambda obs: 1, num_envs=2)
    assert ["return (action, probability)" in str(note.message) for note in recwarn] == [True]
