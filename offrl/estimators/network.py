"""Fitting a learner to logged episodes in memory, again and again on one engine."""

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
from offrl.models.model import Model
from offrl.models.settings import resolve
from offrl.models.updater import Updater
from offrl.replay.stream import Stream

LEFT_OF_HORIZON = 0.01  # the share of the discounted future that a fit may leave uncovered
FEWEST_UPDATES = 1500
READINGS = 12  # of the value, while the horizon is covered once
MOST_COVERS = 3
DRIFT = 0.1  # of the data's spread of values: a value that moves less than this has settled


class _Drawn:
    """A sampler that draws from `rows` with replacement. A row that is listed twice comes twice as often."""

    def __init__(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        self._rows = rows
        self._rng = rng

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return self._rows[self._rng.integers(len(self._rows), size=count)], np.ones(count, np.float32)

    def state(self) -> dict[str, Any]:
        return dict(self._rng.bit_generator.state)

    def restore(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state


class Fitter:
    def __init__(self, learner: type[Learner], logged: Logged, settings: Mapping[str, Any]) -> None:
        self._logged, self._algorithm = logged, Algorithm(learner.__name__, learner)
        resolved = resolve(self._algorithm, {"gamma": logged.gamma}, settings)
        self.model = Model(self._algorithm, logged.schema, resolved.learner, {}, 0)
        for _, state in logged.states(np.arange(len(logged))):
            for name, normalizer in self.model.preprocess.normalizers():
                normalizer.observe(state[name])
        self._updater = Updater(self.model, resolved, "auto", 0)

    def reset(self, seed: int) -> None:
        """New weights, in the tensors that the engine knows."""
        fresh = Model(self._algorithm, self._logged.schema, self.model.settings, {}, seed)
        self.model.learner.load_state_dict(fresh.learner.state_dict())

    def train(
        self,
        rows: np.ndarray,
        rng: np.random.Generator,
        updates: int,
        anneals: bool,
        next_actions: Callable[[np.ndarray, Columns], np.ndarray] | None = None,
    ) -> None:
        """On batches drawn from `rows`. The learning rate stays as it is, or if it `anneals` falls to its end."""
        needs = self.model.needs()
        stream = Stream(self._logged.table, needs, lambda _: _Drawn(rows, rng), episodes=self._logged.chosen)
        for done in range(0, updates, self._updater.most_at_once):
            count = min(self._updater.most_at_once, updates - done)
            fields = stream.draw(count * needs.rows)
            if next_actions:
                fields["next_action"] = self.coded(next_actions(stream.drawn, fields))
            progress = np.arange(done, done + count) / updates if anneals else 0.0
            self._updater.run(fields, progress)

    def coded(self, actions: np.ndarray) -> np.ndarray:
        return actions.astype(np.int64) if self._logged.choices else self.model.actions.to_learner(actions)


class NetworkFit:
    """Fitted Q evaluation with the `FQE` learner."""

    REFITS = 10

    def __init__(self, logged: Logged, frame_stack: int, settings: Mapping[str, Any]) -> None:
        self._logged, self._fitter = logged, Fitter(FQE, logged, {"frame_stack": frame_stack, **settings})
        learner = self._fitter.model.learner
        assert isinstance(learner, FQE)
        self._learner = learner
        # Each move of the target network by 1 looks one step further ahead. A policy may last longer than the log's.
        steps = math.inf if logged.gamma == 1 else math.log(LEFT_OF_HORIZON) / math.log(max(logged.gamma, 1e-9))
        if logged.gamma == 1 or not len(logged.cut):
            steps = min(steps, 3 * logged.lengths.max())
        self._reading_every = math.ceil(max(steps / learner.settings.tau, FEWEST_UPDATES) / READINGS)

    def fit(self, decisions: Decisions, counts: np.ndarray, seed: int) -> bool:
        """To each episode taken `counts` times. Returns whether the value settled."""
        logged, fitter, rng = self._logged, self._fitter, np.random.default_rng(seed)
        self._decisions = decisions
        fitter.reset(seed)
        self._learner.centre.fill_(logged.typical_value[0])
        self._learner.scale.fill_(logged.typical_value[1])
        self._learner.bounds.copy_(torch.tensor(logged.possible))
        times = counts[logged.episode]
        if decisions.stops_at_cuts:
            times[logged.cut] = 0
        if not len(rows := np.repeat(np.arange(len(logged)), times)):
            return False

        def next_actions(drawn: np.ndarray, fields: Columns) -> np.ndarray:
            if decisions.following is not None:
                return decisions.following[drawn]
            return (rng.random((len(drawn), logged.choices or 1)) * fields.get("next_action_mask", 1)).argmax(axis=1)

        watched, readings, is_settled = logged.firsts[:: len(logged.firsts) // 512 + 1], list[float](), False
        while not is_settled and len(readings) < MOST_COVERS * READINGS and np.isfinite(readings).all():
            fitter.train(rows, rng, self._reading_every, False, next_actions)
            readings.append(float(self.values(watched).mean()))
            if len(readings) >= READINGS:
                drift = abs(np.mean(readings[-3:]) - np.mean(readings[-6:-3]))
                is_settled = bool(drift <= DRIFT * logged.typical_value[1])
        fitter.train(rows, rng, READINGS // 2 * self._reading_every, True, next_actions)
        return is_settled

    def values(self, rows: np.ndarray, following: bool = False) -> np.ndarray:
        """Of the policy, from these rows' states or from their successors."""
        return self._values(self._decisions, rows, following)

    def logged_values(self, rows: np.ndarray) -> np.ndarray:
        """Of the logged action, with the policy acting after it."""
        return self._values(Decisions(self._logged.action), rows, False)

    @torch.no_grad()
    def _values(self, decisions: Decisions, rows: np.ndarray, following: bool) -> np.ndarray:
        model, learner, parts = self._fitter.model.eval(), self._learner, [np.zeros(0)]
        for part, state in self._logged.states(rows, model.settings.frame_stack, following):
            obs = model.observe({name: torch.from_numpy(values) for name, values in state.items()})
            if choices := self._logged.choices:
                chances = decisions.chances(part, state.get("action_mask"), choices, following)
                parts.append((learner.q_values(obs).numpy() * chances).sum(axis=1))
            else:
                actions = decisions.following if following else decisions.now
                assert actions is not None
                parts.append(learner.value(learner.q, obs, torch.from_numpy(self._fitter.coded(actions[part]))).numpy())
        return np.concatenate(parts)
