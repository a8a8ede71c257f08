"""Adds a policy's decision to each row of a table."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import pandas as pd
import pyarrow as pa

from offrl import files
from offrl.data.export import check_export
from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.location import Location
from offrl.data.open import find_location, is_store
from offrl.data.tables.columns.sample import Sample
from offrl.data.tables.contents.batches import Rows
from offrl.data.tables.raw_rows import RowEncoder, expected_names, had_decimal_commas
from offrl.data.tables.readers.open import read_table
from offrl.errors import OffrlError, notify
from offrl.files import PathLike
from offrl.models.loading import load_model
from offrl.models.model import Model
from offrl.models.ranges import load_ranges
from offrl.runs.folder import RunFolder
from offrl.runs.run import Run, open_folder
from offrl.shipping.answers import Answers, rename_clashes
from offrl.shipping.carried import CarriedColumns
from offrl.shipping.graph import Graph
from offrl.shipping.sinks import sink_for


@dataclass(frozen=True)
class Predictions:
    """A table that `predict` wrote. It can be used wherever its path can."""

    path: Path
    checkpoint: int
    rows: int
    unfamiliar: (
        int | None
    )  # how many rows have a new label or gap, or are far from the training data, if the run can tell

    def __fspath__(self) -> str:
        return str(self.path)


@overload
def predict(run: Run | PathLike, source: PathLike | pd.DataFrame, out: None = None, **options: Any) -> pd.DataFrame: ...
@overload
def predict(run: Run | PathLike, source: PathLike | pd.DataFrame, out: PathLike, **options: Any) -> Predictions: ...
def predict(
    run: Run | PathLike,
    source: PathLike | pd.DataFrame,
    out: PathLike | None = None,
    *,
    checkpoint: str | int = "last",
    overwrite: bool = False,
    strict: bool = False,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    **parts: Any,
) -> pd.DataFrame | Predictions:
    """Add the policy's greedy `action`, in the log's labels and units, to each row of a table with the log's columns.

    Q-values (`q_LABEL`) or probabilities (`probability_LABEL`) follow, then `unfamiliar` and `unfamiliar_feature` for
    rows far outside the training data. An input column with one of those names gets the prefix `logged_`.

    A row is also flagged for a label that training never had, or a gap in a column that had none. `strict` refuses it.

    Return a DataFrame, or stream the rows to `out` (.csv, .parquet or .jsonl) and return its `path` with the counts
    of `rows` and `unfamiliar` ones. `parts` are as for `load_policy`.
    """
    files.check_writable(out)
    folder = open_folder(run)
    given = _find_table(source)  # held to the end, as a download lasts only while its location does
    table = given.path if isinstance(given, Location) else given
    is_frame = not isinstance(table, Path)
    path = None if out is None else Path(out)
    if path is not None:
        write = sink_for(path)
        files.check_apart(path, table)
        check_export(path, "table", overwrite)

    number = folder.checkpoints.find(checkpoint)
    model = load_model(folder, number, parts)
    check_takes_rows(model, folder, "predict")
    ranges = load_ranges(folder.path, model)

    def read(reading: Reading) -> Iterator[Rows]:
        batches = read_table(table, reading, expected_names(model.schema), keep_blank=is_frame)
        if is_frame or not had_decimal_commas(model.schema):
            return batches
        return (rows._replace(decimal_is_doubtful=True) for rows in batches)  # it may be spelled as the log was

    options = ReadOptions(decimal=decimal, encoding=encoding, sheet=sheet)
    reading = Reading("The DataFrame" if is_frame else str(table), options)
    sample = Sample(read(reading), reading)
    encoder = RowEncoder(model.schema, sample, reading, strict=strict, spelled_as_log=is_frame and not decimal)
    answers = Answers(Graph(model), ranges, encoder, reading)
    result: pd.DataFrame | Predictions
    if path is None and isinstance(table, pd.DataFrame):
        result = _join_frame(table, map(answers, sample.batches()))
    else:
        survey = Reading(reading.name, options)  # with notes of its own, so that no row is counted twice
        carried = CarriedColumns(read(survey), encoder.label_columns, encoder.decimal, path)
        blocks = (_join_rows(carried, rows, answers(rows)) for rows in sample.batches())
        if path is None:
            result = pa.concat_tables(blocks).to_pandas()
        else:
            with files.sole_writer(path), files.drafting(path) as draft:
                check_export(path, "table", overwrite)  # again, as another process may have written it meanwhile
                write(blocks, draft, path)
            result = Predictions(path, number, answers.rows, answers.unfamiliar if answers.can_flag else None)

    encoder.warn_of_novelties()
    for remark in reading.notes.remarks.values():
        notify(f"{reading.name}: left out rows that are {remark['what']} ({remark['count']:,}).")
    if model.schema.has_mask and not encoder.has_masks:
        notify(
            f"{reading.name} has none of the mask columns that the policy was trained with: all actions are allowed."
        )
    if answers.without_legal_action:
        notify(
            f"{reading.name}: all actions are allowed where the mask allows none ({answers.without_legal_action:,})."
        )
    if ranges is None:
        notify(
            f"{folder.path} has no statistics of its training observations, so rows far from them cannot be flagged."
        )
    return result


def _find_table(source: object) -> Location | pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    if not isinstance(source, str | os.PathLike):
        raise OffrlError(f"source must be a table's path or a pandas DataFrame, not {type(source).__name__}.")
    found = find_location(source)
    if not found.path.exists():
        raise OffrlError(f"{found.path} does not exist. Check the name.")
    if is_store(found.path):
        name = found.address
        raise OffrlError(f"{name} is a store, and predict takes a table. Make one: offrl convert {name} rows.parquet")
    return found


def check_takes_rows(model: Model, folder: RunFolder, command: str) -> None:
    """Raise unless the policy decides from one row alone."""
    model.check_keeps_no_state(command)
    frames = model.settings.frame_stack
    if frames > 1:
        raise OffrlError(
            f"{folder.path} decides from the last {frames} observations (frame_stack), and {command} takes each row "
            "alone. Pass the stacked observations to load_policy(run).act, or use a plain export."
        )


def _join_rows(carried: CarriedColumns, rows: Rows, added: dict[str, pa.Array]) -> pa.Table:
    """Put the added columns after those of a block of rows."""
    own_names = rename_clashes(list(carried.types), list(added))
    return pa.table([*carried(rows), *added.values()], [*own_names, *added])


def _join_frame(frame: pd.DataFrame, blocks: Iterable[dict[str, pa.Array]]) -> pd.DataFrame:
    """Put the added columns after those of a frame, which keeps its index and dtypes."""
    added = pa.concat_tables(map(pa.table, blocks)).to_pandas().set_axis(frame.index)
    own_names = rename_clashes(list(frame.columns), list(added.columns))
    return pd.concat([frame.set_axis(own_names, axis=1), added], axis=1)
