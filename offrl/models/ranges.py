"""What a run's training observations looked like, so that rows far from them can be told without the dataset."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from offrl import files
from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.wild import UsualRange
from offrl.data.store.maps import MappedColumn
from offrl.errors import OffrlError
from offrl.models.model import Model
from offrl.nets.preprocess import Normalizer, Observer, moments_of
from offrl.replay.table import Table
from offrl.runs.record import Record

FILE = "checkpoints/features.json"
MOST_FEATURES = 4096  # in one part of an observation; a larger part is not watched
MOST_JOINT_FEATURES = 64
FEWEST_ROWS_PER_JOINT_FEATURE = 20
MOST_SAMPLED_VALUES = 1 << 20
JOINT_MARGIN = 1.5  # times the distance of the farthest sampled row
DEVIATIONS_WITHOUT_RANGES = 5  # to each side of the mean, for a run that saved no ranges


@dataclass(frozen=True)
class Ranges:
    """The extent of the training observations: of each feature alone, and of some features jointly.

    The features are the values of the `leaves`, flattened and side by side. The fields are the keys of `FILE`.
    """

    leaves: list[str]
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    seen: dict[int, list[int]] = field(default_factory=dict)  # the ids that occur, by feature
    joint: list[int] = field(default_factory=list)  # the features that `precision` is about
    precision: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # their inverse covariance
    most_distance: float = 0.0  # a greater Mahalanobis distance is far
    usual: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))  # each feature's `UsualRange`

    @property
    def margin(self) -> np.ndarray:
        """How far beyond its range each feature may lie, and still be familiar."""
        return np.maximum(self.std, 1e-6 * np.abs(self.mean) + 1e-12)  # a constant may be rounded differently

    def usual_where_wild(self) -> np.ndarray:
        """Return the usual range of each feature that has wild values, and NaN for the others: (2, features)."""
        if not self.usual.size:  # saved by an early run
            return np.full((2, len(self.low)), np.nan)
        is_wild = UsualRange(*self.usual).is_wild(np.stack([self.low, self.high]))
        return np.where(is_wild.any(axis=0), self.usual, np.nan)

    def by_leaf(self, schema: Schema, values: np.ndarray) -> spaces.Columns:
        """Divide a value for each feature among the leaves, in their shapes."""
        shapes = [spaces.shape_of(schema.observed()[name]) for name in self.leaves]
        parts = np.split(values, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return {name: part.reshape(shape) for name, part, shape in zip(self.leaves, parts, shapes, strict=True)}

    def unfamiliar_features(self, columns: spaces.Columns) -> np.ndarray:
        """Find for each row the feature that takes it farthest from the data, or -1 if it is not far.

        A missing number is never far, and a row that has one is judged only feature by feature.
        """
        values = np.concatenate([_flat(columns[name]) for name in self.leaves], axis=1, dtype=np.float64)
        excess = np.fmax(np.maximum(self.low - values, values - self.high) / self.margin, 0)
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
    """Return each feature's term in the squared Mahalanobis distance."""
    return centred @ precision * centred


class _ColumnScan(NamedTuple):
    """What one pass over a column finds. Its features are counted from the column's first."""

    low: np.ndarray
    high: np.ndarray
    ids: list[list[int]]  # those that occur, for each feature; empty for a column of amounts
    sample: np.ndarray  # (rows, features)


def _scan(column: MappedColumn, size: int, holds_ids: bool, stride: int) -> _ColumnScan:
    """Read a column of `size` features block by block, and keep every `stride`th row as a sample."""
    low = np.full(size, np.inf)
    high = np.full(size, -np.inf)
    seen: defaultdict[int, set[int]] = defaultdict(set)
    sampled = []
    done = 0
    for rows in map(_flat, column.blocks()):
        by_feature = np.ascontiguousarray(rows.T)  # NumPy reduces long rows many times faster than short ones
        low = np.fmin(low, np.fmin.reduce(by_feature, axis=1))
        high = np.fmax(high, np.fmax.reduce(by_feature, axis=1))
        if holds_ids:
            for place, ids in enumerate(by_feature):
                seen[place].update(np.unique(ids).tolist())
        first_sampled = -done % stride
        sampled.append(rows[first_sampled::stride].astype(np.float64))
        done += len(rows)
    return _ColumnScan(low, high, [sorted(ids) for ids in seen.values()], np.concatenate(sampled))


def _measure(schema: Schema, table: Table) -> Ranges | None:
    """Measure a table's observations. Ranges and ids come from every row, and moments from evenly spaced ones."""
    leaves = spaces.leaves(schema.observation_space, "obs")
    sizes = {name: math.prod(spaces.shape_of(leaf)) for name, leaf in leaves.items() if not spaces.is_image(leaf)}
    sizes = {name: size for name, size in sizes.items() if 0 < size <= MOST_FEATURES}
    if not sizes:
        return None

    stride = math.ceil(len(table) * sum(sizes.values()) / MOST_SAMPLED_VALUES)
    scans = []
    seen: dict[int, list[int]] = {}
    features = 0
    for name, size in sizes.items():
        holds_ids = isinstance(leaves[name], Discrete | MultiDiscrete)
        scan = _scan(table.columns[name], size, holds_ids, stride)
        scans.append(scan)
        seen.update(enumerate(scan.ids, start=features))
        features += size

    low = np.concatenate([scan.low for scan in scans])
    high = np.concatenate([scan.high for scan in scans])
    sample = np.concatenate([scan.sample for scan in scans], axis=1)
    is_empty = low > high
    low[is_empty] = high[is_empty] = 0
    _, mean, variance = moments_of(sample)
    ranges = Ranges(list(sizes), low, high, mean, np.sqrt(variance), seen, usual=np.array(UsualRange.of(sample)))
    return _with_joint(ranges, sample)


