"""Making new stores from old ones, which are never changed."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.data.merging import merged_schema, translate_ids, unknown_action
from offrl.data.open import as_dataset, open_store
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import BadValueError, as_numbers
from offrl.data.splitting import first_part
from offrl.data.store.copying import extents, stored_blocks
from offrl.data.store.lost_rows import lost_rows
from offrl.data.store.reader import Store
from offrl.data.store.tags import Tag, as_options
from offrl.data.store.writer import Writer, check_destination
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike


def _writer(
    sources: Sequence[Store],
    out: Path,
    rows: int,
    origin: dict[str, Any],
    *,
    compress: bool | None = None,
    **options: Any,
) -> Writer:
    """Open a writer for a store like the first of `sources`, unless `options` for the `Writer` say otherwise.

    `origin` tells how the store is made, and goes into its provenance with the names of the sources.
    """
    for source in sources:
        files.check_apart(out, source.origin.path)
    named = [{"name": source.origin.path.name, "fingerprint": source.header.fingerprint()} for source in sources]

    lost = lost_rows(sources)
    if any(lost):
        origin = origin | {"lost_rows": lost._asdict()}

    header = sources[0].header
    if compress is None and header.columns["reward"].compressed:  # by default only images are compressed
        compress = True
    options = {"schema": header.schema, "env": header.env, "inferred": header.inferred} | options
    options["tags"] = _common_tags(sources, out)
    return Writer(out, source=origin | {"sources": named}, expected_rows=rows, compress=compress, **options)


def _common_tags(sources: Sequence[Store], out: Path) -> list[Tag]:
    """Find the tags that all sources have, and warn of the others."""
    counts = Counter(tag for source in sources for tag in source.header.tags)
    if lost := [tag for tag, count in counts.items() if count < len(sources)]:
        notify(f"{out} cannot be split with {as_options(lost)}, as not all sources keep the same columns for that.")
    return [tag for tag in counts if tag not in lost]


def _write_all(writer: Writer, blocks: Iterable[tuple[Columns, Columns]]) -> None:
    """Append the blocks, commit them and close the writer."""
    with writer:
        for rows, finals in blocks:
            writer.append(rows, finals)
        writer.commit()


def _translated_blocks(stores: Sequence[Store], schema: Schema) -> Iterator[tuple[Columns, Columns]]:
    """Yield the blocks of each store in turn, with the ids that their labels have in `schema`."""
    for store in stores:
        own = store.header.schema
        for rows, finals in stored_blocks(store):
            yield translate_ids(rows, own, schema), translate_ids(finals, own, schema)


def copy_store(data: Dataset, out: Path, *, compress: bool | None, overwrite: bool) -> Dataset:
    """Copy a dataset to the store `out`, in the format that its name asks for."""
    store = store_of(data)
    writer = _writer([store], out, store.header.rows, {"made_by": "convert"}, compress=compress, overwrite=overwrite)
    _write_all(writer, stored_blocks(store))
    return Dataset(out)


def in_terms_of(store: Store, schema: Schema, copy: Path) -> Store:
    """Return `store` with the ids that `schema` has for labels and discrete actions: itself, or else a `copy`."""
    own = store.header.schema
    if own.labels() == schema.labels() and (own.has_mask or not _has_fewer_actions(own, schema)):
        return store
    try:
        target = _schema_in_terms_of(own, schema)
        writer = _writer([store], copy, store.header.rows, {"made_by": "estimate"}, schema=target)
        _write_all(writer, _translated_blocks([store], target))
    except OffrlError as cause:
        raise OffrlError(
            f"{store.origin.path} does not match the policy: {str(cause).rstrip('.')}. "
            "Convert all logs as one, and use `offrl split`."
        ) from None
    return Store(copy, copy_of=store.origin)


def _has_fewer_actions(own: Schema, policy: Schema) -> bool:
    if isinstance(own.action_space, Discrete) and isinstance(policy.action_space, Discrete):
        return bool(own.action_space.n < policy.action_space.n)
    return False


def _schema_in_terms_of(own: Schema, policy: Schema) -> Schema:
    """Give the data's `own` schema a policy's labels and actions, or raise if the policy lacks an action of it."""
    if own.labels() == policy.labels():
        return replace(own, action_space=policy.action_space)
    target = replace(policy, has_mask=own.has_mask, has_propensity=own.has_propensity, has_reward=own.has_reward)
    if unknown := unknown_action(own, target):
        raise OffrlError(f"it has {unknown}, which the policy has never seen")
    assert own.encoding and policy.encoding

    features = []
    for own_field, field in zip(own.encoding.features, policy.encoding.features, strict=True):
        has_new_labels = not set(own_field.labels or ()) <= set(field.labels or ())  # which become gaps
        features.append(replace(own_field, labels=field.labels, has_gaps=own_field.has_gaps or has_new_labels))
    encoding = replace(policy.encoding, features=tuple(features))
    space = policy.observation_space
    if encoding.texts:
        assert isinstance(space, Dict)
        space = Dict(space.spaces | {"labels": encoding.label_space()})
    return replace(target, observation_space=space, encoding=encoding)


def merge(sources: Sequence[Dataset | PathLike], out: PathLike, *, overwrite: bool = False) -> Dataset:
    """Write the episodes of all `sources`, in order, to the store `out`.

    Their spaces must agree. Those that were inferred from values are widened, and the labels of logs are united.
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise OffrlError("merge takes a list of datasets or paths.")
    path = Path(out)
    check_destination(path, overwrite=overwrite)
    stores = [open_store(source) for source in sources]

    schema, inferred = merged_schema(stores)
    env = _common_env(stores, out)
    if len({store.header.fingerprint() for store in stores}) < len(stores):
        notify(f"Some of the sources hold the same data, so {out} has those episodes more than once.")

    rows = sum(store.header.rows for store in stores)
    writer = _writer(
        stores, path, rows, {"made_by": "merge"}, schema=schema, inferred=inferred, env=env, overwrite=overwrite
    )
    _write_all(writer, _translated_blocks(stores, schema))
    return Dataset(path)


