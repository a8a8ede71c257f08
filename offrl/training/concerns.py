"""Signs that a run's policy should not be trusted, which need no environment to see."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from offrl.data.schema import spaces
from offrl.errors import Caution, notify
from offrl.learners.registry import Algorithm
from offrl.models.model import Model
from offrl.models.rewards import RewardRange
from offrl.models.units import sample_column
from offrl.nets.batch import Batch
from offrl.nets.devices import seeded
from offrl.nets.networks import tensors_of
from offrl.replay.samplers import Sampling
from offrl.replay.stream import Stream
from offrl.replay.table import Table

VALUE_SLACK = 0.25  # of the range of possible values
LEAST_VALUE_SLACK = 2.0  # as a learner sees it; a penalty or an entropy bonus moves values by about so much
SAMPLED_ROWS = 4096
PROBES = 256  # of those rows, at which the policy is asked
NEIGHBOURS = 64
MOST_FEATURES = 1024  # with more, nearness says little
LEAST_NEAR = 0.2  # in halves of an action's range
USUAL_SHARE = 0.95  # of the logged actions count as near their neighbours'
MOST_UNCOVERED = 0.25  # of the states, more than for the logged actions themselves
PLAINLY_LARGER = 20  # times


def impossible_values(
    model: Model, means: dict[str, float], rewards: RewardRange, is_online: bool = False
) -> Iterator[Caution]:
    """Yield a concern if the mean Q is well outside what such rewards can add up to."""
    if "q_mean" not in means:
        return
    scaling = model.units.rewards
    low, high = rewards.value_bounds(model.settings.gamma, scaling.shift)
    lowest = min(low, scaling.centre)  # where values begin
    highest = max(high, scaling.centre)
    slack = max(VALUE_SLACK * (highest - lowest), LEAST_VALUE_SLACK / scaling.scale)
    if not lowest - slack <= means["q_mean"] <= highest + slack:
        remedy = "Train again with a lower lr or gamma" if is_online else _remedy(model.algorithm, "a lower gamma")
        yield Caution(
            code="impossible_values",
            message=(
                f"Mean Q is {means['q_mean']:.4g}, and the rewards allow only {low:.4g} to {high:.4g}, so the policy "
                "follows the errors of its critic."
            ),
            remedy=f"{remedy}.",
        )


class Coverage:
    """Checks that a policy acts as the data did in states like the one at hand, on a fixed sample of `episodes`."""

    def __init__(self, model: Model, table: Table, episodes: np.ndarray | None) -> None:
        self._model = model
        self._table = table
        self._episodes = episodes

    def concerns(self) -> Iterator[Caution]:
        if not self._can_judge():
            return
        model = self._model.eval()
        probes, nearby = self._neighbourhoods
        with torch.no_grad(), seeded(model.device, 0):
            scores = model.learner(probes.obs, probes.action_mask)
        chosen = torch.as_tensor(model.actions.greedy(scores.numpy(force=True)), device=model.device)

        logged_gaps = self._least_gaps(probes.action, nearby[:, 1:])  # a row is its own nearest neighbour
        near = 0.5 if model.actions.ids else max(float(logged_gaps.quantile(USUAL_SHARE)), LEAST_NEAR)
        uncovered = float((self._least_gaps(chosen, nearby) > near).float().mean())
        if uncovered - float((logged_gaps > near).float().mean()) > MOST_UNCOVERED:
            remedy = _remedy(model.algorithm, "flow, which keeps apart different ways of acting")
            yield Caution(
                code="policy_left_data",
                message=(
                    f"In {uncovered:.0%} of the logged states, the policy does something unlike all that was logged in "
                    "similar ones, so the data cannot tell what that brings."
                ),
                remedy=f"{remedy}.",
            )

    def _can_judge(self) -> bool:
        """Say whether an action follows from one row, and whether nearness of states and actions means anything."""
        model = self._model
        learner = model.learner
        takes_rows = learner._own_acting_state is None and not learner._batch_needs.get("sequence_length")
        leaves = spaces.leaves(model.schema.observation_space, "obs").values()
        features = sum(part[0].numel() for part in tensors_of(learner.task.example_obs))
        has_plain_states = features <= MOST_FEATURES and not any(map(spaces.is_image, leaves))
        has_plain_states &= not learner.task.shared_weights  # whose features change as it trains
        has_plain_actions = model.actions.kind in ("discrete", "continuous")
        return takes_rows and has_plain_states and has_plain_actions and len(self._table) > NEIGHBOURS

    @cached_property
    def _neighbourhoods(self) -> tuple[Batch, Tensor]:
        """The probes, and the actions that were logged nearest to each: (probes, neighbours, ...)."""
        rows = min(SAMPLED_ROWS, len(self._table))
        needs = replace(self._model.needs(), rows=rows, returns_to_go=False)
        stream = Stream(self._table, needs, Sampling("shuffle", 0), episodes=self._episodes)
        fields = stream.draw(rows)
        sample = self._model.batch(fields)
        points = torch.cat([part.flatten(1) * part.is_floating_point() for part in tensors_of(sample.obs)], dim=1)
        distances = torch.cdist(points[:PROBES].float(), points.float())
        distances.fill_diagonal_(-math.inf)
        nearest = distances.topk(NEIGHBOURS, largest=False).indices
        return self._model.batch(tree_map(lambda part: part[:PROBES], fields)), sample.action[nearest]

    def _least_gaps(self, actions: Tensor, nearby: Tensor) -> Tensor:
        """Return how far each action is from the closest of its `nearby` ones. Different ids are 1 apart."""
        if self._model.actions.ids:
            return (nearby != actions[:, None]).all(dim=1).float()
        return (nearby - actions[:, None]).square().mean(dim=2).sqrt().amin(dim=1)


def _remedy(algorithm: Algorithm, otherwise: str) -> str:
    """Say what keeps a policy nearer to its data."""
    if algorithm.offline_relative:
        return f"Train {algorithm.offline_relative}, which keeps to the data"
    if algorithm.restraint in algorithm.learner.POWERS_OF_REWARD:
        return f"Train again with a higher {algorithm.restraint} and reward_scale=auto"
    if algorithm.restraint:
        return f"Train again with a higher {algorithm.restraint}"
    return f"Try {otherwise}"


def warn_if_rewards_differ(dataset: Table, met: np.ndarray) -> None:
    """Warn if the rewards that were `met` in an environment cannot be in the units of a dataset's."""
    low, high = RewardRange.of_table(dataset).extremes
    margin = 0.5 * (high - low) + 1e-6 * max(-low, high)
    is_mostly_outside = np.mean((met < low - margin) | (met > high + margin)) > 0.5
    logged_size = _size_of_larger(sample_column(dataset, "reward"))
    is_smaller = 0 < np.abs(met).max() < logged_size / PLAINLY_LARGER
    is_larger = _size_of_larger(met) > max(-low, high, PLAINLY_LARGER * logged_size) > 0
    if is_mostly_outside or is_smaller or is_larger:
        notify(
            f"The dataset's rewards lie from {low:.4g} to {high:.4g}, and the environment's so far from "
            f"{met.min():.4g} to {met.max():.4g}. Batches mix the two, so they must mean the same. "
            "Bring the data into line with offrl.relabel, and train on that."
        )


def _size_of_larger(reward: np.ndarray) -> float:
    """Return the size of the larger rewards, but for a rare prize. A good policy may bring most costs near 0."""
    sizes = np.abs(reward[reward != 0])
    return float(np.quantile(sizes, 0.95)) if len(sizes) else 0.0
