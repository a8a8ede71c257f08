"""Estimates the values of policies from logged data, and keeps them in the runs' folders."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from offrl import files
from offrl.compiling import announce_compiling
from offrl.data.dataset import Dataset
from offrl.data.open import open_store
from offrl.data.splitting import groups_of
from offrl.data.store.reader import Store
from offrl.errors import OffrlError, notify, unknown, whole_number
from offrl.estimators.logged import Logged
from offrl.estimators.scoring import Score, Scorer
from offrl.evaluation.candidates import Candidate, find_candidates, held_out_by, match_to_runs, runs_of, shared_gamma
from offrl.evaluation.ranking import rank
from offrl.evaluation.rules import Rule
from offrl.files import PathLike
from offrl.learners.fqe import FQE, FQESettings
from offrl.models.threads import Threads, default_threads
from offrl.nets.actions import find_codec
from offrl.progress import show_progress
from offrl.replay.table import map_store
from offrl.runs.folder import RunFolder
from offrl.runs.run import Run
from offrl.settings import declared

FQE_SETTINGS = ("hidden", "lr", "batch_size", "tau", "weight_decay", "activation", "layer_norm")
FEWEST_REFITS = 3
LONGEST_HORIZON = 1000


def estimate(
    runs: Run | PathLike | Rule | Sequence[Run | PathLike | Rule],
    data: Dataset | PathLike,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    checkpoint: str | int | None = None,
    held_out: bool = False,
    group: str | None = None,
    refits: int | None = None,
    fqe: dict[str, Any] | None = None,
    seed: int = 0,
    progress: bool = True,
    **parts: Any,
) -> dict[str, Any]:
    """Estimate from `data` each run's value and its lift over the logging policy, with 95% intervals and warnings.

    In place of a run, `"random"` is the uniform policy. A function, or `"module:function"`, is a rule that takes a
    DataFrame of the log's features and returns an action for each row. A value is the return discounted by `gamma`,
    which defaults to the runs', or else the total over `horizon` decisions.

    `checkpoint` is `"last"`, `"best"`, `"all"` or a number; the default is all of a single run and the last of several.
    With `held_out`, only the episodes count that the runs held out. Episodes that share a value in the column `group`,
    such as a customer's, are not taken as independent.

    `fqe` has the fitted network's settings; `parts` are as for `load_policy`, and `algo` may be a list, from which
    each run of your own learners takes its class.

    Return `estimates`, best first, the logging policy's estimate as `logged`, and what it was seen to earn as
    `behaviour`. An estimate that is not `usable` ranks last.
    Each run's folder keeps its estimates, for `report`, unless the run was opened by URL.
    """
    candidates = find_candidates(runs, checkpoint)
    folders = runs_of(candidates)
    if isinstance(parts.get("algo"), str):  # it need not be the learner of every run
        parts["algo"] = [parts["algo"]]
    seed = whole_number("seed", seed, 0)
    settings = _parse_fqe_settings(fqe or {})
    if refits is not None:
        refits = whole_number("refits", refits, FEWEST_REFITS)
    gamma, horizon = parse_outlook(gamma, horizon)
    gamma = shared_gamma(folders) if gamma is None else gamma

    store = open_store(data)
    _check_estimable(store, candidates)
    chosen = held_out_by(folders, store) if held_out else None
    groups = None if group is None else groups_of(store, group)
    with tempfile.TemporaryDirectory() as scratch:  # a copy stays readable while it is open
        matched = match_to_runs(store, folders, Path(scratch))

    threads = default_threads(matched.header.schema, FQESettings(**settings))
    with Threads(threads), torch.random.fork_rng(devices=[]), announce_compiling(progress):
        logged = Logged(map_store(matched), gamma, chosen, horizon or 0, groups)
        scorer = Scorer(logged, _propensities(matched, logged), seed, refits, settings)
        scores = _score_all(candidates, scorer, logged, parts, progress)
        headline = scorer.headline(scores)

    entries = rank(candidates, scores, scorer, headline, None if held_out else store)
    about = {"data": store.address, "gamma": gamma, "horizon": horizon, "episodes": logged.episodes}
    about["groups"] = logged.group_count
    baselines = {"logged": scorer.logger.estimators[headline].to_json(), "behaviour": scorer.behaviour(headline)}
    context = about | baselines | {"fingerprint": store.header.fingerprint()}
    for folder in folders:
        _save(folder, [entry | context for entry in entries if entry["run"] == folder.address])
    return about | {"estimates": entries} | baselines


def parse_outlook(gamma: float | None, horizon: int | None) -> tuple[float | None, int | None]:
    """Check how far a value is to look ahead. With a horizon, gamma is 1."""
    if horizon is None:
        return None if gamma is None else declared(FQESettings)["gamma"].parse(gamma), None
    if gamma is not None:
        raise OffrlError("--gamma and --horizon both say how far to look ahead. Pass only one.")
    horizon = whole_number("horizon", horizon)
    if horizon > LONGEST_HORIZON:
        raise OffrlError(f"horizon can be at most {LONGEST_HORIZON:,} decisions. Pass a shorter one, or --gamma.")
    return 1.0, horizon


def _parse_fqe_settings(given: dict[str, Any]) -> dict[str, Any]:
    stray = given.keys() - set(FQE_SETTINGS)
    if stray:
        raise unknown("setting of FQE", min(stray), FQE_SETTINGS)
    return {name: declared(FQESettings)[name].parse(value) for name, value in given.items()}


def _check_estimable(store: Store, candidates: list[Candidate]) -> None:
    if store.header.episodes < 2:
        raise OffrlError(f"{store.address} has fewer than 2 episodes, and intervals come from resampling episodes.")
    has_random = any(candidate == Candidate(None) for candidate in candidates)
    codec = find_codec(store.header.schema.action_space, FQE.ACTIONS)
    if has_random and (codec is None or codec.kind != "discrete"):
        raise OffrlError("The random policy can be estimated only for discrete actions. Leave it out.")


def _propensities(store: Store, logged: Logged) -> np.ndarray:
    """Return each logged row's propensity, which is NaN where the store has none."""
    if store.header.schema.has_propensity:
        return store.read("propensity")[logged.table_rows]
    return np.full(len(logged), np.nan)


