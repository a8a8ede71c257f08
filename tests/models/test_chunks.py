"""Action chunks: what a batch holds, and how a policy plays them."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import offrl
from offrl.data.dataset import store_of
from offrl.replay.chunks import chunk_actions
from offrl.replay.table import map_store
from tests.toys import Drift, drift_data, one_state_data, weights_of

QUICK = {"hidden": "32", "batch_size": 64, "lr": 0.01, "holdout": 0, "progress": False}


def test_a_chunk_never_reaches_into_the_next_episode(tmp_path):
    actions = np.arange(8, dtype=np.float32)[:, None]
    table = map_store(store_of(one_state_data(tmp_path / "d.h5", actions, np.ones(8), limit=4)))
    fields = chunk_actions(table, np.array([0, 2, 4]), length=3, window=2)
    assert fields["action"].reshape(3, 3).tolist() == [[0, 1, 2], [2, 3, 3], [4, 5, 6]]
    assert fields["next_action"].reshape(3, 3).tolist() == [[2, 3, 3], [3, 3, 3], [6, 7, 7]]


def test_a_chunk_is_played_to_its_end_without_a_second_look(tmp_path):
    time = np.arange(400) % 4
    columns = {"obs": time[:, None] * 1.0, "action": time[:, None] * np.float32(0.2), "terminated": time == 3}
    data = offrl.from_arrays(tmp_path / "d.h5", **columns, action_space=Box(-1, 1, (1,)))
    policy = offrl.load_policy(offrl.train("bc", data=data, out=tmp_path / "run", chunk=2, updates=400, **QUICK))
    state, played = None, []
    for obs in (0, 99, 2, -99):
        action, state = policy.step([obs], state)
        played.append(action.item())
    assert played == pytest.approx([0, 0.2, 0.4, 0.6], abs=0.02)


def test_the_value_of_a_chunk_sums_its_discounted_rewards(tmp_path):
    actions = np.random.default_rng(0).uniform(-1, 1, (600, 1)).astype(np.float32)
    data = one_state_data(tmp_path / "d.h5", actions, np.ones(600), limit=600, action_space=Box(-1, 1, (1,)))
    options = QUICK | {"chunk": 3, "gamma": 0.8, "updates": 1000, "reward_scale": 1, "tau": 0.1}
    run = offrl.train("td3bc", data=data, out=tmp_path / "run", **options)
    assert run.metrics["q_mean"].iloc[-1] == pytest.approx(5, rel=0.02)


def test_discrete_actions_are_refused(train, data):
    with pytest.raises(offrl.OffrlError, match="chunk is for continuous actions"):
        train(algo="bc", data=data, chunk=2)


@pytest.mark.parametrize(("algo", "options"), [("fql", {"chunk": 3, "flow_steps": 2}), ("sac", {"critics": 3})])
def test_a_stopped_run_resumes_exactly(train, tmp_path, algo, options):
    def stop(row):
        if row["steps"] == 10:
            raise KeyboardInterrupt

    data, env = drift_data(tmp_path / "d.h5", True), lambda: Drift(True)
    options = options | {"data": data, "env": env, "updates": 6, "steps": 30, "log_every": 5, "checkpoint_every": 5}
    whole = train("whole", algo, **options)
    with pytest.raises(KeyboardInterrupt):
        train("stopped", algo, callback=stop, **options)
    assert weights_of(offrl.resume(tmp_path / "stopped", env=env, progress=False)) == weights_of(whole)
