"""JSON Lines: an object a row, or as RLlib writes them, a batch of columns a line. Also one JSON array of rows."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.batches import Rows, by_key, rows_of
from offrl.data.tables.readers import text
from offrl.errors import OffrlError

_MOST_BATCH_ROWS = 10_000  # fewer than in other formats, as each is a Python object
_RLLIB_COLUMNS = "eps_id t obs actions rewards new_obs dones terminateds truncateds action_prob".split()  # noqa: SIM905


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    """Yield a row for each object, or for each step of an RLlib batch."""
    records: list[dict[str, Any]] = []
    numbers: list[int] = []
    size = 0
    format = "jsonl"
    for number, value, length in _values(path, text.encoding_of(path, reading)):
        if not isinstance(value, dict):
            raise OffrlError(f"{path} row {number} is not a JSON object. Write one object for each row.")
        if value.get("type") in ("SampleBatch", "MultiAgentBatch") or isinstance(value.get("eps_id"), list):
            found = _rllib_rows(value, f"{path} row {number}")
            format = "rllib"
        else:
            found = [value]
        records += found
        numbers += [number] * len(found)
        size += length

        if size >= limits.BLOCK_BYTES or len(records) >= _MOST_BATCH_ROWS:
            yield rows_of(by_key(records).items(), np.array(numbers), path)._replace(format=format)
            records = []
            numbers = []
            size = 0
    if records:
        yield rows_of(by_key(records).items(), np.array(numbers), path)._replace(format=format)


def _values(path: Path, encoding: str) -> Iterator[tuple[int, Any, int]]:
    """Yield each value's row number, the value, and its length as text."""
    lines = ((number, line) for number, line in enumerate(text.lines(path, encoding), 1) if line.strip())
    for number, line in lines:
        if line.lstrip().startswith("["):  # an array, which takes the rest of the file
            content = _joined(chain([line], (rest for _, rest in lines)), path)
            values = _decoded(content, path, number)
            for index, value in enumerate(values, 1):
                yield index, value, len(content) // len(values)
        else:
            yield number, _decoded(line, path, number), len(line)


def _joined(lines: Iterable[str], path: Path) -> str:
    """Join the lines of an array, and refuse one that is too long before all of it is read."""
    parts = []
    size = 0
    for line in lines:
        parts.append(line)
        size += len(line)
        limits.within(size, limits.MOST_LINE_BYTES, path, "characters in one JSON array")
    return "".join(parts)


def _decoded(content: str, path: Path, number: int) -> Any:
    """Parse JSON that begins on the row `number`."""
    try:
        return json.loads(content)
    except RecursionError:
        raise OffrlError(f"{path} row {number} is nested more than {limits.MOST_DEPTH} levels deep.") from None
    except ValueError as error:
        line = min(getattr(error, "lineno", 1), content.count("\n"))  # an unfinished value fails after its last line
        row = number + max(line - 1, 0)
        cause = getattr(error, "msg", error)
        raise OffrlError(f"{path} row {row} is not valid JSON ({cause}). Each line must be one whole object.") from None


def _rllib_rows(batch: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """Turn one of RLlib's batches of columns into an object for each step."""
    batch = _only_policy(batch, where)
    columns = {name: batch[name] for name in _RLLIB_COLUMNS if name in batch}
    for name, values in columns.items():
        if _is_pickled(name, values):
            raise OffrlError(
                f'{where}: "{name}" is a compressed pickle, which offrl never loads. '
                "Write the data again with RLlib's output_compress_columns=[]."
            )

    parts = [batch.get("rewards", []), *columns.values()]
    lengths = {len(part) if isinstance(part, list) else None for part in parts}
    if len(lengths) != 1 or None in lengths:
        raise OffrlError(f"{where}: the columns of this batch differ in length.")

    agents = batch.get("agent_index")
    if isinstance(agents, list) and any(agents):
        raise OffrlError(f"{where} holds the steps of several agents. Write each agent's to its own file.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _only_policy(batch: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the columns of a multi-agent batch's one policy, or any other batch as it is."""
    policies = batch.get("policy_batches")
    if policies is None:
        return batch
    if isinstance(policies, dict):
        if len(policies) != 1:
            raise OffrlError(
                f"{where} holds the steps of {len(policies)} policies. Write each policy's to its own file."
            )
        (columns,) = policies.values()
        if isinstance(columns, dict):
            return columns
    raise OffrlError(f'{where}: "policy_batches" must hold an object of columns for each policy.')


def _is_pickled(name: str, values: Any) -> bool:
    """Say whether a column is pickled. RLlib packs a whole column into one text, or each observation into its own."""
    if name.endswith("obs") and isinstance(values, list) and values:
        return isinstance(values[0], str)
    return isinstance(values, str)
