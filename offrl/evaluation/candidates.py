"""Finds the policies to be estimated, and puts data into their terms."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from offrl import files
from offrl.data.edit import in_terms_of
from offrl.data.schema.schema import Schema
from offrl.data.store.reader import Store
from offrl.errors import OffrlError, notify
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.evaluation.rules import Rule, decisions_of_rule, import_rule
from offrl.models.loading import load_model
from offrl.models.matching import check_match
from offrl.nets.preprocess import LABELS
from offrl.runs.folder import RunFolder
from offrl.runs.run import open_folder

RANDOM_NAMES = ("random", "uniform")
GAMMA_WITHOUT_RUNS = 0.99


@dataclass(frozen=True)
class Candidate:
    """Names a policy to be estimated."""

    run: RunFolder | None
    """With neither this nor a `rule`, it is the policy that picks a legal action uniformly."""
    checkpoint: int | None = None
    rule: Rule | None = None

    @property
    def name(self) -> str:
        if self.rule is not None:
            return getattr(self.rule, "__name__", type(self.rule).__name__)
        return f"{self.run.address} at {self.checkpoint}" if self.run else "random"

    def decisions(self, logged: Logged, parts: Mapping[str, Any]) -> Decisions:
        """Load the policy, and run it on the logged states."""
        if self.rule is not None:
            return decisions_of_rule(self.rule, self.name, logged)
        if self.run is None:
            return Decisions()
        assert self.checkpoint is not None
        decisions = Decisions.of_model(load_model(self.run, self.checkpoint, parts), logged)
        assert decisions.action is not None and decisions.next_action is not None
        if not (np.isfinite(decisions.action).all() and np.isfinite(decisions.next_action).all()):
            raise OffrlError(f"{self.name} gives actions that are not finite. Leave it out.")
        return decisions

    def trained_on(self, store: Store) -> bool:
        """Say whether the policy was trained on this store, on what it was cut from, or on a part of it."""
        data = self.run.record.data if self.run else None
        if data is None:
            return False
        trained = data.get("fingerprint")
        given = store.header.fingerprint()
        return trained == given or trained in store.header.source_fingerprints() or given in data.get("sources", ())


def find_candidates(runs: Any, checkpoint: str | int | None) -> list[Candidate]:
    """Open the runs that `estimate` was given, and list the checkpoints that it asks for."""
    given = [runs] if isinstance(runs, str | os.PathLike) or callable(runs) else list(runs)
    if not given:
        raise OffrlError("There is nothing to estimate. Name a run, a rule, or random.")
    folders = [_without_run(run) or open_folder(run) for run in given]
    if checkpoint is None:
        is_single_run = sum(isinstance(folder, RunFolder) for folder in folders) == 1
        checkpoint = "all" if is_single_run else "last"

    candidates = []
    for folder in folders:
        if isinstance(folder, Candidate):
            candidates.append(folder)
        elif checkpoint == "all":
            candidates += [Candidate(folder, number) for number in reversed(folder.checkpoints.numbers())]
        else:
            candidates.append(Candidate(folder, folder.checkpoints.find(checkpoint)))
    return candidates


def _without_run(given: Any) -> Candidate | None:
    """Return the candidate that is a rule or the uniform policy, if `given` names one. A folder of that name wins."""
    if callable(given):
        return Candidate(None, rule=given)
    if not isinstance(given, str) or files.is_url(given) or Path(given).exists():
        return None
    if given in RANDOM_NAMES:
        return Candidate(None)
    _, colon, function = given.rpartition(":")
    return Candidate(None, rule=import_rule(given)) if colon and function.isidentifier() else None


def runs_of(candidates: Sequence[Candidate]) -> list[RunFolder]:
    return list(dict.fromkeys(candidate.run for candidate in candidates if candidate.run))


def shared_gamma(runs: Sequence[RunFolder]) -> float:
    """Return the discount that all the runs were trained with, or raise if they differ."""
    if not runs:
        return GAMMA_WITHOUT_RUNS
    gammas = {run.record.settings["gamma"] for run in runs}
    if len(gammas) > 1:
        raise OffrlError(f"The runs were trained with different discounts, {sorted(gammas)}. Pass one as --gamma.")
    return float(gammas.pop())


def match_to_runs(store: Store, runs: Sequence[RunFolder], scratch: Path) -> Store:
    """Return the data with the runs' ids for labels, and with an id for every action of the log or of a run.

    That is the store itself, or else a copy in the folder `scratch`.
    """
    if not runs:
        return store
    wanted = [run.record.schema for run in runs]
    choices = _united_choices(store, runs)
    if choices:
        wanted = [_with_choices(schema, choices) for schema in wanted]
    matched = in_terms_of(store, wanted[0], scratch / "data.h5")

    for run, schema in zip(runs, wanted, strict=True):
        have = matched.header.schema
        space = schema.action_space
        if "action" in run.record.inferred and isinstance(space, Box) and have.action_space.shape == space.shape:
            have = replace(have, action_space=space)  # bounds that were only some log's extremes
        check_match(have, store.origin.path, schema, run.path, store.header.inferred)
    _warn_of_new_labels(store, runs)
    return matched


def _warn_of_new_labels(store: Store, runs: Sequence[RunFolder]) -> None:
    """Warn of each feature in which the data has labels that a run never trained on."""
    encoding = store.header.schema.encoding
    if encoding is None or not encoding.texts:
        return
    ids = store.read(LABELS)
    for run in runs:
        trained = run.record.schema.encoding
        assert trained is not None
        for field, known, column in zip(encoding.texts, trained.texts, ids.T, strict=True):
            labels = field.labels or ()
            seen = known.seen_labels()
            new_rows = column[np.isin(column, [index for index, label in enumerate(labels) if label not in seen])]
            if len(new_rows):
                notify(
                    f'{store.address}: in {len(new_rows):,} of {len(column):,} rows, "{field.name}" has a label that '
                    f'{run.address} never trained on, such as "{labels[new_rows[0]]}". '
                    f"The policy takes it as {'missing' if known.has_gaps else 'average'}."
                )


def _united_choices(store: Store, runs: Sequence[RunFolder]) -> list[tuple[Any, ...]]:
    """Return the discrete actions of the log and of all runs together, or none if their spaces must match as they are.

    They are united where a space was inferred from the actions that some log happened to have.
    """
    header = store.header
    schemas = [header.schema, *(run.record.schema for run in runs)]
    is_inferred = "action" in header.inferred or any("action" in run.record.inferred for run in runs)
    are_discrete = all(isinstance(schema.action_space, Discrete) for schema in schemas)
    if not is_inferred or not are_discrete or header.schema.has_mask:
        return []

    choices = {choice for schema in schemas for choice in schema.choices()}
    kinds = {tuple(isinstance(part, str) for part in choice) for choice in choices}
    if len(kinds) > 1:
        raise OffrlError(
            f"{store.origin.path} and the runs have actions of different kinds, such as labels and numbers."
        )
    return sorted(choices)


def _with_choices(schema: Schema, choices: list[tuple[Any, ...]]) -> Schema:
    """Return the schema with these sorted discrete actions in place of its own."""
    are_ids = choices == [(index,) for index in range(len(choices))]
    if schema.encoding is not None and not are_ids:
        labelled = replace(schema.encoding, choices=tuple(choices))
        return replace(schema, action_space=Discrete(len(choices)), encoding=labelled)

    first = choices[0][0]
    last = choices[-1][0]
    encoding = None if schema.encoding is None else replace(schema.encoding, choices=None)
    return replace(schema, action_space=Discrete(last - first + 1, start=first), encoding=encoding)


def held_out_by(runs: Sequence[RunFolder], store: Store) -> np.ndarray:
    """Say of each episode whether all the runs held it out."""
    chosen = np.ones(store.header.episodes, bool)
    for run in runs:
        record = run.record
        is_own_data = record.data is not None and record.data["fingerprint"] == store.header.fingerprint()
        held_out = record.held_out(len(chosen)) if is_own_data else None
        if held_out is None:
            raise OffrlError(f"{run.address} held out no episodes of {store.address}. Leave out --held-out.")
        chosen &= held_out
    if chosen.sum() < 2:
        raise OffrlError(
            "These runs have under 2 held-out episodes in common. Give them one holdout_seed, or use `offrl split`."
        )
    return chosen