def _common_env(stores: Sequence[Store], out: PathLike) -> EnvRecord | None:
    """Find the environment that the stores name, or warn if they name several."""
    envs = [store.header.env for store in stores if store.header.env]
    if any(env != envs[0] for env in envs):
        notify(f"The sources come from different environments or arguments, so {out} names none.")
        return None
    return envs[0] if envs else None


def draw_episodes(count: int, fraction: float, seed: int) -> np.ndarray:
    """Draw a mask that is true for a random `fraction` of `count` episodes: at least one, and not all."""
    drawn = min(max(round(fraction * count), 1), count - 1)
    return np.random.default_rng(seed).permutation(count) < drawn


def split(
    data: Dataset | PathLike,
    first: PathLike,
    second: PathLike,
    *,
    fraction: float = 0.8,
    seed: int = 0,
    by: str | None = None,
    group: str | None = None,
    overwrite: bool = False,
) -> tuple[Dataset, Dataset]:
    """Write a random `fraction` of the episodes to the store `first` and the others to `second`, each in order.

    `by` names a time or a number, and gives `first` the episodes that start earliest by it. `group` names a column,
    such as a site, whose episodes all go to the same side. With both, a group goes by its earliest episode. Each is a
    feature, or a column that `convert` kept: the log's time and episode columns, and those in its `time` and `group`.
    """
    if not 0 < fraction < 1:
        raise OffrlError(f"fraction must lie between 0 and 1, not {fraction}.")
    seed = whole_number("seed", seed, 0)
    files.check_writable(first, second)
    if files.overlap(first, second):
        raise OffrlError(f"{first} and {second} overlap. Give the parts different names, neither inside the other.")
    store = open_store(data)
    lengths = store.episodes["length"]
    if len(lengths) < 2:
        raise OffrlError(f"{store.origin.path} has fewer than 2 episodes, so it cannot be split by episode.")

    if by is None and group is None:
        chosen = draw_episodes(len(lengths), fraction, seed)
    else:
        chosen = first_part(store, fraction, seed, by, group)
    parts = [chosen, ~chosen]
    origin = {"made_by": "split", "fraction": float(fraction), "seed": seed}
    origin |= {name: value for name, value in [("by", by), ("group", group)] if value is not None}
    with ExitStack() as stack:
        writers = []
        for out, part in zip([first, second], parts, strict=True):
            writer = _writer([store], Path(out), int(lengths[part].sum()), origin, overwrite=overwrite)
            writers.append(stack.enter_context(writer))
        for writer, part in zip(writers, parts, strict=True):
            for rows, finals in stored_blocks(store, part):
                writer.append(rows, finals)
        for writer in writers:  # only once both are written, so that bad data leaves neither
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
    given = {
        "min_return": min_return,
        "max_return": max_return,
        "min_length": min_length,
        "max_length": max_length,
        "top": top,
    }
    criteria = {name: float(value) for name, value in given.items() if value is not None}
    if not criteria:
        raise OffrlError("Say which episodes to keep: --min-return, --max-return, --min-length, --max-length or --top.")
    if top is not None and not 0 < top <= 1:
        raise OffrlError(f"top is a fraction above 0 and at most 1, not {top}.")
    files.check_writable(out)
    store = open_store(data)

    if not store.header.schema.has_reward and criteria.keys() & {"min_return", "max_return", "top"}:
        raise OffrlError(f"{store.origin.path} has no reward, and so no returns. Filter it by length.")
    chosen = _within_bounds(store.episodes, criteria)
    if not chosen.any():
        raise OffrlError(f"No episode passes the filter. {store.origin.path} has {_describe_ranges(store)}.")
    if top is not None:
        chosen = _best(store.episodes["return"], chosen, top)

    origin = {"made_by": "filter"} | {name: value for name, value in criteria.items() if math.isfinite(value)}
    rows = int(store.episodes["length"][chosen].sum())
    writer = _writer([store], Path(out), rows, origin, overwrite=overwrite)
    _write_all(writer, stored_blocks(store, chosen))
    return Dataset(writer.path)


