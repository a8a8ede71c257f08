"""Fits a learner to logged episodes in memory, again and again on one engine."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from offrl.data.schema.spaces import Columns
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.learners.fqe import FQE
from offrl.learners.learner import Learner
from offrl.learners.registry import Algorithm
from offrl.models.fitting import prepare_normalizers
from offrl.models.model import Model
from offrl.models.settings import resolve
from offrl.models.units import focus_actions
from offrl.models.updater import Updater
from offrl.replay.stream import Stream

LEFT_OF_HORIZON = 0.01  # the share of the discounted future that a fit may leave uncovered
FEWEST_UPDATES = 1500
READINGS = 12  # of the value, while the horizon is covered once
MOST_COVERS = 3
DRIFT = 0.1  # of the data's spread of values: a value that moves less than this has settled
DRIFT_READINGS = 3  # the drift is between the means of the last so many readings and of those before them
MOST_WATCHED_STARTS = 512  # that a reading is the mean of
LONGEST_EPISODE_FACTOR = 3  # a policy's episodes may last longer than the log's


class _ListedRowSampler:
    """Draws from `rows` with replacement. A row that is listed twice comes twice as often."""

    def __init__(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        self._rows = rows
        self._rng = rng
        self.places = np.zeros(0, np.int64)
        """Where the latest draw's rows are listed."""

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        self.places = self._rng.integers(len(self._rows), size=count)
        return self._rows[self.places], np.ones(count, np.float32)

    def state(self) -> dict[str, Any]:
        return dict(self._rng.bit_generator.state)

    def restore(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state


class LearnerFitter:
    """Trains a model on rows of a log. It can start afresh without building its engine again."""

    def __init__(self, learner: type[Learner], logged: Logged, settings: Mapping[str, Any]) -> None:
        self._logged = logged
        self._algorithm = Algorithm(learner.__name__, learner)
        resolved = resolve(self._algorithm, {"gamma": logged.gamma}, settings)
        self.model = Model(self._algorithm, logged.schema, resolved.learner, {}, 0)
        prepare_normalizers(self.model, logged.table)
        focus_actions(self.model.actions, logged.table)
        for _, state in logged.states(np.arange(len(logged)), origins=self.model.preprocess.origins()):
            for name, observer in self.model.preprocess.observers():
                observer.observe(state[name])
        self._updater = Updater(self.model, resolved, "auto", 0)

    def reset(self, seed: int) -> None:
        """Put new weights into the tensors that the engine knows."""
        fresh = Model(self._algorithm, self._logged.schema, self.model.settings, {}, seed)
        self.model.learner.load_state_dict(fresh.learner.state_dict())

    def train(
        self,
        rows: np.ndarray,
        rng: np.random.Generator,
        updates: int,
        *,
        anneals: bool,
        replacements: Callable[[np.ndarray, Columns], Columns] | None = None,
    ) -> None:
        """Train on batches drawn from `rows`. The learning rate stays as it is, or if it `anneals` falls to its end.

        `replacements` takes the drawn rows and their fields, and returns fields to use in place of the logged ones.
        """
        needs = self.model.needs()
        sampler = _ListedRowSampler(self._logged.table_rows[rows], rng)
        stream = Stream(self._logged.table, needs, lambda _: sampler)
        for done in range(0, updates, self._updater.most_at_once):
            count = min(self._updater.most_at_once, updates - done)
            fields = stream.draw(count * needs.rows)
            if replacements:
                fields |= replacements(rows[sampler.places], fields)
            progress = np.arange(done, done + count) / updates if anneals else 0.0
            self._updater.run(fields, progress)


class NetworkFit:
    """Runs fitted Q evaluation with the `FQE` learner. Its values are those of the last `fit`."""

    REFITS = 10

    def __init__(self, logged: Logged, frame_stack: int, settings: Mapping[str, Any]) -> None:
        self._logged = logged
        self._fitter = LearnerFitter(FQE, logged, {"frame_stack": frame_stack, "horizon": logged.horizon, **settings})
        learner = self._fitter.model.learner
        assert isinstance(learner, FQE)
        self._learner = learner
        # Each move of the target network by 1 looks one step further ahead.
        updates_per_cover = max(_horizon(logged) / learner.settings.tau, FEWEST_UPDATES)
        self._updates_per_reading = math.ceil(updates_per_cover / READINGS)

    def fit(self, decisions: Decisions, counts: np.ndarray, seed: int) -> bool:
        """Fit the policy's values to each episode taken `counts` times, and return whether they settled."""
        logged = self._logged
        rng = np.random.default_rng(seed)
        self._decisions = decisions
        self._fitter.reset(seed)
        self._learner.centre.fill_(logged.typical_value.mean)
        self._learner.scale.fill_(logged.typical_value.spread)
        self._learner.bounds.copy_(torch.tensor(logged.value_bounds))
        self._learner.shares.copy_(torch.tensor(_shares_of_value(logged)))
        rows = np.repeat(np.arange(len(logged)), counts[logged.episode])
        taken = decisions.logged_actions(logged)

        def actions(drawn: np.ndarray, fields: Columns) -> Columns:
            if decisions.next_action is not None:
                return {"action": taken[drawn], "next_action": decisions.next_action[drawn]}
            if "next_action_mask" not in fields:
                return {"next_action": rng.integers(logged.codec.size, size=len(drawn))}
            mask = fields["next_action_mask"]
            return {"next_action": (rng.random(mask.shape, np.float32) * mask).argmax(axis=1)}  # any legal one

        watched = logged.firsts[:: logged.episodes // MOST_WATCHED_STARTS + 1]
        readings: list[float] = []
        is_settled = False
        while not is_settled and len(readings) < MOST_COVERS * READINGS and np.isfinite(readings).all():
            self._fitter.train(rows, rng, self._updates_per_reading, anneals=False, replacements=actions)
            readings.append(float(self.values(watched, logged.steps_left[watched]).mean()))
            is_settled = _has_settled(readings, logged.typical_value.spread)

        half_a_cover = READINGS // 2 * self._updates_per_reading
        self._fitter.train(rows, rng, half_a_cover, anneals=True, replacements=actions)
        return is_settled

    def values(self, rows: np.ndarray, left: np.ndarray, *, at_next: bool = False) -> np.ndarray:
        """Return the policy's values, from these rows' states or from their successors, with so many steps `left`."""
        return self._values(self._decisions, rows, left, at_next=at_next)

    def logged_values(self, left: np.ndarray) -> np.ndarray:
        """Return the value of each row's logged action, with the policy acting after it."""
        as_logged = Decisions(self._decisions.logged_actions(self._logged))
        return self._values(as_logged, np.arange(len(self._logged)), left, at_next=False)

    @torch.no_grad()
    def _values(self, decisions: Decisions, rows: np.ndarray, left: np.ndarray, *, at_next: bool) -> np.ndarray:
        model = self._fitter.model.eval()
        learner = self._learner
        action_count = self._logged.action_count
        values = np.zeros(len(rows))
        done = 0
        for block, state in self._logged.states(rows, model.settings.frame_stack, at_next=at_next):
            place = slice(done, done + len(block))
            done += len(block)
            obs = model.observe({name: torch.from_numpy(part) for name, part in state.items()})
            steps = torch.from_numpy(left[place]) if self._logged.horizon else None
            if action_count:
                probabilities = decisions.probabilities(block, state.get("action_mask"), action_count, at_next=at_next)
                values[place] = (learner.outputs(learner.q, obs, None, steps).numpy() * probabilities).sum(axis=1)
            else:
                actions = decisions.next_action if at_next else decisions.action
                assert actions is not None
                values[place] = learner.value(learner.q, obs, torch.from_numpy(actions[block]), steps).numpy()
        return values


def _shares_of_value(logged: Logged) -> np.ndarray:
    """Return roughly what share of the whole horizon's value is earned in 0, 1, 2, ... steps."""
    going_on = (1 - logged.terminated.mean()) ** np.arange(logged.horizon)
    return np.append(0, going_on.cumsum()) / (going_on.sum() or 1)


def _horizon(logged: Logged) -> float:
    """Return how many steps ahead a fit must look."""
    longest_episode = LONGEST_EPISODE_FACTOR * logged.lengths.max()
    if logged.horizon:
        return logged.horizon if len(logged.cuts) else min(logged.horizon, longest_episode)
    if logged.gamma == 1:
        return longest_episode
    discounted = math.log(LEFT_OF_HORIZON) / math.log(max(logged.gamma, 1e-9))
    return discounted if len(logged.cuts) else min(discounted, longest_episode)


def _has_settled(readings: list[float], spread: float) -> bool:
    """Say whether the horizon has been covered once, and the value has stopped moving."""
    if len(readings) < READINGS:
        return False
    latest = np.mean(readings[-DRIFT_READINGS:])
    earlier = np.mean(readings[-2 * DRIFT_READINGS : -DRIFT_READINGS])
    return bool(abs(latest - earlier) <= DRIFT * spread)
