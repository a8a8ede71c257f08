"""New stores from old ones. The old are never changed."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.data.merging import joined, translated, unknown_label
from offrl.data.open import as_dataset
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import BadValueError, as_numbers
from offrl.data.store.copying import extents, stored_blocks
from offrl.data.store.writer import Writer, check_destination
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike


def _writer(sources: Sequence[Dataset], out: Path, rows: int, origin: dict[str, Any], **options: Any) -> Writer:
    """For a store like the first of `sources`, unless `options` say otherwise."""
    header = store_of(sources[0]).header
    for source in sources:
        files.check_apart(out, source.path)
    origin = origin | {"sources": [{"name": data.path.name, "fingerprint": data.fingerprint} for data in sources]}
    usual: dict[str, Any] = {"schema": header.schema, "env": header.env, "inferred": header.inferred}
    if options.get("compress") is None and header.columns["reward"].compressed:
        options["compress"] = True
    return Writer(out, source=origin, expected_rows=rows, **usual | options)


def _fill(writer: Writer, blocks: Iterable[tuple[Columns, Columns]]) -> Dataset:
    with writer:
        for rows, finals in blocks:
            writer.append(rows, finals)
        writer.commit()
    return Dataset(writer.path)


def copy_store(data: Dataset, out: Path, *, compress: bool | None, overwrite: bool) -> Dataset:
    writer = _writer([data], out, len(data), {"made_by": "convert"}, compress=compress, overwrite=overwrite)
    return _fill(writer, stored_blocks(store_of(data)))


def in_terms_of(data: Dataset, schema: Schema, copy: Path) -> Dataset:
    """`data` with the ids that `schema` has for labels and discrete actions: itself, or else a `copy`."""
    header = store_of(data).header
    own, wanted = header.schema, schema.action_space
    has_fewer = (
        isinstance(wanted, Discrete) and isinstance(own.action_space, Discrete) and own.action_space.n < wanted.n
    )
    same_labels = own.labels() == schema.labels()
    if same_labels and (own.has_mask or not has_fewer):
        return data
    target = replace(schema, has_mask=own.has_mask, has_propensity=own.has_propensity)
    try:
        if same_labels:
            target = replace(own, action_space=wanted)
        elif unknown := unknown_label(own, target):
            raise OffrlError(f"it has {unknown}, which the policy has never seen")
        with _writer([data], copy, len(data), {"made_by": "estimate"}, schema=target) as writer:
            for rows, finals in stored_blocks(store_of(data)):
                writer.append(translated(rows, own, target), translated(finals, own, target))
            writer.commit()
    except OffrlError as cause:
        raise OffrlError(
            f"{data.path} does not match the policy: {str(cause).rstrip('.')}. "
            "Convert all logs as one, and use `offrl split`."
        ) from None
    return Dataset(copy, store_of(data).origin)


def merge(sources: Sequence[Dataset | PathLike], out: PathLike, *, overwrite: bool = False) -> Dataset:
    """Write the episodes of all `sources`, in order, to the store `out`.

    Their spaces must agree. Those that were inferred from values are widened, and the labels of logs are united.
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise OffrlError("merge takes a list of datasets or paths.")
    check_destination(Path(out), overwrite=overwrite)
    datasets = [as_dataset(source) for source in sources]
    headers = [store_of(data).header for data in datasets]
    schema, inferred = joined([(data.path, header) for data, header in zip(datasets, headers, strict=True)])
    envs = [header.env for header in headers if header.env]
    if differ := any(env != envs[0] for env in envs):
        notify(f"The sources come from different environments or arguments, so {out} names none.")
    if len({data.fingerprint for data in datasets}) < len(datasets):
        notify(f"Some of the sources hold the same data, so {out} has those episodes more than once.")
    how = {"schema": schema, "inferred": inferred, "env": envs[0] if envs and not differ else None}
    writer = _writer(datasets, Path(out), sum(map(len, datasets)), {"made_by": "merge"}, overwrite=overwrite, **how)
    blocks = (
        (translated(rows, header.schema, schema), translated(finals, header.schema, schema))
        for data, header in zip(datasets, headers, strict=True)
        for rows, finals in stored_blocks(store_of(data))
    )
    return _fill(writer, blocks)


def draw_episodes(count: int, fraction: float, seed: int) -> np.ndarray:
    """True for a random `fraction` of `count` episodes: at least one, and not all."""
    return np.random.default_rng(seed).permutation(count) < min(max(round(fraction * count), 1), count - 1)