def _within_bounds(episodes: Columns, bounds: dict[str, float]) -> np.ndarray:
    chosen = np.ones(len(episodes["length"]), bool)
    for name in ("return", "length"):
        chosen &= episodes[name] >= bounds.get(f"min_{name}", -math.inf)
        chosen &= episodes[name] <= bounds.get(f"max_{name}", math.inf)
    return chosen


def _best(returns: np.ndarray, chosen: np.ndarray, fraction: float) -> np.ndarray:
    """Narrow the mask `chosen` to the `fraction` of its episodes with the highest returns."""
    ranked = np.flatnonzero(chosen)[np.argsort(-returns[chosen], kind="stable")]
    count = max(math.ceil(round(fraction * len(ranked), 6)), 1)  # 0.07 * 100 is a little more than 7
    best = np.zeros_like(chosen)
    best[ranked[:count]] = True
    return best


def _describe_ranges(store: Store) -> str:
    if not store.header.rows:
        return "no episodes"
    episodes = store.episodes
    measures = ("return", "length") if store.header.schema.has_reward else ("length",)
    ranges = [f"{name}s from {episodes[name].min():g} to {episodes[name].max():g}" for name in measures]
    return " and ".join(ranges)


def relabel(
    data: Dataset | PathLike, out: PathLike, reward: Callable[[dict[str, Any]], Any], *, overwrite: bool = False
) -> Dataset:
    """Copy `data` to the store `out` with new rewards, or with its first.

    `reward` gets consecutive blocks of rows, as `Dataset.transitions` gives them, and returns a number for each row.
    The copy names no environment, whose rewards would no longer be the data's.
    """
    files.check_writable(out)
    dataset = as_dataset(data)
    store = store_of(dataset)
    origin = {"made_by": "relabel"}
    schema = replace(store.header.schema, has_reward=True)
    with _writer([store], Path(out), store.header.rows, origin, schema=schema, env=None, overwrite=overwrite) as writer:
        for (start, stop), (rows, finals) in zip(extents(store), stored_blocks(store), strict=True):
            rewards = as_numbers("reward", reward(dataset.transitions(start, stop)))
            if rewards.shape not in ((stop - start,), (stop - start, 1)):
                raise OffrlError(f"The reward function got {stop - start} rows and returned the shape {rewards.shape}.")
            try:
                writer.append(rows | {"reward": rewards.ravel()}, finals)
            except BadValueError as error:
                raise OffrlError(f"The new reward of row {start + error.row} {error.problem}.") from None
        writer.commit()
    return Dataset(out)
