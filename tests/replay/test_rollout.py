import numpy as np
import pytest
import torch
from torch import nn

import offrl
from offrl.learners.learner import Task
from offrl.learners.ppo import PPO, PPOSettings
from offrl.replay.rollout import Rollout, minibatches


def step_of(reward, terminated=False, truncated=False, valid=True, next_obs=0):
    """The arguments of `Rollout.add`, for as many lanes as there are rewards."""
    given = {"terminated": terminated, "truncated": truncated, "valid": valid}
    step = {name: np.broadcast_to(flag, len(reward)).astype(bool) for name, flag in given.items()}
    obs = np.zeros((len(reward), 1), np.float32)
    step |= {"reward": np.array(reward, float), "next_obs": obs + next_obs}
    return step, {"obs": obs}, np.zeros(len(reward), int)


@pytest.mark.parametrize(
    ("ending", "first_return"),
    [({"truncated": True}, 10), ({"terminated": True}, 2.71), ({"terminated": True, "truncated": True}, 2.71)],
)
def test_a_return_looks_past_a_time_limit_but_not_past_a_termination(ending, first_return):
    rollout, critic = Rollout(1, 0.9, 1), nn.Linear(1, 1, bias=False)
    nn.init.ones_(critic.weight)  # an observation is its own value
    for step in [step_of([1]), step_of([1]), step_of([1], next_obs=10, **ending), step_of([1000])]:
        rollout.add(*step)
    fields, so_far = rollout.take()
    learner = PPO(
        Task(torch.zeros(2, 1), 2, True, {"critic": critic}), PPOSettings(gae_lambda=1, normalize_reward=False)
    )
    batch = offrl.Batch(**{name: torch.tensor(part) for name, part in fields.items()})
    assert learner.assess(batch, 1, so_far)["return"][0] == pytest.approx(first_return)


def test_rows_and_returns_so_far_equal_a_naive_loop_across_rollouts_and_a_restore():
    rng, rollout, running = np.random.default_rng(0), Rollout(3, 0.9, 1), [0.0] * 3
    resetting = np.zeros(3, bool)  # as in a vector environment, the step after an ending is no transition
    for _ in range(4):
        expected = []
        for _ in range(6):
            reward, valid, (terminated, truncated) = rng.normal(size=3), ~resetting, rng.random((2, 3)) < 0.15
            rollout.add(*step_of(reward, terminated & valid, truncated & valid, valid))
            resetting = valid & (terminated | truncated)
            for lane in np.flatnonzero(valid):
                running[lane] = 0.9 * running[lane] + reward[lane]
                expected.append([reward[lane], 0 if terminated[lane] else 0.9, truncated[lane], running[lane]])
                running[lane] *= not resetting[lane]
            saved, rollout = rollout.state(), Rollout(3, 0.9, 1)
            rollout.restore(saved)
        fields, so_far = rollout.take()
        found = np.stack([fields["reward"], fields["discount"], fields["truncated"], so_far], axis=1)
        np.testing.assert_allclose(found[fields["weight"] > 0], expected, rtol=1e-6)
        assert len(rollout) == 0


@pytest.mark.parametrize("between_rollouts", [False, True])
def test_a_cut_lane_starts_its_return_afresh(between_rollouts):
    rollout = Rollout(2, 0.5, 1)
    rollout.add(*step_of([4, 4]))
    if between_rollouts:
        rollout.take()
    rollout.cut(np.array([True, False]))
    rollout.add(*step_of([1, 1]))
    assert rollout.take()[1][-2:].tolist() == [1, 3]


def test_the_next_stack_drops_the_oldest_frame_and_masks_are_not_stacked():
    rollout, (step, _, action) = Rollout(1, 0.9, 3), step_of([0], next_obs=4)
    seen = {"obs": np.float32([[[1], [2], [3]]]), "action_mask": np.array([[True, False]])}
    rollout.add(step | {"next_action_mask": np.int8([[0, 1]])}, seen, action)
    fields, _ = rollout.take()
    assert (fields["next_obs"].tolist(), fields["next_action_mask"].tolist()) == ([[[2], [3], [4]]], [[False, True]])


@pytest.mark.parametrize(("size", "at_once"), [(1, 1), (4, 2), (5, 3), (64, 2)])
def test_a_pass_serves_each_real_row_once_in_full_batches(size, at_once):
    fields = {"index": np.arange(20), "weight": np.float32(np.arange(20) % 4 > 0)}
    blocks = list(minibatches(fields, size, at_once, np.random.default_rng(0)))
    index, weight = (np.concatenate([block[name] for block in blocks]) for name in fields)
    assert sorted(index[weight > 0]) == [row for row in range(20) if row % 4] != index[weight > 0].tolist()
    assert all(len(block["index"]) in range(size, size * at_once + 1, size) for block in blocks)
    assert weight.reshape(-1, size).any(axis=1).all() and fields["weight"].sum() == 15
