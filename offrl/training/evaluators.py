"""Measuring a model while it trains: by playing in an environment, and on episodes that were held out."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from offrl.envs.make import Envs
from offrl.errors import OffrlError, notify
from offrl.estimators.decisions import Decisions
from offrl.estimators.fitted import ValueFitter
from offrl.estimators.logged import Logged
from offrl.estimators.points import Points
from offrl.estimators.support import Support, faults
from offrl.models.acting.actor import Actor
from offrl.models.acting.playing import play
from offrl.models.settings import ReplaySettings
from offrl.replay.samplers import Sampling
from offrl.replay.stream import Fields, Stream
from offrl.seeds import derive_seed
from offrl.training.build import Learning

VALIDATION_ROWS = 2048  # that the losses are measured on
MOST_VALIDATION_BATCHES = 16
REFITS = 3


class Evaluator(Protocol):
    criterion: str
    """The value of the setting `best_by` that makes its score decide."""
    score: str
    """The metric that is its score. Higher is better."""
    headline: tuple[str, ...]
    """The metrics to show beside the progress bar."""
    plays: bool
    """Whether it needs the environment. If so, it runs from before the first update and logs rows of its own."""

    def __call__(self) -> dict[str, float]:
        """Return the model's metrics, as it is now."""


def make_evaluators(learning: Learning, envs: Envs | None, held_out: np.ndarray | None) -> list[Evaluator]:
    """Make the evaluators that a run's settings ask for and its resources allow."""
    settings = learning.settings.loop
    evaluators: list[Evaluator] = []
    if envs and settings.eval_every != 0:
        if envs.vector and not envs.record:
            notify("Training without evaluation, which needs a single environment. Pass an id or a function to get it.")
        else:
            evaluators.append(Playing(learning, envs))
    if settings.stop_return is not None and not evaluators:
        raise OffrlError("stop_return needs evaluations. Pass --env, and leave eval_every above 0.")
    if held_out is not None and settings.eval_every != 0:
        evaluators.append(Validation(learning, held_out))
    return evaluators


class Playing:
    """Plays greedy episodes, from the same starts each time."""

    criterion = "return"
    score = "eval_return"
    headline: tuple[str, ...] = ("eval_return", "eval_success")
    plays = True

    def __init__(self, learning: Learning, envs: Envs) -> None:
        self._actor = Actor(learning.model, 1, learning.record.engine)
        self._env = envs.take(1)[0]
        self._episodes = learning.settings.loop.eval_episodes
        self._seed = derive_seed(learning.record.seed, "validation")

    def __call__(self) -> dict[str, float]:
        returns, lengths, success_rate = play(self._actor, self._env, self._episodes, self._seed)
        metrics = {
            "eval_return": float(returns.mean()),
            "eval_return_std": float(returns.std()),
            "eval_length": float(lengths.mean()),
        }
        if success_rate is not None:
            metrics["eval_success"] = success_rate
        return metrics


class Validation:
    """Measures on held-out episodes. It uses the same rows and seeds each time, so only the model moves its numbers."""

    criterion = "estimate"
    score = "val_estimate"
    headline: tuple[str, ...] = ("val_loss", "val_estimate")
    plays = False

    def __init__(self, learning: Learning, episodes: np.ndarray) -> None:
        assert learning.table is not None and isinstance(learning.settings.feed, ReplaySettings)
        self._model = learning.model
        self._updater = learning.updater
        seed = learning.record.seed

        needs = replace(self._model.needs(), n_step=learning.settings.feed.n_step)
        sampling = Sampling("shuffle", derive_seed(seed, "validation rows"))
        stream = Stream(learning.table, needs, sampling, episodes=episodes)
        batches = max(min(VALIDATION_ROWS // needs.rows, MOST_VALIDATION_BATCHES), 1)
        self._batches = [stream.draw(needs.rows) for _ in range(batches)]

        self._logged: Logged | None = None
        if learning.settings.loop.best_by == self.criterion:
            self._model.check_keeps_no_state("best_by=estimate")
            self._logged = Logged(learning.table, needs.gamma, episodes)
            self._fitter = ValueFitter(self._logged, seed, REFITS)
            points = Points(self._logged, np.random.default_rng(derive_seed(seed, "support")))
            self._support = Support(self._logged, points)

    def __call__(self) -> dict[str, float]:
        self._model.calls = 0
        metrics = self._updater.rehearse(self._batches) | self._agreement() | self._estimate()
        return {f"val_{name}": value for name, value in metrics.items()}

    def _agreement(self) -> dict[str, float]:
        """Measure how often the policy takes the logged action; or how far from it it is, in halves of the range."""
        model = self._model.eval()
        if model.keeps_state:  # its action does not follow from a row alone
            return {}
        names = [*model.schema.observed(), "action"]
        batches = [{name: _first_steps(batch, name) for name in names} for batch in self._batches]
        logged = np.array([batch.pop("action") for batch in batches])
        chosen = np.array([model.greedy(batch) for batch in batches])
        return model.actions.agreement(chosen, logged)

    def _estimate(self) -> dict[str, float]:
        """Return the policy's fitted value, if that was asked for and nothing speaks against it."""
        if self._logged is None:
            return {}
        decisions = Decisions.of_model(self._model, self._logged)
        fitted = self._fitter(decisions)
        if faults(self._logged, fitted.value, fitted.is_settled, self._support.unsupported_share(decisions)):
            return {}
        return {"estimate": fitted.value}


def _first_steps(batch: Fields, name: str) -> np.ndarray:
    """Return a field of a batch, with only the first step of each row if those are sequences."""
    return batch[name][:, 0] if "valid" in batch else batch[name]
