"""Puts scored policies in order, as the entries that `estimate` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from offrl.data.store.reader import Store
from offrl.errors import Caution, in_words
from offrl.estimators.intervals import Interval
from offrl.estimators.scoring import Score, Scorer
from offrl.evaluation.candidates import Candidate

LIFT = ("lift", "lift_low", "lift_high")


@dataclass(frozen=True, eq=False)
class _Scored:
    candidate: Candidate
    score: Score
    interval: Interval  # by the headline estimator
    faults: list[Caution]


def rank(
    candidates: list[Candidate], scores: list[Score], scorer: Scorer, headline: str, store: Store | None
) -> list[dict[str, Any]]:
    """Return an entry for each candidate, best first, with those that are not usable last.

    `store` is what the policies may have been trained on, or None if only held-out episodes were used.
    """
    policies = [
        _Scored(candidate, score, score.estimators[headline], scorer.faults(score, headline))
        for candidate, score in zip(candidates, scores, strict=True)
    ]
    policies.sort(key=lambda policy: (bool(policy.faults), -np.nan_to_num(policy.interval.value, nan=-np.inf)))
    best, *others = policies
    tied = [other for other in others if not other.faults and not best.interval.exceeds(other.interval)]

    entries = []
    for policy in policies:
        cautions = [
            *policy.faults,
            *scorer.cautions(policy.score, headline),
            *_training_data_warning(policy.candidate, store),
            *_tie_warning(policy, best, tied),
        ]
        entries.append(_entry(policy, scorer, headline, cautions))
    return entries


def _training_data_warning(candidate: Candidate, store: Store | None) -> list[Caution]:
    if store is None or candidate.run is None or not candidate.trained_on(store):
        return []
    remedy = "Pass --held-out" if candidate.run.record.settings.get("holdout") else "Use other episodes"
    message = "The policy is scored on episodes that it was trained on, which flatters it."
    return [Caution(code="trained_on", message=message, remedy=f"{remedy}.")]


def _tie_warning(policy: _Scored, best: _Scored, tied: list[_Scored]) -> list[Caution]:
    """Warn the best policy and those that are `tied` with it of each other."""
    if policy in tied:
        others = best.candidate.name
    elif policy is best and tied:
        others = tied[0].candidate.name + (f" and {len(tied) - 1} more" if len(tied) > 1 else "")
    else:
        return []
    return [Caution(code="tied", message=f"It cannot be told apart from {others}.", remedy="Choose by other means.")]


def _entry(policy: _Scored, scorer: Scorer, headline: str, cautions: list[Caution]) -> dict[str, Any]:
    candidate = policy.candidate
    figures = {name: interval.to_json() for name, interval in policy.score.estimators.items()}
    for name in figures.keys() & scorer.logger.estimators.keys():
        figures[name] |= scorer.lift(policy.score, name).to_json(LIFT)
    return {
        "run": candidate.run.address if candidate.run else candidate.name,
        "checkpoint": candidate.checkpoint,
        **figures[headline],
        "estimator": headline,
        "usable": not policy.faults,
        "warnings": list(map(in_words, cautions)),
        "cautions": cautions,
        "estimators": {name: found | {"trusted": name in policy.score.trusted} for name, found in figures.items()},
        "effective_episodes": policy.score.effective_episodes,
        "effective_rows": policy.score.effective_rows,
        "unsupported": policy.score.unsupported,
    }
