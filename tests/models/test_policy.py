import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, Tuple
from torch import nn

import offrl
from tests.toys import Walk, one_step_data


def test_a_reloaded_policy_standardises_as_the_data_did_without_that_data(train, data):
    torch.manual_seed(0)
    obs, network = data.transitions(0, 100)["obs"], nn.Linear(3, 3)
    run = train(data=data, updates=1, lr=0, network=network, normalize_obs=True, dueling=False)
    data.path.unlink()
    with pytest.raises(offrl.OffrlError, match="your own network"):
        offrl.load_policy(run.path)
    policy = offrl.load_policy(run.path, network=nn.Linear(3, 3))
    expected = network(torch.tensor((obs - obs.mean(0)) / obs.std(0))).detach().numpy()
    np.testing.assert_allclose(policy.q_values(obs), expected, atol=1e-4)
    assert policy.act(obs).tolist() == [policy.act(row) for row in obs] == expected.argmax(1).tolist()


def test_actions_keep_their_own_numbers(train, tmp_path):
    action = np.arange(100) % 3 - 1
    data = one_step_data(tmp_path / "d.h5", action=action, reward=-5.0 * action, action_space=Discrete(3, start=-1))
    run = train(data=data, updates=200, gamma=0, lr=0.02, normalize_obs=True)
    assert offrl.load_policy(run).act([50, 50, 50]) == -1


def test_bad_observations_and_damaged_checkpoints_are_refused(train, data):
    run = train(data=data, updates=1)
    for obs, mask, message in [([1, 2], None, "shape"), ([1, np.nan, 3], None, "obs"), ([1, 2, 3], [1], "action_mask")]:
        with pytest.raises(offrl.OffrlError, match=message):
            offrl.load_policy(run).act(obs, mask)
    with pytest.raises(offrl.OffrlError, match="never evaluated"):
        offrl.load_policy(run, "best")
    weights = run.path / "checkpoints/1/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(offrl.OffrlError, match="damaged"):
        offrl.load_policy(run)


def test_all_that_reset_or_step_returned_is_not_taken_for_an_observation(train, data):
    run, env = train(data=data, updates=1, engine="eager"), Walk()
    for act in (offrl.load_policy(run).act, offrl.Agent.load(run, engine="eager").begin):
        with pytest.raises(offrl.OffrlError, match=r"obs, info = env.reset\(\)"):
            act(env.reset())
        with pytest.raises(offrl.OffrlError, match=r"env.step\(action\)"):
            act(env.step(0))


def test_an_observation_may_itself_be_a_pair_that_ends_in_a_dict():
    space = Tuple([Discrete(2), Dict(x=Discrete(2))])
    assert offrl.Agent("dqn", space, Discrete(1), hidden="4", engine="eager").begin((1, {"x": 0})) == 0
