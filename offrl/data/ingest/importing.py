"""Writes what a reader gives into a store, with an account of how the source was read."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from offrl.data.ingest.episodes import Assembler
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.ingest.prefetch import prefetched
from offrl.data.ingest.rounding import Rounding
from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import BadValueError
from offrl.data.store.reader import Store
from offrl.data.store.writer import Writer
from offrl.errors import OffrlError, OffrlWarning, notify
from offrl.progress import show_progress

_MANY_ROWS = 1 << 20  # to size chunks by, if the reader cannot tell


class ReadingWarning(OffrlWarning):
    """A part of the account of a conversion, which `offrl convert` prints in full."""


def write_store(
    incoming: Incoming,
    reading: Reading,
    path: Path,
    *,
    compress: bool | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> None:
    """Write the rows to a store, which appears only once all have been read. Its provenance says how they were."""
    env = incoming.env
    if reading.env and reading.env.record:
        env = reading.env.record

    with (
        Writer(
            path,
            incoming.schema,
            source={"made_by": "convert"},
            expected_rows=incoming.rows or _MANY_ROWS,
            env=env,
            inferred=incoming.inferred,
            tags=incoming.tags,
            compress=compress,
            overwrite=overwrite,
        ) as writer,
        show_progress("convert", None, progress) as report,
    ):
        try:
            _append_all(writer, incoming, reading, report)
        except OffrlError as error:
            # Rows that were wrongly assumed to be in order can look faulty in any way. A disk fails regardless.
            if incoming.confirm and not isinstance(error.__cause__, OSError):
                incoming.confirm()
            raise
        if incoming.confirm:
            writer.header = replace(writer.header, schema=incoming.confirm())
        writer.header.provenance[-1]["reading"] = _account(incoming, reading)
        writer.commit()


def _append_all(writer: Writer, incoming: Incoming, reading: Reading, report: Callable[[int, str], None]) -> None:
    """Append every episode, and raise if there is none."""
    rounding = Rounding(incoming.schema)
    with closing(prefetched(Assembler(incoming, reading))) as blocks:
        for rows, finals in blocks:
            _append(writer, rows, finals, reading)
            if "obs" not in incoming.inferred:  # an inferred space is as wide as the values
                rounding.add(rows)
            report(writer.header.rows, "")
    if problem := rounding.problem():
        reading.notes.add(problem)
    if not writer.header.rows:
        causes = "; ".join(remark["what"] for remark in reading.notes.remarks.values() if remark["dropped"])
        raise OffrlError(f"{reading.name} gives no transitions: {causes or 'it has no rows'}.")


def _append(writer: Writer, rows: Columns, finals: Columns, reading: Reading) -> None:
    """Append a block, and name a bad value by its row and column in the source."""
    try:
        writer.append(rows, finals)
    except BadValueError as error:
        name = re.sub("^final_", "next_", error.column)
        problem = f'"{name}" {error.problem}. Correct it, or leave its episode out.'
        raise reading.error(rows["row"][error.row], problem) from None


def _account(incoming: Incoming, reading: Reading) -> dict[str, Any]:
    """Return how the source was read, as `offrl.info` gives it under "reading"."""
    return {
        "source": Path(reading.name).name,
        "format": incoming.format,
        "mapping": reading.options.given() | incoming.mapping,
        "env": reading.env.to_json() if reading.env else None,
        "unused": list(incoming.unused),
        "tags": [tag._asdict() for tag in incoming.tags],
        "notes": reading.notes.messages,
        "rows": list(reading.notes.remarks.values()),
        **reading.notes.figures,
    }


def warn_of_notes(store: Store) -> None:
    """Warn of all that did not go straight from a source into the store that it was converted to."""
    account = store.header.reading()
    assert account is not None
    for message in [*account["notes"], *map(describe_rows, account["rows"])]:
        notify(f"{account['source']}: {message}", ReadingWarning)


def describe_rows(remark: dict[str, Any], most: int = 10) -> str:
    """Put a remark about rows into a sentence that lists the first `most` of them."""
    count = remark["count"]
    subject = "1 row" if count == 1 else f"{count:,} rows"
    if remark["dropped"]:
        subject += " not used"

    rows = remark["rows"][:most]
    listed = ", ".join(map(str, rows))
    if count > len(rows):
        listed += f" and {count - len(rows):,} more"
    return f"{subject}: {remark['what']} ({listed})."