def split(
    data: Dataset | PathLike,
    first: PathLike,
    second: PathLike,
    *,
    fraction: float = 0.8,
    seed: int = 0,
    overwrite: bool = False,
) -> tuple[Dataset, Dataset]:
    """Write a random `fraction` of the episodes to the store `first` and the others to `second`, each in order."""
    if not 0 < fraction < 1:
        raise OffrlError(f"fraction must lie between 0 and 1, not {fraction}.")
    outs, seed = [Path(first), Path(second)], whole_number("seed", seed, 0)
    files.check_writable(first, second)
    if files.overlap(first, second):
        raise OffrlError(f"{first} and {second} overlap. Give the parts different names, neither inside the other.")
    data = as_dataset(data)
    if len(lengths := store_of(data).episodes["length"]) < 2:
        raise OffrlError(f"{data.path} has fewer than 2 episodes, so it cannot be split by episode.")
    chosen = draw_episodes(len(lengths), fraction, seed)
    origin = {"made_by": "split", "fraction": float(fraction), "seed": seed}
    with ExitStack() as stack:
        parts = [
            (stack.enter_context(_writer([data], out, int(lengths[part].sum()), origin, overwrite=overwrite)), part)
            for out, part in zip(outs, (chosen, ~chosen), strict=True)
        ]
        for writer, part in parts:
            for rows, finals in stored_blocks(store_of(data), part):
                writer.append(rows, finals)
        for writer, _ in parts:
            writer.commit()
    return Dataset(first), Dataset(second)


def filter(
    data: Dataset | PathLike,
    out: PathLike,
    *,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    top: float | None = None,
    overwrite: bool = False,
) -> Dataset:
    """Write the episodes within these inclusive bounds to the store `out`, in order.

    `top` then keeps that fraction of them with the highest returns, rounded up. Of equal ones, the earlier stay.
    """
    given = {"min_return": min_return, "max_return": max_return, "min_length": min_length, "max_length": max_length}
    asked = {name: float(value) for name, value in (given | {"top": top}).items() if value is not None}
    if not asked:
        raise OffrlError("Say which episodes to keep: --min-return, --max-return, --min-length, --max-length or --top.")
    if top is not None and not 0 < top <= 1:
        raise OffrlError(f"top is a fraction above 0 and at most 1, not {top}.")
    files.check_writable(out)
    data = as_dataset(data)
    episodes = store_of(data).episodes
    chosen = np.ones(len(episodes["length"]), bool)
    for name in ("return", "length"):
        chosen &= episodes[name] >= asked.get(f"min_{name}", -math.inf)
        chosen &= episodes[name] <= asked.get(f"max_{name}", math.inf)
    if not chosen.any():
        spans = (
            [f"{name}s from {episodes[name].min():g} to {episodes[name].max():g}" for name in ("return", "length")]
            if len(data)
            else ["no episodes"]
        )
        raise OffrlError(f"No episode passes the filter. {data.path} has {' and '.join(spans)}.")
    if top is not None:
        ranked = np.flatnonzero(chosen)[np.argsort(-episodes["return"][chosen], kind="stable")]
        chosen[ranked[max(math.ceil(round(top * len(ranked), 6)), 1) :]] = False
    origin = {"made_by": "filter"} | {name: value for name, value in asked.items() if math.isfinite(value)}
    writer = _writer([data], Path(out), int(episodes["length"][chosen].sum()), origin, overwrite=overwrite)
    return _fill(writer, stored_blocks(store_of(data), chosen))


def relabel(
    data: Dataset | PathLike, out: PathLike, reward: Callable[[dict[str, Any]], Any], *, overwrite: bool = False
) -> Dataset:
    """Copy `data` to the store `out` with new rewards.

    `reward` gets consecutive blocks of rows, as `Dataset.transitions` gives them, and returns a number for each row.
    The copy names no environment, whose rewards would no longer be the data's.
    """
    files.check_writable(out)
    data = as_dataset(data)
    store = store_of(data)
    with _writer([data], Path(out), len(data), {"made_by": "relabel"}, env=None, overwrite=overwrite) as writer:
        for (start, stop), (rows, finals) in zip(extents(store), stored_blocks(store), strict=True):
            rewards = as_numbers("reward", reward(data.transitions(start, stop)))
            if rewards.shape not in ((stop - start,), (stop - start, 1)):
                raise OffrlError(f"The reward function got {stop - start} rows and returned the shape {rewards.shape}.")
            try:
                writer.append(rows | {"reward": rewards.ravel()}, finals)
            except BadValueError as error:
                raise OffrlError(f"The new reward of row {start + error.row} {error.problem}.") from None
        writer.commit()
    return Dataset(out)
