"""Ranking policies by their estimated value."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.data.open import as_dataset
from offrl.errors import OffrlError, notify, unknown, whole_number
from offrl.estimators.logged import Logged
from offrl.estimators.scoring import Score, Scorer
from offrl.evaluation.candidates import Candidate, find_candidates, held_out_by, matched, runs_of, shared_gamma
from offrl.files import PathLike
from offrl.learners.fqe import FQESettings
from offrl.models.threads import Threads
from offrl.progress import show_progress
from offrl.replay.table import map_store
from offrl.runs.folder import RunFolder
from offrl.runs.run import Run
from offrl.settings import declared
from offrl.training.request import default_threads

FQE_SETTINGS = ("hidden", "lr", "batch_size", "tau", "weight_decay", "activation", "layer_norm")


def estimate(
    runs: Run | PathLike | Sequence[Run | PathLike],
    data: Dataset | PathLike,
    *,
    gamma: float | None = None,
    checkpoint: str | int | None = None,
    held_out: bool = False,
    refits: int | None = None,
    fqe: dict[str, Any] | None = None,
    seed: int = 0,
    progress: bool = True,
    **parts: Any,
) -> dict[str, Any]:
    """Estimate the discounted return of each run's greedy policy from `data`, with a 95% interval and warnings.

    `"random"` in place of a run is the uniform policy. `checkpoint` is `"last"`, `"best"`, `"all"` or a number; the
    default is all of a single run and the last of several. `gamma` defaults to the runs'. With `held_out`, only the
    episodes count that the runs held out. `fqe` has the fitted network's settings; `parts` are as for `load_policy`.

    Returns `estimates`, best first, and the logging policy's `behaviour`. An estimate that is not `usable` ranks last.
    Each run's folder keeps its estimates, for `report`, unless the run was opened by URL.
    """
    candidates, seed, settings = find_candidates(runs, checkpoint), whole_number("seed", seed, 0), _settings(fqe or {})
    refits = None if refits is None else whole_number("refits", refits, 3)
    gamma = shared_gamma(runs_of(candidates)) if gamma is None else declared(FQESettings)["gamma"].parse(gamma)
    data = as_dataset(data)
    if store_of(data).header.episodes < 2:
        raise OffrlError(
            f"{store_of(data).address} has fewer than 2 episodes, and intervals come from resampling episodes."
        )
    if Candidate(None) in candidates and not isinstance(data.action_space, Discrete):
        raise OffrlError("The random policy can be estimated only for discrete actions. Leave it out.")
    chosen = held_out_by(runs_of(candidates), data) if held_out else None

    with tempfile.TemporaryDirectory() as scratch:
        store = store_of(matched(data, runs_of(candidates), Path(scratch)))
    with Threads(default_threads(store.header.schema, FQESettings(**settings))), torch.random.fork_rng(devices=[]):
        logged = Logged(map_store(store), gamma, chosen)
        known = store.read("propensity")[logged.places] if store.header.schema.has_propensity else None
        scorer = Scorer(logged, np.full(len(logged), np.nan) if known is None else known, seed, refits, settings)
        scores = _scores(candidates, scorer, logged, parts, progress)
        behaviour = scorer.behaviour()

    entries = _ranked(candidates, scores, scorer, None if held_out else data)
    about = {"data": store_of(data).address, "gamma": gamma, "episodes": len(logged.lengths)}
    for run in runs_of(candidates):
        context = about | {"fingerprint": data.fingerprint, "behaviour": behaviour}
        _keep(run, [entry | context for entry in entries if entry["run"] == run.address])
    return about | {"estimates": entries, "behaviour": behaviour}


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    if stray := sorted(given.keys() - set(FQE_SETTINGS)):
        raise unknown("setting of FQE", stray[0], FQE_SETTINGS)
    return {name: declared(FQESettings)[name].parse(value) for name, value in given.items()}


def _scores(
    candidates: list[Candidate], scorer: Scorer, logged: Logged, parts: dict[str, Any], progress: bool
) -> list[Score]:
    scores, known = [], dict[tuple[int, ...], Score]()  # checkpoints often act alike
    with show_progress("estimate", len(candidates), progress) as report:
        for candidate in candidates:
            decisions = candidate.decisions(logged, parts)
            actions = [part for part in (decisions.now, decisions.following) if part is not None]
            if (key := (decisions.frame_stack, *(hash(part.tobytes()) for part in actions))) not in known:
                known[key] = scorer.score(decisions)
            scores.append(known[key])
            report(len(scores), "")
    return scores


def _ranked(
    candidates: list[Candidate], scores: list[Score], scorer: Scorer, data: Dataset | None
) -> list[dict[str, Any]]:
    """`data` is what the policies may have been trained on."""
    headline = scorer.headline(scores)
    figures, faults = (
        [score.estimators[headline] for score in scores],
        [scorer.faults(score, headline) for score in scores],
    )
    order = sorted(range(len(scores)), key=lambda i: (bool(faults[i]), -np.nan_to_num(figures[i].value, nan=-np.inf)))
    best, *others = order
    rivals = [i for i in others if not faults[i] and not figures[best].exceeds(figures[i])]
    entries = []
    for i in order:
        candidate, warnings = candidates[i], faults[i] + scorer.doubts(scores[i], headline)
        if data is not None and candidate.run and candidate.trained_on(data):
            remedy = "Pass --held-out" if candidate.run.record.settings.get("holdout") else "Use other episodes"
            warnings.append(f"The policy is scored on episodes that it was trained on, which flatters it. {remedy}.")
        if i in rivals or (i == best and rivals):
            more = f" and {len(rivals) - 1} more" if i == best and len(rivals) > 1 else ""
            warnings.append(f"It cannot be told apart from {candidates[rivals[0] if i == best else best].name}{more}.")
        entries.append(
            {
                "run": candidate.run.address if candidate.run else candidate.name,
                "checkpoint": candidate.checkpoint,
                **figures[i].to_json(),
                "estimator": headline,
                "usable": not faults[i],
                "warnings": warnings,
                "estimators": {name: figure.to_json() for name, figure in scores[i].estimators.items()},
                "effective_episodes": scores[i].effective_episodes,
                "unsupported": scores[i].unsupported,
            }
        )
    return entries


def _keep(run: RunFolder, entries: list[dict[str, Any]]) -> None:
    """In place of earlier estimates of the same checkpoints on the same data."""
    if url := run.location.url:
        notify(f"{url} is read-only, so reports will lack these estimates. To keep them, estimate before publishing.")
        return
    path, key, latest = run.path / "estimates.json", itemgetter("checkpoint", "fingerprint", "gamma"), {}
    with suppress(KeyError, OSError, TypeError, ValueError):
        latest = {key(entry): entry for entry in json.loads(path.read_bytes())["estimates"]}
    try:
        files.check_writable(path)
        files.write_json(path, {"estimates": list((latest | {key(entry): entry for entry in entries}).values())})
    except OSError as error:
        notify(f"Cannot write {path}: {error.strerror}. Reports will lack these estimates.")
    except OffrlError as error:
        notify(f"{error} Reports will lack these estimates.")