def _score_all(
    candidates: list[Candidate], scorer: Scorer, logged: Logged, parts: dict[str, Any], progress: bool
) -> list[Score]:
    """Score each candidate. Checkpoints often act alike, and those that do share one score."""
    scores = []
    known: dict[tuple[int, ...], Score] = {}
    with show_progress("estimate", len(candidates), progress) as report:
        for candidate in candidates:
            decisions = candidate.decisions(logged, parts)
            actions = [part for part in (decisions.action, decisions.next_action) if part is not None]
            key = (decisions.frame_stack, *(hash(part.tobytes()) for part in actions))
            if key not in known:
                known[key] = scorer.score(decisions)
            scores.append(known[key])
            report(len(scores), "")
    return scores


def _save(folder: RunFolder, entries: list[dict[str, Any]]) -> None:
    """Keep estimates in a run's folder, in place of earlier ones of the same checkpoints on the same data."""
    url = folder.location.url
    if url:
        notify(f"{url} is read-only, so reports will lack these estimates. To keep them, estimate before publishing.")
        return

    path = folder.path / "estimates.json"

    def key(entry: dict[str, Any]) -> tuple[Any, ...]:
        return entry["checkpoint"], entry["fingerprint"], entry["gamma"], entry.get("horizon")

    kept = {}
    with suppress(KeyError, OSError, TypeError, ValueError):  # a missing or damaged file is started anew
        kept = {key(entry): entry for entry in json.loads(path.read_bytes())["estimates"]}
    kept |= {key(entry): entry for entry in entries}

    try:
        files.check_writable(path)
        files.write_json(path, {"estimates": list(kept.values())})
    except OSError as error:
        notify(f"Cannot write {path}: {error.strerror}. Reports will lack these estimates.")
    except OffrlError as error:
        notify(f"{error} Reports will lack these estimates.")
