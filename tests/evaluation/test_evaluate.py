import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation

import offrl
from tests.toys import SMALL


class Seeds(gym.Wrapper):
    def __init__(self, seen):
        super().__init__(gym.make("CartPole-v1"))
        self.seen = seen

    def reset(self, *, seed=None, options=None):
        self.seen.append(seed)
        return self.env.reset(seed=seed)


def naive_return(policy, seed, frames):
    env = gym.make("CartPole-v1")
    env = FrameStackObservation(env, frames) if frames > 1 else env
    obs, total, done = env.reset(seed=seed)[0], 0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
        total, done = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("frames", [1, 3])
def test_returns_are_the_greedy_policy_s_from_starts_that_training_never_saw(tmp_path, frames):
    trained_on, judged_on = [], []
    options = {"steps": 300, "warmup": 100, "frame_stack": frames, "normalize_obs": True, "checkpoint_every": 0}
    run = offrl.train("dqn", out=tmp_path / "run", env=lambda: Seeds(trained_on), **options, **SMALL)
    score = offrl.evaluate(run, env=lambda: Seeds(judged_on), episodes=5)
    starts = judged_on[-5:]
    expected = [naive_return(offrl.load_policy(run), seed, frames) for seed in starts]
    assert score["returns"] == expected
    assert (score["return_mean"], score["return_std"]) == (np.mean(expected), np.std(expected))
    assert len(set(starts) - set(trained_on)) == 5
    with pytest.raises(offrl.OffrlError, match="does not match"):
        offrl.evaluate(run, env="Acrobot-v1")
