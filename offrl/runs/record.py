"""A run's record: what it is to do, with every choice made. It is the content of run.json."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from offrl import files
from offrl.data.edit import draw_episodes
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.errors import OffrlError
from offrl.runs.migration import ADDED_FIELDS
from offrl.seeds import derive_seed

FORMAT_VERSION = 2  # the newest that can be read


class DataRecord(TypedDict):
    """The dataset that a run trains on."""

    path: str
    relative: str  # to the run folder, so that the two can be moved together
    fingerprint: str
    return_mean: NotRequired[float]  # for reports, once the data is gone
    sources: NotRequired[list[str]]  # the fingerprints of what it was merged, split or filtered from
    read_with: NotRequired[dict[str, Any]]  # an environment's facts, if the data is no store and needed them


class SourceRecord(TypedDict):
    """The run that this one fine-tunes."""

    run: str
    checkpoint: int
    url: NotRequired[str]


class SavedDataRecord(TypedDict):
    """The store that a run writes its online steps to."""

    path: str
    overwrite: bool
    run: str  # a random mark, by which a resumed run knows its store again


@dataclass(frozen=True, kw_only=True)
class Record:
    format_version: int = 1  # that its model needs; its schema or its environment may need a higher one
    algo: str
    algo_import: str | None = None  # how the user's own learner was named; it is only ever shown
    mode: str  # online, offline, offline-online or agent
    updates: int = 0  # offline
    steps: int
    seed: int
    settings: dict[str, Any]
    preset: bool = False  # whether the settings started from one
    parts: list[str]  # the names of the user's own modules and functions, which are never saved
    schema: Schema
    inferred: Sequence[str] = ()  # which of its spaces were guessed from a dataset's values
    env: EnvRecord | None = None
    evaluates: bool = False  # by playing in the environment
    data: DataRecord | None = None
    holdout_seed: int | None = None  # None stands for `seed`, as for `fraction_seed`
    data_fraction: float = 1.0  # of the episodes that are not held out
    fraction_seed: int | None = None
    offline_fraction: float = 0.0
    source: SourceRecord | None = None
    save_data: SavedDataRecord | None = None
    device: str
    engine: str
    requested_engine: str | None = None  # which may be auto; None if that is not known
    threads: int
    ranks: int = 1  # that began it

    @property
    def starts_trained(self) -> bool:
        """Whether the model has learned something by the time that it first acts."""
        return self.source is not None or self.updates > 0

    def or_seed(self, seed: int | None) -> int:
        """Return a seed, or the run's in place of None."""
        return self.seed if seed is None else seed

    def held_out(self, episodes: int) -> np.ndarray | None:
        """Mark each of the dataset's `episodes` that the run holds out. Return None if it holds out none."""
        share = self.settings.get("holdout")
        if not share:
            return None
        return draw_episodes(episodes, share, derive_seed(self.or_seed(self.holdout_seed), "holdout"))

    def training_episodes(self, episodes: int) -> np.ndarray | None:
        """Mark each of the dataset's `episodes` that the run trains on. Return None if it trains on all.

        With one seed, the episodes of a smaller `data_fraction` are among those of a larger one.
        """
        held_out = self.held_out(episodes)
        if self.data_fraction == 1:
            return None if held_out is None else ~held_out

        order = np.random.default_rng(derive_seed(self.or_seed(self.fraction_seed), "data fraction")).permutation(
            episodes
        )
        if held_out is not None:
            order = order[~held_out[order]]
        count = max(round(self.data_fraction * len(order)), 1)
        chosen = np.zeros(episodes, bool)
        chosen[order[:count]] = True
        return chosen

    def write(self, folder: Path) -> None:
        content = {field.name: getattr(self, field.name) for field in fields(self)}
        content["schema"] = self.schema.to_json()
        content["env"] = self.env.to_json() if self.env else None
        versions = {name: version(name) for name in ("offrl", "torch", "numpy", "numba", "gymnasium")}
        needed = [part.format_version() for part in (self.schema, self.env) if part]
        content["format_version"] = max(self.format_version, *needed)
        files.write_json(folder / "run.json", content | {"versions": versions})

    @staticmethod
    def read(folder: Path) -> "Record":
        path = folder / "run.json"
        if not path.is_file():
            raise _not_a_run(folder)
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] <= FORMAT_VERSION:
                return _from_json(ADDED_FIELDS | content)
        except (KeyError, TypeError, ValueError) as error:
            raise OffrlError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
        raise OffrlError(
            f"{folder} has format version {content['format_version']}, and this offrl reads up to {FORMAT_VERSION}. "
            "Upgrade offrl."
        )


def _from_json(content: dict[str, Any]) -> Record:
    values = {field.name: content[field.name] for field in fields(Record)}
    values["schema"] = Schema.from_json(content["schema"])
    values["env"] = EnvRecord.from_json(content["env"]) if content["env"] else None
    return Record(**values)


def _not_a_run(folder: Path) -> OffrlError:
    if (folder / "improve.json").is_file():
        return OffrlError(f'{folder} is a folder of `offrl improve`. Name the "run" that its result.json gives.')
    if (folder / "sweep.json").is_file():
        return OffrlError(f"{folder} is a sweep. Name one of the runs in it; results.csv ranks them.")
    cause = "it has no run.json" if folder.exists() else "it does not exist"
    return OffrlError(f"{folder} is not a run folder: {cause}. Pass the --out of `offrl train`.")
