"""Writing episodes to a new or existing store."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from offrl import files
from offrl.data.schema import spaces
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.data.schema.values import checked
from offrl.data.store.backend import backend_for
from offrl.data.store.header import Column, Header, plan_columns, plan_tags
from offrl.data.store.journal import journal_path
from offrl.data.store.reader import Store
from offrl.data.store.tags import Tag, as_options
from offrl.errors import OffrlError, notify


def check_outside_stores(path: Path) -> None:
    """Refuse an output within a Zarr store's folder, because it would be deleted with that store."""
    files.check_writable(path)
    for folder in path.resolve().parents:
        if folder.suffix.lower() == ".zarr" and (folder / "zarr.json").is_file():
            raise OffrlError(f"{path} is inside the dataset {folder.name}. Choose a place outside it.")


def check_destination(path: Path, *, append: bool = False, overwrite: bool = False) -> None:
    """Refuse a path where a store cannot be written, or may not be."""
    files.check_writable(path)
    backend_for(path)
    check_outside_stores(path)
    files.recover(path)
    if append and overwrite:
        raise OffrlError("--append and --overwrite contradict each other. Pass only one.")
    files.check_free(path, append or overwrite)


class Writer:
    """The sole writer of a store, as a context manager. Only committed rows are kept.

    A new store is built under a hidden name and takes its place at the first commit, so what it replaces
    survives until there is something to replace it with. `source` says where the rows come from, for the store's
    provenance. `expected_rows` only sets the size of a new store's chunks. Only a new store gets `tags`, and an
    append drops those that a store has.
    """

    def __init__(
        self,
        path: Path,
        schema: Schema,
        *,
        source: dict[str, Any],
        expected_rows: int,
        env: EnvRecord | None = None,
        inferred: tuple[str, ...] = (),
        tags: Sequence[Tag] = (),
        compress: bool | None = None,
        append: bool = False,
        overwrite: bool = False,
    ) -> None:
        self.path = path
        self.mid_episode = False
        self._backend = backend_for(path)
        self._draft: Path | None = None  # where a new store lies until its first commit
        self._tails: dict[str, bytearray]  # the bytes of each column's last chunk, which is not full
        self._failed = False

        with self._writing(), ExitStack() as cleanup:
            cleanup.enter_context(files.sole_writer(path))
            check_destination(path, append=append, overwrite=overwrite)
            _remove_leftovers(path.resolve())
            if append and path.exists():
                store = Store(path)
                _check_appendable(store, schema, env)
                header = replace(store.header, tags={})
                self._tails = {name: _read_tail(store, name) for name in header.columns}
            else:
                columns = plan_columns(schema, expected_rows, compress)
                tag_columns = plan_tags(tags, expected_rows, compress)
                header = Header(schema, columns, inferred=inferred, env=env, tags=tag_columns)
                self._tails = {name: bytearray() for name in header.arrays}
                self._create_draft(header, cleanup)

            origin = {"first_row": header.rows, "offrl": version("offrl"), **source}
            self.header = replace(header, provenance=(*header.provenance, origin))
            self.committed_rows = header.rows
            self._chunks = self._backend.open_writer(self._draft or path, header)
            self._cleanup = cleanup.pop_all()

    def _create_draft(self, header: Header, cleanup: ExitStack) -> None:
        self._backend.clear_for(self.path)
        self._draft = files.beside(self.path.resolve(), "draft")
        cleanup.callback(files.remove, self._draft)
        cleanup.callback(files.remove, journal_path(self._draft))
        self._backend.create(self._draft, header)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            self._chunks.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Guard a write. One that stops halfway leaves this object out of step with the disk, so it is the last."""
        if self._failed:
            raise OffrlError(f"An earlier write to {self.path} failed. It keeps what was committed before.")
        self._failed = True
        try:
            yield
        except OSError as error:
            raise OffrlError(
                f"Cannot write {self.path}: {error.strerror or error}. What was committed before is intact."
            ) from error
        self._failed = False

    def append(self, rows: spaces.Columns, finals: spaces.Columns) -> None:
        """Add transitions in order. They may stop in mid-episode, if more follow before the next commit.

        `finals` has the observation after each row that ends an episode, under the same names as in `rows`, and
        that episode's tags. Bad values raise before anything is added.
        """
        header = self.header
        schema = header.schema
        count = len(rows["terminated"])
        if count == 0:
            return
        if not schema.has_reward:
            rows = rows | {"reward": np.zeros(count)}
        if "propensity" not in rows:
            rows = rows | {"propensity": np.full(count, np.nan)}

        columns = checked(schema, {name: rows[name] for name in schema.row_types()}, np.arange(count))
        ends = np.flatnonzero(columns["terminated"] | columns["truncated"])
        columns |= checked(schema, {f"final_{name}": finals[name] for name in schema.observed()}, ends)
        columns["episode_end"] = header.rows + ends + 1

        with self._writing():
            updated = {name: self._extend(name, columns[name]) for name in header.columns}
            tags = {tag: self._extend(tag.array, finals[tag.array]) for tag in header.tags}
            episodes = header.episodes + len(ends)
            self.header = replace(header, columns=updated, tags=tags, rows=header.rows + count, episodes=episodes)
            self.mid_episode = len(ends) == 0 or ends[-1] != count - 1

    def _extend(self, name: str, values: np.ndarray) -> Column:
        """Put every chunk that `values` fill, keep the rest, and return the column with its new checksum."""
        column = self.header.arrays[name]
        tail = self._tails[name]
        index = self.header.length(name) // column.chunk_rows
        crc32 = column.crc32
        done = 0
        while done < len(values):
            free_rows = column.chunk_rows - len(tail) // column.row_bytes
            part = values[done : done + free_rows]
            raw = np.ascontiguousarray(part, column.dtype).reshape(-1).view(np.uint8).data
            crc32 = zlib.crc32(raw, crc32)
            done += len(part)
            tail += raw
            if len(tail) == column.chunk_bytes:
                self._put_tail(name, index)
                tail.clear()
                index += 1
        return replace(column, crc32=crc32)

    def _put_tail(self, name: str, index: int) -> None:
        """Store a column's tail as chunk `index`, padded with zeros."""
        column = self.header.arrays[name]
        padded = bytes(self._tails[name]).ljust(column.chunk_bytes, b"\0")
        self._chunks.put(name, index, self._backend.encode(padded, column.compressed))

    def commit(self) -> None:
        """Make all that was appended durable and visible to readers."""
        assert not self.mid_episode, "a store holds whole episodes only"
        if self.header.rows == self.committed_rows and self._draft is None:
            return
        with self._writing():
            for name, column in self.header.arrays.items():
                if self._tails[name]:
                    self._put_tail(name, self.header.length(name) // column.chunk_rows)
            self._chunks.commit(self.header)
            if self._draft is not None:
                files.publish(self._draft, self.path.resolve())
                self._chunks = self._backend.open_writer(self.path, self.header)
                self._draft = None
            self.committed_rows = self.header.rows


def _read_tail(store: Store, name: str) -> bytearray:
    """Read the rows of a column that come after its last full chunk."""
    length = store.header.length(name)
    start = length - length % store.header.columns[name].chunk_rows
    return bytearray(store.read(name, start).tobytes())


def _remove_leftovers(path: Path) -> None:
    """Delete what a killed writer left beside a store."""
    draft = files.beside(path, "draft")
    files.remove(draft)
    files.remove(journal_path(draft))
    for file in (path, draft):
        files.remove(files.beside(journal_path(file), "draft"))

    replaced = files.beside(path, "replaced")
    if replaced.exists():
        replaced.replace(draft)  # `files.recover` must never find half of it
        files.remove(draft)


def _check_appendable(store: Store, schema: Schema, env: EnvRecord | None) -> None:
    """Refuse rows of `schema` from `env` if they do not belong in `store`, and warn of lesser differences."""
    held = store.header.schema
    refusal = f"Cannot append to {store.path}: it holds"
    if held.labels() != schema.labels():
        what = "other labels than the new rows" if held.labels() else "no labels, unlike the new rows"
        raise OffrlError(f"{refusal} {what}, so their ids would differ in meaning. Use another store, and merge them.")
    for part, what in [("obs", "observations"), ("action", "actions")]:
        if held.space(part) != schema.space(part):
            old = spaces.describe(held.space(part))
            new = spaces.describe(schema.space(part))
            detail = "have other bounds" if old == new else f"are {new}"
            raise OffrlError(f"{refusal} {what} of {old}, and the new ones {detail}. Use another store.")
    if held.has_reward != schema.has_reward:
        raise OffrlError(f"{refusal} {'rewards' if held.has_reward else 'no rewards'}, unlike the new rows.")
    if held.has_mask != schema.has_mask:
        masks = "action masks" if held.has_mask else "no action masks"
        raise OffrlError(f"{refusal} {masks}, unlike the new rows.")

    held_env = store.header.env
    if held_env and env:
        if held_env.id != env.id:
            raise OffrlError(f"{refusal} data from {held_env.id}, not {env.id}. Use another store.")
        if held_env.args != env.args:
            notify(f"{store.path} was collected with the arguments {held_env.args}; the new rows use {env.args}.")
        if held_env.wrappers != env.wrappers:
            old, new = (", ".join(record.wrappers) or "none" for record in (held_env, env))
            raise OffrlError(f"{refusal} data made with other wrappers: {old}, not {new}. Use another store.")
    if schema.has_propensity and not held.has_propensity:
        notify(f"{store.path} has no propensity column, so the new rows' propensities are not kept.")
    if store.header.tags:
        notify(f"After new rows, {store.path} can no longer be split with {as_options(store.header.tags)}.")