def _with_joint(ranges: Ranges, sample: np.ndarray) -> Ranges:
    """Add how the amounts that vary do so together, if they are few enough for the sample to tell."""
    widths = ranges.high - ranges.low
    places = [place for place, width in enumerate(widths) if place not in ranges.seen and width > 0]
    sample = sample[~np.isnan(sample[:, places]).any(axis=1)]
    if not 2 <= len(places) <= min(MOST_JOINT_FEATURES, len(sample) // FEWEST_ROWS_PER_JOINT_FEATURE):
        return ranges

    centred = (sample - ranges.mean)[:, places]
    widths = widths[places]
    # As if each feature had noise of 1% of its range, so that an exact dependence does not make rounding look far.
    covariance = np.cov(centred / widths, rowvar=False) + 1e-4 * np.eye(len(places))
    precision = np.linalg.inv(covariance) / np.outer(widths, widths)
    farthest = math.sqrt(_distance_shares(centred, precision).sum(axis=1).max())
    return replace(ranges, joint=places, precision=precision, most_distance=JOINT_MARGIN * farthest)


def _as_json(schema: Schema, table: Table) -> str | None:
    def measured() -> str | None:
        with np.errstate(all="ignore"):  # training has its own message for values that overflow
            ranges = _measure(schema, table)
        return None if ranges is None else json.dumps(vars(ranges), default=np.ndarray.tolist)

    return table.remembered(["ranges", schema.to_json()], measured)


def _from_json(text: str | bytes) -> Ranges:
    content = json.loads(text)
    for name in content.keys() & {"low", "high", "mean", "std", "precision", "usual"}:
        content[name] = np.array(content[name], float)
    content["seen"] = {int(place): ids for place, ids in content["seen"].items()}
    return Ranges(**content)


def ranges_of(table: Table) -> Ranges | None:
    """Measure a table's observations, unless it has none that are watched."""
    text = _as_json(replace(table.schema, has_propensity=False), table)
    return None if text is None else _from_json(text)


def fit_observer(observer: Observer, table: Table, name: str, origin: np.ndarray | None) -> None:
    """Show a new normaliser, or another observer, every row of a column, less any `origin`."""
    buffers = observer.state_dict()

    def fitted() -> dict[str, Any]:
        for rows in table.columns[name].blocks():
            observer.observe(rows if origin is None else rows - origin)
        return {key: buffer.tolist() for key, buffer in buffers.items()}

    shapes = {key: buffer.shape for key, buffer in buffers.items()}
    values = table.remembered(["observer", name, shapes, origin is None], fitted)
    for key, buffer in buffers.items():
        buffer.copy_(buffer.new_tensor(values[key]))


def recall_means(run: Path, model: Model) -> None:
    """Give a model the means that stand in for gaps from the run's ranges, if its checkpoint is too early for them."""
    lacking = {
        name: observer
        for name, observer in model.preprocess.stand_ins()
        if isinstance(observer, Normalizer) and not observer.moments.any()
    }
    ranges = load_ranges(run, model) if lacking else None
    if ranges is None:
        return
    for name, means in ranges.by_leaf(model.schema, ranges.mean).items():
        if name in lacking:
            lacking[name].observe(means[None])


def ranges_content(record: Record, table: Table | None) -> bytes | None:
    """Return what to save with a new run: the ranges of the run that it fine-tunes, or else those of its dataset."""
    if record.source:
        inherited = Path(record.source["run"]) / FILE
        if inherited.is_file():
            return inherited.read_bytes()
    if table is None:
        return None
    text = _as_json(record.schema, table)
    return None if text is None else text.encode()


def save_ranges(run: Path, content: bytes | None) -> None:
    if content is not None:
        (run / FILE).parent.mkdir(exist_ok=True)
        files.write_file(run / FILE, content)


def load_ranges(run: Path, model: Model) -> Ranges | None:
    """Read a run's ranges. If it saved none, make them up from what its normalisers know."""
    path = run / FILE
    if not path.is_file():
        return _from_normalizers(model)
    try:
        return _from_json(path.read_bytes())
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OffrlError(f"{path} is damaged ({error!r}). Restore it from a copy, or delete it.") from error


def _from_normalizers(model: Model) -> Ranges | None:
    fitted = {}
    origins = model.preprocess.origins()
    for name, normalizer in model.preprocess.normalizers():
        moments = _flat(normalizer.moments.numpy().copy())
        moments[1] += np.ravel(origins.get(name, 0))
        count = moments[0]
        if count.all():
            fitted[name] = moments
    if not fitted:
        return None

    _, mean, variance = np.concatenate(list(fitted.values()), axis=1)
    std = np.sqrt(variance)
    reach = DEVIATIONS_WITHOUT_RANGES * std
    return Ranges(list(fitted), mean - reach, mean + reach, mean, std)
