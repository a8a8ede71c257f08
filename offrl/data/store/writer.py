"""Writing episodes to a new or existing store."""

import zlib
from collections.abc import Iterator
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
from offrl.data.store.header import Header, plan_columns
from offrl.data.store.journal import journal_path
from offrl.data.store.reader import Store
from offrl.errors import OffrlError, notify


def check_outside_stores(path: Path) -> None:
    """What lies in a Zarr store's folder would be deleted with it."""
    files.check_writable(path)
    for folder in path.resolve().parents:
        if folder.suffix.lower() == ".zarr" and (folder / "zarr.json").is_file():
            raise OffrlError(f"{path} is inside the dataset {folder.name}. Choose a place outside it.")


def check_destination(path: Path, *, append: bool = False, overwrite: bool = False) -> None:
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
    survives until there is something to replace it with.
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
        compress: bool | None = None,
        append: bool = False,
        overwrite: bool = False,
    ) -> None:
        self.path, self._backend = path, backend_for(path)
        self._draft: Path | None = None
        self.mid_episode = self._failed = False
        with self._writing(), ExitStack() as cleanup:
            cleanup.enter_context(files.sole_writer(path))
            check_destination(path, append=append, overwrite=overwrite)
            _remove_leftovers(path.resolve())
            if append and path.exists():
                store = Store(path)
                header = _continued(store, schema, env)
                self._tails = {
                    name: bytearray(store.read(name, header.length(name) & -column.chunk_rows).tobytes())
                    for name, column in header.columns.items()
                }
            else:
                header = Header(schema, plan_columns(schema, expected_rows, compress), 0, 0, inferred, env)
                self._tails = {name: bytearray() for name in header.columns}
                self._backend.clear_for(path)
                self._draft = files.beside(path.resolve(), "draft")
                cleanup.callback(files.remove, self._draft)
                cleanup.callback(files.remove, journal_path(self._draft))
                self._backend.create(self._draft, header)
            origin = {"first_row": header.rows, "offrl": version("offrl"), **source}
            self.header = replace(header, provenance=(*header.provenance, origin))
            self.committed_rows = header.rows
            self._chunks = self._backend.open_writer(self._draft or path, header)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            self._chunks.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A write that stops halfway leaves this object out of step with the disk, so it is the last."""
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

        `finals` has the observation after each row that ends an episode, under the same names as in `rows`.
        Bad values raise before anything is added.
        """
        header, schema = self.header, self.header.schema
        count = len(rows["reward"])
        if count == 0:
            return
        if "propensity" not in rows:
            rows = rows | {"propensity": np.full(count, np.nan)}
        columns = checked(schema, {name: rows[name] for name in schema.row_types()}, np.arange(count))
        ends = np.flatnonzero(columns["terminated"] | columns["truncated"])
        columns |= checked(schema, {f"final_{name}": finals[name] for name in schema.observed()}, ends)
        columns["episode_end"] = header.rows + ends + 1
        with self._writing():
            updated = {
                name: replace(column, crc32=self._extend(name, columns[name]))
                for name, column in header.columns.items()
            }
            episodes = header.episodes + len(ends)
            self.header = replace(header, columns=updated, rows=header.rows + count, episodes=episodes)
            self.mid_episode = len(ends) == 0 or ends[-1] != count - 1

    def _extend(self, name: str, values: np.ndarray) -> int:
        """Put every chunk that `values` fill, keep the rest, and return the column's new checksum."""
        column, tail = self.header.columns[name], self._tails[name]
        index, crc32, done = self.header.length(name) // column.chunk_rows, column.crc32, 0
        while done < len(values):
            part = values[done : done + column.chunk_rows - len(tail) // column.row_bytes]
            raw = np.ascontiguousarray(part, column.dtype).reshape(-1).view(np.uint8).data
            crc32, done = zlib.crc32(raw, crc32), done + len(part)
            tail += raw
            if len(tail) == column.chunk_bytes:
                self._put(name, index)
                tail.clear()
                index += 1
        return crc32

    def _put(self, name: str, index: int) -> None:
        column = self.header.columns[name]
        padded = bytes(self._tails[name]).ljust(column.chunk_bytes, b"\0")
        self._chunks.put(name, index, self._backend.encode(padded, column.compressed))

    def commit(self) -> None:
        """Make all that was appended durable and visible to readers."""
        assert not self.mid_episode, "a store holds whole episodes only"
        if self.header.rows == self.committed_rows and self._draft is None:
            return
        with self._writing():
            for name, column in self.header.columns.items():
                if self._tails[name]:
                    self._put(name, self.header.length(name) // column.chunk_rows)
            self._chunks.commit(self.header)
            if self._draft is not None:
                files.publish(self._draft, self.path.resolve())
                self._draft, self._chunks = None, self._backend.open_writer(self.path, self.header)
            self.committed_rows = self.header.rows


def _remove_leftovers(path: Path) -> None:
    """What a killed writer left beside a store."""
    draft, replaced = files.beside(path, "draft"), files.beside(path, "replaced")
    journal_drafts = (files.beside(journal_path(file), "draft") for file in (path, draft))
    for leftover in (draft, journal_path(draft), *journal_drafts):
        files.remove(leftover)
    if replaced.exists():
        replaced.replace(draft)  # `files.recover` must never find half of it
        files.remove(draft)


def _continued(store: Store, schema: Schema, env: EnvRecord | None) -> Header:
    """The header of a store that rows of `schema` are about to be appended to, if they belong there."""
    header, held = store.header, store.header.schema
    refusal = f"Cannot append to {store.path}: it holds"
    if held.labels() != schema.labels():
        what = "other labels than the new rows" if held.labels() else "no labels, unlike the new rows"
        raise OffrlError(f"{refusal} {what}, so their ids would differ in meaning. Use another store, and merge them.")
    for what, old, new in [
        ("observations", held.observation_space, schema.observation_space),
        ("actions", held.action_space, schema.action_space),
    ]:
        if old != new:
            names = spaces.describe(old), spaces.describe(new)
            other = "have other bounds" if names[0] == names[1] else f"are {names[1]}"
            raise OffrlError(f"{refusal} {what} of {names[0]}, and the new ones {other}. Use another store.")
    if held.has_mask != schema.has_mask:
        raise OffrlError(f"{refusal} {'' if held.has_mask else 'no '}action masks, unlike the new rows.")
    if header.env and env and header.env.id != env.id:
        raise OffrlError(f"{refusal} data from {header.env.id}, not {env.id}. Use another store.")
    if header.env and env and header.env.args != env.args:
        notify(f"{store.path} was collected with the arguments {header.env.args}; the new rows use {env.args}.")
    if schema.has_propensity and not held.has_propensity:
        notify(f"{store.path} has no propensity column, so the new rows' propensities are not kept.")
    return header
