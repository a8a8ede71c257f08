"""Judging a model on episodes that it does not train on, where there is no environment to play in."""

import numpy as np

from offrl.data.edit import draw_episodes
from offrl.estimators.decisions import Decisions
from offrl.estimators.fitted import ValueFitter
from offrl.estimators.logged import Logged
from offrl.estimators.support import Support, faults
from offrl.models.model import Model
from offrl.models.settings import ReplaySettings, Settings
from offrl.models.updater import Updater
from offrl.replay.stream import Source
from offrl.replay.table import Table
from offrl.runs.record import Plan
from offrl.seeds import derive_seed

ROWS = 2048  # that the losses are measured on
REFITS = 3


def held_out(plan: Plan, episodes: int) -> np.ndarray | None:
    """True for each episode of the run's dataset that it does not train on."""
    share = plan.settings.get("holdout")
    return draw_episodes(episodes, share, derive_seed(plan.seed, "holdout")) if share else None


class Validation:
    """Each call gives the same rows and fits the same seeds, so that its numbers move only with the model."""

    def __init__(self, model: Model, updater: Updater, table: Table, chosen: np.ndarray, settings: Settings, seed: int):
        assert isinstance(settings.feed, ReplaySettings)
        self._model, self._updater, size = model, updater, model.settings.batch_size
        replay = ReplaySettings(n_step=settings.feed.n_step, sampler="shuffle")
        source = Source(table, model, replay, size, derive_seed(seed, "validation rows"), 1, chosen)
        self._batches = [source.draw(1) for _ in range(max(min(ROWS // size, 16), 1))]
        self._logged = Logged(table, model.settings.gamma, chosen) if settings.loop.best_by == "estimate" else None
        if self._logged:
            self._fitter = ValueFitter(self._logged, seed, REFITS)
            self._support = Support(self._logged, np.random.default_rng(derive_seed(seed, "support")))

    def __call__(self) -> dict[str, float]:
        metrics = self._updater.rehearse(self._batches) | self._agreement()
        if self._logged:
            decisions = Decisions.of_model(self._model, self._logged)
            fitted = self._fitter(decisions)
            if not faults(self._logged, fitted.value, fitted.is_settled, self._support.lacking(decisions)):
                metrics["estimate"] = fitted.value
        return {f"val_{name}": value for name, value in metrics.items()}

    def _agreement(self) -> dict[str, float]:
        """How often the policy takes the logged action; or how far from it it is, in halves of the range."""
        model, scores = self._model.eval(), []
        for fields in self._batches:
            chosen = model.greedy({name: fields[name] for name in model.schema.observed()})
            scores.append(chosen == fields["action"] if chosen.ndim == 1 else np.abs(chosen - fields["action"]))
        return {"action_match" if model.learner.task.discrete else "action_error": float(np.mean(scores))}
