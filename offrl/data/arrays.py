"""Making a store from arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from offrl.data.dataset import Dataset
from offrl.data.ingest import inference
from offrl.data.ingest.episodes import assemble_arrays
from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.values import as_numbers, checked
from offrl.data.store.reader import Store
from offrl.data.store.writer import Writer, check_destination
from offrl.errors import OffrlError, notify
from offrl.files import PathLike


def from_arrays(
    path: PathLike,
    *,
    obs: Any,
    action: Any,
    reward: Any,
    terminated: Any,
    truncated: Any = None,
    next_obs: Any = None,
    propensity: Any = None,
    action_mask: Any = None,
    next_action_mask: Any = None,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    compress: bool | None = None,
    append: bool = False,
    overwrite: bool = False,
) -> Dataset:
    """Write transitions, one a row and in order, to a `.h5`, `.hdf5` or `.zarr` store, and open it.

    `obs`, `next_obs` and `action` may be dicts or tuples of arrays. `terminated` marks a true ending and
    `truncated` a cut-off, such as a time limit. A last episode with neither counts as truncated.

    Without `next_obs`, a row's successor is the following row. The last row of a cut-off episode has none,
    so it becomes that episode's final observation, and an `OffrlWarning` says so.

    Spaces that are not given are inferred: whole-number actions are discrete, and other actions continuous
    between their extremes. `compress=None` compresses images only.
    """
    path = Path(path)
    check_destination(path, append=append, overwrite=overwrite)
    if append and path.exists():
        held = Store(path).header.schema
        observation_space = held.observation_space if observation_space is None else observation_space
        action_space = held.action_space if action_space is None else action_space
    if next_action_mask is not None and (action_mask is None or next_obs is None):
        raise OffrlError("next_action_mask goes with action_mask and next_obs. Pass those too.")
    inferred = tuple(name for name, space in [("obs", observation_space), ("action", action_space)] if space is None)
    observed = _infer("obs", obs) if observation_space is None else observation_space
    acted = _infer("action", action) if action_space is None else action_space
    if observation_space is None and next_obs is not None:
        observed = _widened(observed, next_obs)
    if action_mask is not None:
        if not isinstance(acted, Discrete):
            raise OffrlError("action_mask needs a Discrete action space.")
        if action_space is None:
            acted = Discrete(np.atleast_1d(as_numbers("action_mask", action_mask)).shape[-1])
    schema = Schema(observed, acted, has_mask=action_mask is not None, has_propensity=propensity is not None)

    given = spaces.flatten(observed, obs, "obs") | spaces.flatten(acted, action, "action")
    if next_obs is not None:
        given |= spaces.flatten(observed, next_obs, "next_obs")
    given |= {"reward": reward, "terminated": terminated}
    optional = {"truncated": truncated, "propensity": propensity}
    optional |= {"action_mask": action_mask, "next_action_mask": next_action_mask}
    given |= {name: values for name, values in optional.items() if values is not None}
    rows, finals = assemble_arrays(schema, _aligned(schema, given))

    with Writer(
        path,
        schema,
        source={"made_by": "from_arrays"},
        expected_rows=len(rows["reward"]),
        inferred=inferred,
        compress=compress,
        append=append,
        overwrite=overwrite,
    ) as writer:
        writer.append(rows, finals)
        writer.commit()
    return Dataset(path)


def _infer(name: str, values: Any) -> Space:
    if isinstance(values, Mapping):
        return Dict([(key, _infer(f"{name}/{key}", part)) for key, part in values.items()])
    if isinstance(values, tuple):
        return Tuple([_infer(f"{name}/{index}", part) for index, part in enumerate(values)])
    array = as_numbers(name, values)
    if array.ndim == 0 or len(array) == 0:
        raise OffrlError(f'"{name}" has no rows. Pass an array with a row for each transition.')
    return _infer_action(name, array) if name.startswith("action") else inference.observation_space(array)


def _widened(space: Space, next_obs: Any) -> Space:
    """`space` with room for states that appear only as successors."""
    if isinstance(space, Dict | Tuple):
        spaces.flatten(space, next_obs, "next_obs")  # names a missing part
        if isinstance(space, Dict):
            return Dict([(key, _widened(child, next_obs[key])) for key, child in space.items()])
        return Tuple([_widened(child, part) for child, part in zip(space, next_obs, strict=False)])
    if not isinstance(space, Discrete):
        return space
    other = _infer("next_obs", next_obs)
    return space if isinstance(other, Discrete) and other.n <= space.n else other


def _infer_action(name: str, array: np.ndarray) -> Space:
    if array.dtype.kind == "f":
        finite = np.where(np.isfinite(array), array, 0)  # bad values are reported later, with their row
        if array[:1].size == 1 and (finite == finite.round()).all():
            notify(
                f'"{name}" holds whole numbers as floats, and is taken as continuous. '
                "If they are ids, pass integers or action_space=Discrete(n)."
            )
        low, high = np.asarray(finite.min(axis=0)), np.asarray(finite.max(axis=0))
        return Box(low, high, array.shape[1:], array.dtype.type)
    used = len(np.unique(array))
    if (space := inference.id_space(array.min(axis=0), array.max(axis=0), used)) is None:
        raise OffrlError(
            f'"{name}" takes {used} values between {array.min()} and {array.max()}, which may be ids or '
            "amounts. Pass action_space, or number the ids from 0, or give amounts as floats."
        )
    return space


def _aligned(schema: Schema, given: dict[str, Any]) -> spaces.Columns:
    """Checked columns of one length. (N,) and (N, 1) stand for each other."""
    types = schema.row_types()
    columns = {name: np.atleast_1d(as_numbers(name, values)) for name, values in given.items()}
    first, count = next((name, len(values)) for name, values in columns.items())
    for name, values in columns.items():
        if len(values) != count:
            raise OffrlError(f'"{name}" has {len(values)} rows and "{first}" has {count}. They must be equal.')
        shape = types[name.removeprefix("next_")][1]
        if {values.shape[1:], shape} == {(), (1,)}:
            columns[name] = values.reshape(count, *shape)
    columns.setdefault("truncated", np.zeros(count, bool))
    return checked(schema, columns, np.arange(count))
