"""The policies to be estimated, and data in their terms."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from offrl.data.dataset import Dataset, store_of
from offrl.data.edit import in_terms_of
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.models.loading import load_model
from offrl.models.matching import check_match
from offrl.runs.folder import RunFolder
from offrl.runs.run import open_folder

RANDOM = ("random", "uniform")


@dataclass(frozen=True)
class Candidate:
    run: RunFolder | None
    """None is the policy that picks a legal action uniformly."""
    checkpoint: int | None = None

    @property
    def name(self) -> str:
        return f"{self.run.address} at {self.checkpoint}" if self.run else RANDOM[0]

    def decisions(self, logged: Logged, parts: Mapping[str, Any]) -> Decisions:
        if self.run is None:
            return Decisions()
        assert self.checkpoint is not None
        decisions = Decisions.of_model(load_model(self.run, self.checkpoint, parts), logged)
        assert decisions.now is not None and decisions.following is not None
        if not (np.isfinite(decisions.now).all() and np.isfinite(decisions.following).all()):
            raise OffrlError(f"{self.name} gives actions that are not finite. Leave it out.")
        return decisions

    def trained_on(self, data: Dataset) -> bool:
        """On it, on what it was cut from, or on a part of it."""
        record = self.run.record.data if self.run else None
        if record is None:
            return False
        own, theirs = record.get("fingerprint"), data.fingerprint
        return (
            own == theirs or own in store_of(data).header.source_fingerprints() or theirs in record.get("sources", ())
        )


def find_candidates(runs: Any, checkpoint: str | int | None) -> list[Candidate]:
    given = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not given:
        raise OffrlError("There is nothing to estimate. Name a run, or random.")
    opened = [None if run in RANDOM and not Path(run).exists() else open_folder(run) for run in given]
    which = checkpoint if checkpoint is not None else "all" if sum(run is not None for run in opened) == 1 else "last"
    candidates = []
    for run in opened:
        if run is None:
            candidates.append(Candidate(None))
        else:
            numbers = run.checkpoints.numbers()[::-1] if which == "all" else [run.checkpoints.find(which)]
            candidates += [Candidate(run, number) for number in numbers]
    return candidates


def runs_of(candidates: Sequence[Candidate]) -> list[RunFolder]:
    return list(dict.fromkeys(candidate.run for candidate in candidates if candidate.run))


def shared_gamma(runs: Sequence[RunFolder]) -> float:
    if len(gammas := {run.record.settings["gamma"] for run in runs} or {0.99}) > 1:
        raise OffrlError(f"The runs were trained with different discounts, {sorted(gammas)}. Pass one as --gamma.")
    return float(gammas.pop())


def matched(data: Dataset, runs: Sequence[RunFolder], scratch: Path) -> Dataset:
    """The data with the runs' ids for labels, and with an id for every action of the log or of a run."""
    if not runs:
        return data
    header, plans = store_of(data).header, [run.record for run in runs]
    schemas = [header.schema, *(plan.schema for plan in plans)]
    are_open = ["action" in inferred for inferred in (header.inferred, *(plan.inferred for plan in plans))]
    unites = any(are_open) and not header.schema.has_mask and all(isinstance(s.action_space, Discrete) for s in schemas)
    choices = {choice for schema in schemas for choice in schema.choices()} if unites else set()
    if len({tuple(isinstance(part, str) for part in choice) for choice in choices}) > 1:
        raise OffrlError(f"{data.path} and the runs have actions of different kinds, such as labels and numbers.")
    wanted = [_offering(schema, sorted(choices)) if unites else schema for schema in schemas[1:]]
    data = in_terms_of(data, wanted[0], scratch / "data.h5")
    for run, plan, schema in zip(runs, plans, wanted, strict=True):
        have, space = store_of(data).header.schema, schema.action_space
        if "action" in plan.inferred and isinstance(space, Box) and have.action_space.shape == space.shape:
            have = replace(have, action_space=space)  # bounds that were only some log's extremes
        check_match(have, data.path, schema, run.path, header.inferred)
    return data


def _offering(schema: Schema, choices: list[tuple[Any, ...]]) -> Schema:
    if schema.encoding is None or choices == [(index,) for index in range(len(choices))]:
        encoding = schema.encoding and replace(schema.encoding, choices=None)
        return replace(
            schema, action_space=Discrete(choices[-1][0] - choices[0][0] + 1, start=choices[0][0]), encoding=encoding
        )
    return replace(
        schema, action_space=Discrete(len(choices)), encoding=replace(schema.encoding, choices=tuple(choices))
    )


def held_out_by(runs: Sequence[RunFolder], data: Dataset) -> np.ndarray:
    """The episodes that none of the runs trained on."""
    chosen = np.ones(store_of(data).header.episodes, bool)
    for run in runs:
        plan = run.record
        if not plan.data or plan.data["fingerprint"] != data.fingerprint or (own := plan.held_out(len(chosen))) is None:
            raise OffrlError(f"{run.address} held out no episodes of {store_of(data).address}. Leave out --held-out.")
        chosen &= own
    if chosen.sum() < 2:
        raise OffrlError(
            "These runs have under 2 held-out episodes in common. Train them with one seed, or use `offrl split`."
        )
    return chosen
