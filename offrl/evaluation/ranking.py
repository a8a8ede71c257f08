"""Puts scored policies in order, as the entries that `estimate` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from offrl.data.store.reader import Store
from offrl.estimators.intervals import Interval
from offrl.estimators.scoring import Score, Scorer
from offrl.evaluation.candidates import Candidate


@dataclass(frozen=True, eq=False)
class _Scored:
    candidate: Candidate
    score: Score
    interval: Interval  # by the headline estimator
    faults: list[str]


def rank(candidates: list[Candidate], scores: list[Score], scorer: Scorer, store: Store | None) -> list[dict[str, Any]]:
    """Return an entry for each candidate, best first, with those that are not usable last.

    `store` is what the policies may have been trained on, or None if only held-out episodes were used.
    """
    headline = scorer.headline(scores)
    policies = [
        _Scored(candidate, score, score.estimators[headline], scorer.faults(score, headline))
        for candidate, score in zip(candidates, scores, strict=True)
    ]
    policies.sort(key=lambda policy: (bool(policy.faults), -np.nan_to_num(policy.interval.value, nan=-np.inf)))
    best, *others = policies
    tied = [other for other in others if not other.faults and not best.interval.exceeds(other.interval)]

    entries = []
    for policy in policies:
        warnings = [
            *policy.faults,
            *scorer.warnings(policy.score, headline),
            *_training_data_warning(policy.candidate, store),
            *_tie_warning(policy, best, tied),
        ]
        entries.append(_entry(policy, headline, warnings))
    return entries


def _training_data_warning(candidate: Candidate, store: Store | None) -> list[str]:
    if store is None or candidate.run is None or not candidate.trained_on(store):
        return []
    remedy = "Pass --held-out" if candidate.run.record.settings.get("holdout") else "Use other episodes"
    return [f"The policy is scored on episodes that it was trained on, which flatters it. {remedy}."]


def _tie_warning(policy: _Scored, best: _Scored, tied: list[_Scored]) -> list[str]:
    """Warn the best policy and those that are `tied` with it of each other."""
    if policy in tied:
        return [f"It cannot be told apart from {best.candidate.name}."]
    if policy is best and tied:
        more = f" and {len(tied) - 1} more" if len(tied) > 1 else ""
        return [f"It cannot be told apart from {tied[0].candidate.name}{more}."]
    return []


def _entry(policy: _Scored, headline: str, warnings: list[str]) -> dict[str, Any]:
    candidate = policy.candidate
    return {
        "run": candidate.run.address if candidate.run else candidate.name,
        "checkpoint": candidate.checkpoint,
        **policy.interval.to_json(),
        "estimator": headline,
        "usable": not policy.faults,
        "warnings": warnings,
        "estimators": {name: interval.to_json() for name, interval in policy.score.estimators.items()},
        "effective_episodes": policy.score.effective_episodes,
        "unsupported": policy.score.unsupported,
    }
