"""Reads what a run folder says about how it was trained and how that went, as far as it got."""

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

SHOWN_FINGERPRINT = 6  # characters
UPDATES = "offline updates"
STEPS = "environment steps"
AXES = (UPDATES, STEPS)


@dataclass(frozen=True)
class Trait:
    """Holds a setting's value as it is shown, and what decides whether two runs have the same."""

    text: str = field(compare=False)
    identity: str


@dataclass(frozen=True)
class History:
    """Holds a run's record and metrics, and those of the runs that it was fine-tuned from."""

    folder: Location
    record: Record
    metrics: pd.DataFrame  # by the run's own clock
    is_finished: bool
    source: "History | None"  # the run that it was fine-tuned from, if that is still there

    @property
    def start(self) -> int:
        """The clock at which it took over from its source, counted from the start of all training."""
        if self.record.source is None or self.record.mode == "agent":
            return 0
        source_start = self.source.start if self.source else 0
        return source_start + int(self.record.source["checkpoint"])

    @property
    def boundary(self) -> int | None:
        """The clock at which training went from offline to online, if it did."""
        own = self.start + self.record.updates if self.record.steps else None
        if not self.start or self.source is None or self.source.record.mode == "offline":
            return own or None
        earlier = self.source.boundary
        return None if earlier is None else min(earlier, self.start)

    @property
    def with_data(self) -> "History | None":
        """This run if it learned from a dataset, or else the nearest of its sources that did."""
        if self.record.data:
            return self
        return self.source.with_data if self.source else None

    def metric(self, name: str) -> pd.Series:
        """Return the values that this run logged of a metric, by its own clock. There may be none."""
        return self.metrics[name].dropna() if name in self.metrics else pd.Series(dtype=float)

    def curve(self, name: str, with_source: bool) -> pd.Series:
        """Return a metric by the clock of all training. `with_source` puts the sources' values before the run's."""
        logged = self.metric(name)
        own = logged.set_axis(logged.index + self.start)
        if not (with_source and self.source and self.start):
            return own
        before = self.source.curve(name, with_source)
        before = before[before.index < self.start]
        return pd.concat([before, own]) if len(before) and len(own) else own

    def stretch(self, name: str, with_source: bool, axis: str) -> pd.Series:
        """Return the part of a curve that belongs on one of `AXES`. Steps count from the switch to online."""
        curve = self.curve(name, with_source)
        boundary = self.boundary
        if boundary is None:
            own_axis = UPDATES if self.record.mode == "offline" else STEPS
            return curve if axis == own_axis else curve.iloc[:0]
        if axis == UPDATES:
            return curve[curve.index <= boundary] if (curve.index < boundary).any() else curve.iloc[:0]
        online = curve[curve.index >= boundary]
        return online.set_axis(online.index - boundary)

    def traits(self) -> dict[str, Trait]:
        """Return all that shapes the result, but for the seed. Labels prefer the traits that come first."""
        record = self.record
        values: dict[str, Any] = {
            "algo": record.algo,
            "env": env_name(record),
            "mode": record.mode,
            "data": None,
            "from": None,
            "updates": record.updates,
            "steps": record.steps,
            "offline_fraction": record.offline_fraction,
            **record.settings,
            "own code": record.parts or None,
        }
        traits = {name: Trait(_shown(value), json.dumps(value)) for name, value in values.items()}
        if record.data:
            traits["data"] = Trait(data_name(record.data), record.data["fingerprint"])
        if record.source:
            traits["from"] = self._source_trait(record.source)
        return traits

    def _source_trait(self, source: SourceRecord) -> Trait:
        """Identify the source by its traits, so that runs fine-tuned from seeds of one experiment belong together."""
        address = _address(source)
        checkpoint = source["checkpoint"]
        identity = {name: trait.identity for name, trait in self.source.traits().items()} if self.source else address
        return Trait(f"{Path(address).name} at {checkpoint}", json.dumps([identity, checkpoint]))


def read_history(run: PathLike, descendants: Sequence[str] = ()) -> History:
    """Read a run and its sources. `descendants` are the addresses of the runs that led here."""
    folder = fetch(run, needs="run.json")
    record = Record.read(folder.path)
    visited = [*descendants, folder.url or str(folder.path.resolve())]
    source = None
    if record.source and _address(record.source) not in visited:  # --overwrite can make a circle
        with suppress(OffrlError):
            source = read_history(_address(record.source), visited)
    is_finished = bool(Checkpoints(folder.path).index().get("finished"))
    return History(folder, record, _read_metrics(folder.path / "metrics.csv"), is_finished, source)


def _address(source: SourceRecord) -> str:
    return str(source.get("url") or source["run"])


def env_name(record: Record) -> str | None:
    if record.env is None:
        return None
    details = [f"{name}={value}" for name, value in sorted(record.env.args.items())]
    details += record.env.wrappers
    if record.env.obs_keys:
        details.append(f"obs_keys={','.join(record.env.obs_keys)}")
    arguments = ", ".join(details)
    return f"{record.env.id} ({arguments})" if arguments else record.env.id


def data_name(data: DataRecord) -> str:
    return f"{Path(data['path']).name} ({data['fingerprint'][:SHOWN_FINGERPRINT]})"


def _shown(value: Any) -> str:
    """Spell a setting's value as the command line does."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _read_metrics(path: Path) -> pd.DataFrame:
    """Return the last row of each clock, in order, with NaN for whatever is not a finite number."""
    content = path.read_bytes() if path.exists() else b""
    whole_lines, _, _ = content.rpartition(b"\n")  # a live or killed run may be in the middle of a row
    try:
        rows = pd.read_csv(io.BytesIO(whole_lines or b"clock"))
        rows = rows.apply(pd.to_numeric, errors="coerce").astype(float)
        rows = rows.where(np.isfinite(rows))
        rows = rows.dropna(subset="clock").drop_duplicates("clock", keep="last")
    except (KeyError, ValueError) as error:
        raise OffrlError(f"{path} is damaged ({error}). Restore it from a copy, or leave the run out.") from error
    return rows.set_index("clock").sort_index()
