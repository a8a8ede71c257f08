"""What a run folder says about how it was trained and how that went, as far as it got."""

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from offrl.data.buckets.fetch import fetch
from offrl.data.location import Location
from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.record import DataRecord, Record, SourceRecord


@dataclass(frozen=True)
class Trait:
    """A setting's value as it is shown, and what decides whether two runs have the same."""

    text: str = field(compare=False)
    identity: str


@dataclass(frozen=True)
class History:
    folder: Location
    plan: Record
    metrics: pd.DataFrame  # by the run's own clock
    is_finished: bool
    source: "History | None"  # the run that it was fine-tuned from, if that is still there

    @property
    def start(self) -> int:
        """The clock at which it took over from its source, counted from the start of all training."""
        if self.plan.source is None or self.plan.mode == "agent":
            return 0
        return int(self.plan.source["checkpoint"]) + (self.source.start if self.source else 0)

    @property
    def boundary(self) -> int | None:
        """The clock at which training went from offline to online."""
        if not self.start:
            return self.plan.updates if self.plan.updates and self.plan.steps else None
        if self.source is None or self.source.plan.mode == "offline":
            return self.start
        return self.source.boundary and min(self.source.boundary, self.start)

    @property
    def with_data(self) -> "History | None":
        """This run if it learned from a dataset, or else the nearest of its sources that did."""
        return self if self.plan.data else self.source and self.source.with_data

    def own(self, name: str) -> pd.Series:
        return self.metrics[name].dropna() if name in self.metrics else pd.Series(dtype=float)

    def curve(self, name: str, with_source: bool) -> pd.Series:
        own = self.own(name).set_axis(self.own(name).index + self.start)
        if not (with_source and self.source and self.start):
            return own
        before = self.source.curve(name, with_source)
        before = before[before.index < self.start]
        return pd.concat([before, own]) if len(before) and len(own) else own

    def traits(self) -> dict[str, Trait]:
        """All that shapes the result, but for the seed."""
        plan = self.plan
        values: dict[str, Any] = {"algo": plan.algo, "env": env_name(plan), "mode": plan.mode}
        values |= {"data": None, "from": None}
        values |= {"updates": plan.updates, "steps": plan.steps, "offline_fraction": plan.offline_fraction}
        values |= plan.settings | {"own code": plan.parts or None}
        traits = {name: Trait(_shown(value), json.dumps(value)) for name, value in values.items()}
        if plan.data:
            traits["data"] = Trait(data_name(plan.data), plan.data["fingerprint"])
        if plan.source:
            # Runs that were fine-tuned from several seeds of one experiment belong together.
            run, checkpoint = _origin(plan.source), plan.source["checkpoint"]
            origin = {name: trait.identity for name, trait in self.source.traits().items()} if self.source else run
            traits["from"] = Trait(f"{Path(run).name} at {checkpoint}", json.dumps([origin, checkpoint]))
        return traits


def read_history(run: PathLike, descendants: Sequence[str] = ()) -> History:
    folder = fetch(run, needs="run.json")
    path = folder.path
    plan, source, line = Record.read(path), None, [*descendants, folder.url or str(path.resolve())]
    if plan.source and (origin := _origin(plan.source)) not in line:  # --overwrite can make a circle
        with suppress(OffrlError):
            source = read_history(origin, line)
    is_finished = bool(Checkpoints(path).index().get("finished"))
    return History(folder, plan, _metrics(path / "metrics.csv"), is_finished, source)


def _origin(record: SourceRecord) -> str:
    return str(record.get("url") or record["run"])


def env_name(plan: Record) -> str | None:
    if plan.env is None:
        return None
    arguments = ", ".join(f"{name}={value}" for name, value in sorted(plan.env.args.items()))
    return f"{plan.env.id} ({arguments})" if arguments else plan.env.id


def data_name(record: DataRecord) -> str:
    return f"{Path(record['path']).name} ({record['fingerprint'][:6]})"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _metrics(path: Path) -> pd.DataFrame:
    content = path.read_bytes() if path.exists() else b""
    whole_lines = content.rpartition(b"\n")[0] or b"clock"  # a live or killed run may be in the middle of a row
    try:
        rows = pd.read_csv(io.BytesIO(whole_lines)).apply(pd.to_numeric, errors="coerce").astype(float)
        rows = rows.where(np.isfinite(rows)).dropna(subset="clock").drop_duplicates("clock", keep="last")
    except (KeyError, ValueError) as error:
        raise OffrlError(f"{path} is damaged ({error}). Restore it from a copy, or leave the run out.") from error
    return rows.set_index("clock").sort_index()
