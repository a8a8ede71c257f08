"""What a run is to do, with everything resolved: the content of run.json."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

from offrl import files
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.errors import OffrlError

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Plan:
    algo: str
    mode: str
    updates: int = 0  # offline
    steps: int
    seed: int
    settings: dict[str, Any]
    preset: bool = False  # whether the settings started from one
    parts: list[str]  # the names of the user's own modules and functions, which are never saved
    schema: Schema
    inferred: Sequence[str] = ()  # which of its spaces were guessed from a dataset's values
    env: EnvRecord | None = None
    evaluates: bool = False
    data: dict[str, Any] | None = None  # path, relative (to the run folder), fingerprint; read_with, if it is no store
    offline_fraction: float = 0.0
    source: dict[str, Any] | None = None  # run and checkpoint, when fine-tuning
    save_data: dict[str, Any] | None = None  # path, overwrite, run (a mark by which the run knows its store again)
    device: str
    engine: str
    threads: int
    ranks: int = 1  # that began it

    def write(self, folder: Path) -> None:
        content = {field.name: getattr(self, field.name) for field in fields(self)}
        content |= {"schema": self.schema.to_json(), "env": asdict(self.env) if self.env else None}
        versions = {name: version(name) for name in ("offrl", "torch", "numpy", "numba", "gymnasium")}
        files.write_json(folder / "run.json", {"format_version": FORMAT_VERSION, **content, "versions": versions})

    @staticmethod
    def read(folder: Path) -> "Plan":
        path = folder / "run.json"
        if (folder / "sweep.json").is_file() and not path.is_file():
            raise OffrlError(f"{folder} is a sweep. Name one of the runs in it; results.csv ranks them.")
        if not path.is_file():
            cause = "it has no run.json" if folder.exists() else "it does not exist"
            raise OffrlError(f"{folder} is not a run folder: {cause}. Pass the --out of `offrl train`.")
        try:
            content = {"ranks": 1} | json.loads(path.read_bytes())
            if (found := content["format_version"]) <= FORMAT_VERSION:
                content["schema"] = Schema.from_json(content["schema"])
                content["env"] = EnvRecord(**content["env"]) if content["env"] else None
                return Plan(**{field.name: content[field.name] for field in fields(Plan)})
        except (KeyError, TypeError, ValueError) as error:
            raise OffrlError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
        raise OffrlError(
            f"{folder} has format version {found}, and this offrl reads up to {FORMAT_VERSION}. Upgrade offrl."
        )
