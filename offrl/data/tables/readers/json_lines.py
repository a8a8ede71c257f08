"""JSON Lines: an object a row, or as RLlib writes them, a batch of columns a line. Also one JSON array of rows."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.batches import ROWS_OF_OBJECTS, Rows, by_key, rows_of
from offrl.data.tables.readers import text
from offrl.errors import OffrlError

_RLLIB_COLUMNS = "eps_id t obs actions rewards new_obs dones terminateds truncateds action_prob".split()  # noqa: SIM905


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    records, numbers, size = list[dict[str, Any]](), list[int](), 0
    for number, value, length in _values(path, text.encoding_of(path, reading.options.encoding)):
        if not isinstance(value, dict):
            raise OffrlError(f"{path} row {number} is not a JSON object. Write one object for each row.")
        is_batch = value.get("type") in ("SampleBatch", "MultiAgentBatch") or isinstance(value.get("eps_id"), list)
        found = _rllib_rows(value, f"{path} row {number}", reading) if is_batch else [value]
        records += found
        numbers += [number] * len(found)
        if (size := size + length) >= limits.BLOCK_BYTES or len(records) >= ROWS_OF_OBJECTS:
            yield rows_of(by_key(records).items(), np.array(numbers), path)
            records, numbers, size = [], [], 0
    if records:
        yield rows_of(by_key(records).items(), np.array(numbers), path)


def _values(path: Path, encoding: str) -> Iterator[tuple[int, Any, int]]:
    """Each value with its row's number and its length as text."""
    lines = ((number, line) for number, line in enumerate(text.lines(path, encoding), 1) if line.strip())
    for number, line in lines:
        if not line.lstrip().startswith("["):
            yield number, _decoded(line, path, number), len(line)
            continue
        parts, size = [], 0
        for _, part in chain([(number, line)], lines):
            parts.append(part)
            limits.within(size := size + len(part), limits.MOST_LINE_BYTES, path, "characters in one JSON array")
        values = _decoded("".join(parts), path, number)
        yield from ((index, value, size // len(values)) for index, value in enumerate(values, 1))


def _decoded(content: str, path: Path, number: int) -> Any:
    try:
        return json.loads(content)
    except RecursionError:
        raise OffrlError(f"{path} row {number} is nested more than {limits.MOST_DEPTH} levels deep.") from None
    except ValueError as error:
        row = number + max(min(getattr(error, "lineno", 1), content.count("\n")) - 1, 0)
        cause = getattr(error, "msg", error)
        raise OffrlError(f"{path} row {row} is not valid JSON ({cause}). Each line must be one whole object.") from None


def _rllib_rows(batch: dict[str, Any], where: str, reading: Reading) -> list[dict[str, Any]]:
    if isinstance(policies := batch.get("policy_batches"), dict):
        if len(policies) != 1:
            raise OffrlError(
                f"{where} holds the steps of {len(policies)} policies. Write each policy's to its own file."
            )
        (batch,) = policies.values()
    if not isinstance(batch, dict) or (policies is not None and not isinstance(policies, dict)):
        raise OffrlError(f'{where}: "policy_batches" must hold an object of columns for each policy.')
    columns = {name: batch[name] for name in _RLLIB_COLUMNS if name in batch}
    for name, values in columns.items():
        first = values[0] if name.endswith("obs") and isinstance(values, list) and values else values
        if isinstance(first, str):
            raise OffrlError(
                f'{where}: "{name}" is a compressed pickle, which offrl never loads. '
                "Write the data again with RLlib's output_compress_columns=[]."
            )
    parts = [batch.get("rewards", []), *columns.values()]
    lengths = {len(part) if isinstance(part, list) else None for part in parts}
    if len(lengths) != 1 or None in lengths:
        raise OffrlError(f"{where}: the columns of this batch differ in length.")
    if isinstance(agents := batch.get("agent_index"), list) and any(agents):
        raise OffrlError(f"{where} holds the steps of several agents. Write each agent's to its own file.")
    reading.format = "rllib"
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
