"""What RLlib's logs need beyond being tables: its batches of columns, its pickles and its normalised actions."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Box

from offrl.data.ingest.incoming import Reading
from offrl.data.tables.contents.batches import Rows, as_bools
from offrl.data.tables.contents.cells import list_items
from offrl.data.tables.contents.values import unusable
from offrl.errors import OffrlError, notify

_COLUMNS = "eps_id t obs actions rewards new_obs dones terminateds truncateds action_prob".split()  # noqa: SIM905
_PACKED = "BCJNG"  # how an LZ4 frame begins in base64, which is what RLlib makes of a pickle
_RAY_PICKLE = "ray.data.arrow_pickled_object"
_PICKLED = "is a pickle, which offrl never loads. Write the data again with RLlib's output_compress_columns=[]"
_NORMALISED = (
    "RLlib logs continuous actions on a scale of -1 to 1, not in the environment's units, unless it ran with "
    "normalize_actions=False. They were stored as logged."
)


def is_batch(value: dict[str, Any]) -> bool:
    """Say whether a JSON object is a batch of columns, and not a row."""
    return value.get("type") in ("SampleBatch", "MultiAgentBatch") or isinstance(value.get("eps_id"), list)


def steps(batch: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """Turn one of RLlib's batches of columns into an object for each step."""
    batch = _only_policy(batch, where)
    columns = {name: batch[name] for name in _COLUMNS if name in batch}
    for name, values in columns.items():
        if _is_pickled(name, values):
            raise OffrlError(f'{where}: "{name}" {_PICKLED}.')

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
    if isinstance(values, list) and values and isinstance(values[0], str):
        return name.endswith("obs") or values[0].startswith(_PACKED)
    return isinstance(values, str)


def _holds_objects(field: pa.Field) -> bool:
    """Say whether a Parquet column has Ray's pickled objects at any depth, which looking at a cell would load."""
    name = getattr(field.type, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name", b"")
    kind = getattr(field.type, "storage_type", field.type)
    return name in (_RAY_PICKLE, _RAY_PICKLE.encode()) or any(
        _holds_objects(kind.field(index)) for index in range(kind.num_fields)
    )


def without_pickles(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
    """Yield a Parquet batch's named columns. One of pickles is refused if it is used."""
    for field, column in zip(batch.schema, batch.columns, strict=True):
        yield field.name, unusable(as_bools(column.is_null()), _PICKLED) if _holds_objects(field) else column


def refuse_packed(rows: Rows, reading: Reading) -> None:
    """Refuse a table of RLlib's whose observations or actions are pickles, or whose rows are whole episodes."""
    if list(rows.columns) == ["item"] and pa.types.is_binary(rows.column("item").type):
        raise OffrlError(
            f'{reading.name}: "item" holds whole episodes as RLlib packs them, which offrl does not read. '
            "Write the data again with output_write_episodes=False and output_compress_columns=[]."
        )
    for name in ("obs", "new_obs", "actions"):
        column = rows.column(name)
        if pa.types.is_string(column.type) and as_bools(pc.starts_with(column, _PACKED)).any():
            raise OffrlError(f'{reading.name}: "{name}" {_PICKLED}.')


def note_action_scale(rows: Rows, reading: Reading) -> None:
    """Say that continuous actions may not be in the environment's units. No log records whether they are."""
    is_rllib = rows.format == "rllib" or {"eps_id", "new_obs"} <= rows.columns.keys()
    if not is_rllib or _NORMALISED in reading.notes.messages:
        return
    space = reading.env.schema.action_space if reading.env else None
    if isinstance(space, Box) and (space.low == -1).all() and (space.high == 1).all():
        return
    columns = [rows.column(name) for name in rows.columns if name.partition(".")[0] == "actions"]
    if any(pa.types.is_floating(list_items(column)[0].type) for column in columns):
        reading.notes.add(_NORMALISED)
        notify(f"{reading.name}: {_NORMALISED}")
