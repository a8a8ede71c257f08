"""What a run's training observations looked like, so that rows far from them can be told without the dataset."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from offrl import files
from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError
from offrl.models.model import Model
from offrl.nets.preprocess import Normalizer
from offrl.replay.table import Table
from offrl.runs.record import Record

FILE = "checkpoints/features.json"
MOST_FEATURES = 4096  # in one part of an observation; a larger part is not watched
MOST_JOINT_FEATURES = 64
MOST_SAMPLED_VALUES = 1 << 20
JOINT_MARGIN = 1.5  # times the distance of the farthest sampled row


@dataclass(frozen=True)
class Ranges:
    """Each array has an entry for each value of the `leaves`, flattened and side by side."""

    leaves: list[str]
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    seen: dict[int, list[int]] = field(default_factory=dict)  # the ids that occur, by feature
    joint: list[int] = field(default_factory=list)  # the features that `precision` is about
    precision: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    most_distance: float = 0.0

    def offenders(self, columns: spaces.Columns) -> np.ndarray:
        """For each row, the feature that takes it farthest from the data, or -1 if it is not far."""
        values = np.concatenate([_flat(columns[name]) for name in self.leaves], axis=1, dtype=np.float64)
        margin = np.maximum(self.std, 1e-6 * np.abs(self.mean) + 1e-12)  # a constant may be rounded differently
        excess = np.maximum(self.low - values, values - self.high) / margin
        for place, ids in self.seen.items():
            excess[:, place] = np.where(np.isin(values[:, place], ids), 0, np.inf)
        alone = np.where(excess.max(axis=1) > 1, excess.argmax(axis=1), -1)
        if not self.joint:
            return alone
        shares = _distance_shares((values - self.mean)[:, self.joint], self.precision)
        is_far = shares.sum(axis=1) > self.most_distance**2
        return np.where((alone < 0) & is_far, np.array(self.joint)[shares.argmax(axis=1)], alone)


def _flat(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1)


def _distance_shares(centred: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Each feature's term in the squared Mahalanobis distance."""
    return centred @ precision * centred


def _measure(schema: Schema, table: Table) -> Ranges | None:
    """Ranges and ids come from every row, and moments from evenly spaced ones."""
    leaves = spaces.leaves(schema.observation_space, "obs")
    sizes = {name: math.prod(spaces.shape_of(leaf)) for name, leaf in leaves.items() if not spaces.is_image(leaf)}
    if not (sizes := {name: size for name, size in sizes.items() if 0 < size <= MOST_FEATURES}):
        return None
    stride = math.ceil(len(table) * sum(sizes.values()) / MOST_SAMPLED_VALUES)
    low, high = np.full(sum(sizes.values()), np.inf), np.full(sum(sizes.values()), -np.inf)
    seen: dict[int, set[int]] = {}
    samples, start = [], 0
    for name, size in sizes.items():
        own, taken, done = slice(start, start + size), [], 0
        for rows in map(_flat, table.columns[name].blocks()):
            by_feature = np.ascontiguousarray(rows.T)  # NumPy reduces long rows many times faster than short ones
            low[own] = np.minimum(low[own], by_feature.min(axis=1))
            high[own] = np.maximum(high[own], by_feature.max(axis=1))
            if isinstance(leaves[name], Discrete | MultiDiscrete):
                for place, ids in enumerate(by_feature, start):
                    seen.setdefault(place, set()).update(np.unique(ids).tolist())
            taken.append(rows[-done % stride :: stride].astype(np.float64))
            done += len(rows)
        samples.append(np.concatenate(taken))
        start += size
    sample = np.concatenate(samples, axis=1)
    amounts = [place for place in range(start) if place not in seen and high[place] > low[place]]
    ids_seen = {place: sorted(ids) for place, ids in seen.items()}
    joint = _joint(sample, amounts, high - low)
    return Ranges(list(sizes), low, high, sample.mean(axis=0), sample.std(axis=0), ids_seen, **joint)


def _joint(sample: np.ndarray, places: list[int], widths: np.ndarray) -> dict[str, Any]:
    if not 2 <= len(places) <= min(MOST_JOINT_FEATURES, len(sample) // 20):
        return {}
    centred, widths = (sample - sample.mean(axis=0))[:, places], widths[places]
    # As if each feature had noise of 1% of its range, so that an exact dependence does not make rounding look far.
    covariance = np.cov(centred / widths, rowvar=False) + 1e-4 * np.eye(len(places))
    precision = np.linalg.inv(covariance) / np.outer(widths, widths)
    farthest = math.sqrt(_distance_shares(centred, precision).sum(axis=1).max())
    return {"joint": places, "precision": precision, "most_distance": JOINT_MARGIN * farthest}


def _as_json(schema: Schema, table: Table) -> str | None:
    with np.errstate(all="ignore"):  # training has its own message for values that overflow
        features = _measure(schema, table)
    return None if features is None else json.dumps(vars(features), default=np.ndarray.tolist)


def fit_normalizer(normalizer: Normalizer, table: Table, name: str) -> None:
    """Show a new normaliser every row of a column."""

    def fitted() -> dict[str, Any]:
        for rows in table.columns[name].blocks():
            normalizer.observe(rows)
        return {key: buffer.tolist() for key, buffer in normalizer.named_buffers()}

    values = table.remembered(["normalizer", name, normalizer.moments.shape], fitted)
    for key, buffer in normalizer.named_buffers():
        buffer.copy_(buffer.new_tensor(values[key]))


def ranges_content(record: Record, table: Table | None) -> bytes | None:
    """What to save with a new run: the ranges of the run that it fine-tunes, or else those of its dataset."""
    if record.source:
        inherited = Path(record.source["run"]) / FILE
        if inherited.is_file():
            return inherited.read_bytes()
    if table is None:
        return None
    text = table.remembered(["features", record.schema.to_json()], lambda: _as_json(record.schema, table))
    return None if text is None else text.encode()


def save_ranges(run: Path, content: bytes | None) -> None:
    if content is not None:
        (run / FILE).parent.mkdir(exist_ok=True)
        files.write_file(run / FILE, content)


def load_ranges(run: Path, model: Model) -> Ranges | None:
    """As saved, or else as far as the normalisers know them."""
    if not (path := run / FILE).is_file():
        return _from_normalizers(model)
    try:
        content = json.loads(path.read_bytes())
        content |= {name: np.array(content[name], float) for name in ("low", "high", "mean", "std", "precision")}
        return Ranges(**content | {"seen": {int(place): ids for place, ids in content["seen"].items()}})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OffrlError(f"{path} is damaged ({error!r}). Restore it from a copy, or delete it.") from error


def _from_normalizers(model: Model) -> Ranges | None:
    moments = {name: _flat(part.moments.numpy()) for name, part in model.preprocess.normalizers()}
    if not (moments := {name: part for name, part in moments.items() if part[0].all()}):
        return None
    _, mean, variance = np.concatenate(list(moments.values()), axis=1)
    std = np.sqrt(variance)
    return Ranges(list(moments), mean - 5 * std, mean + 5 * std, mean, std)
