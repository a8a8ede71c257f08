"""Writing what a reader gives into a store."""

import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from offrl.data.dataset import Dataset, store_of
from offrl.data.ingest.episodes import Assembler
from offrl.data.ingest.incoming import Incoming, Reading, SurpriseError
from offrl.data.ingest.prefetch import prefetched
from offrl.data.schema.values import BadValueError
from offrl.data.store.writer import Writer
from offrl.errors import OffrlError, OffrlWarning, notify
from offrl.progress import show_progress


def write_store(
    incoming: Incoming,
    reading: Reading,
    path: Path,
    *,
    compress: bool | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> None:
    """All or nothing: the store appears only once every row has been read. Its provenance says how."""
    with (
        Writer(
            path,
            incoming.schema,
            source={"made_by": "convert"},
            expected_rows=incoming.rows or 1 << 20,
            env=(reading.env.record if reading.env else None) or incoming.env,
            inferred=incoming.inferred,
            compress=compress,
            overwrite=overwrite,
        ) as writer,
        show_progress("convert", None, progress) as report,
        closing(prefetched(Assembler(incoming, reading))) as blocks,
    ):
        for rows, finals in blocks:
            try:
                writer.append(rows, finals)
            except BadValueError as error:
                name = re.sub("^final_", "next_", error.column)
                problem = f'"{name}" {error.problem}. Correct it, or leave its episode out.'
                raise reading.error(rows["row"][error.row], problem) from None
            report(writer.header.rows, "")
        if not writer.header.rows:
            causes = "; ".join(entry["what"] for entry in reading.remarks.values() if entry["dropped"])
            raise OffrlError(f"{reading.name} gives no transitions: {causes or 'it has no rows'}.")
        if incoming.final_schema:
            schema = incoming.final_schema()
            if type(schema.action_space) is not type(incoming.schema.action_space):
                raise SurpriseError
            writer.header = replace(writer.header, schema=schema)
        writer.header.provenance[-1]["reading"] = _account(incoming, reading)
        writer.commit()


class ReadingWarning(OffrlWarning):
    """A part of the account of a conversion, which `offrl convert` prints in full."""


def tell(data: Dataset) -> None:
    """Warn of all that did not go straight from a source into its converted `data`."""
    account = store_of(data).header.reading()
    assert account is not None
    for message in [*account["notes"], *map(describe_rows, account["rows"])]:
        notify(f"{account['source']}: {message}", ReadingWarning)


def describe_rows(remark: dict[str, Any], most: int = 10) -> str:
    count, rows = remark["count"], remark["rows"][:most]
    listed = ", ".join(map(str, rows)) + (f" and {count - len(rows):,} more" if count > len(rows) else "")
    return f"{count:,} {'row' if count == 1 else 'rows'}{' not used' * remark['dropped']}: {remark['what']} ({listed})."


def _account(incoming: Incoming, reading: Reading) -> dict[str, Any]:
    return {
        "source": Path(reading.name).name,
        "format": incoming.format,
        "mapping": reading.options.given() | incoming.mapping,
        "env": reading.env and reading.env.to_json(),
        "unused": list(incoming.unused),
        "notes": reading.notes,
        "rows": list(reading.remarks.values()),
    }
