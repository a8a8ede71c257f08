"""Makes a store from arrays in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from offrl.data.dataset import Dataset
from offrl.data.ingest import inference
from offrl.data.ingest.finals import Boundaries, differs_from_following, of_previous_row, split_finals
from offrl.data.ingest.rounding import Rounding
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
    reward: Any = None,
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
    `truncated` a cut-off, such as a time limit. A last episode with neither counts as truncated. Demonstrations may
    have no `reward`.

    Without `next_obs`, a row's successor is the following row. The last row of a cut-off episode has none,
    so it becomes that episode's final observation, and an `OffrlWarning` says so.

    Spaces that are not given are inferred: whole-number actions are discrete, and other actions continuous
    between their extremes. `compress=None` compresses images only.
    """
    path = Path(path)
    check_destination(path, append=append, overwrite=overwrite)
    if append and path.exists():
        held = Store(path).header.schema
        if observation_space is None:
            observation_space = held.observation_space
        if action_space is None:
            action_space = held.action_space
    if next_action_mask is not None and (action_mask is None or next_obs is None):
        raise OffrlError("next_action_mask goes with action_mask and next_obs. Pass those too.")

    inferred = tuple(name for name, space in [("obs", observation_space), ("action", action_space)] if space is None)
    if observation_space is None:
        observation_space = _infer_space("obs", obs)
    if action_space is None:
        action_space = _infer_space("action", action)
    if "obs" in inferred and next_obs is not None:
        observation_space = _widened(observation_space, next_obs)
    if action_mask is not None:
        if not isinstance(action_space, Discrete):
            raise OffrlError("action_mask needs a Discrete action space.")
        if "action" in inferred:
            action_space = Discrete(np.atleast_1d(as_numbers("action_mask", action_mask)).shape[-1])
    schema = Schema(
        observation_space,
        action_space,
        has_mask=action_mask is not None,
        has_propensity=propensity is not None,
        has_reward=reward is not None,
    )

    given = spaces.flatten(observation_space, obs, "obs") | spaces.flatten(action_space, action, "action")
    if next_obs is not None:
        given |= spaces.flatten(observation_space, next_obs, "next_obs")
    if reward is not None:
        given["reward"] = reward
    given["terminated"] = terminated
    optional = {
        "truncated": truncated,
        "propensity": propensity,
        "action_mask": action_mask,
        "next_action_mask": next_action_mask,
    }
    given |= {name: values for name, values in optional.items() if values is not None}
    rows, finals = _assemble(schema, _checked_columns(schema, given))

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


def _infer_space(name: str, values: Any) -> Space:
    if isinstance(values, Mapping):
        return Dict([(key, _infer_space(f"{name}/{key}", part)) for key, part in values.items()])
    if isinstance(values, tuple):
        return Tuple([_infer_space(f"{name}/{index}", part) for index, part in enumerate(values)])

    array = as_numbers(name, values)
    if array.ndim == 0 or len(array) == 0:
        raise OffrlError(f'"{name}" has no rows. Pass an array with a row for each transition.')
    if not name.startswith("action"):
        return inference.observation_space(array)
    if array.dtype.kind == "f":
        return _continuous_action_space(name, array)
    return _discrete_action_space(name, array)


def _continuous_action_space(name: str, array: np.ndarray) -> Box:
    finite = np.where(np.isfinite(array), array, 0)  # bad values are reported later, with their row
    if array[:1].size == 1 and (finite == finite.round()).all():
        notify(
            f'"{name}" holds whole numbers as floats, and is taken as continuous. '
            "If they are ids, pass integers or action_space=Discrete(n)."
        )
    low = np.asarray(finite.min(axis=0))
    high = np.asarray(finite.max(axis=0))
    return Box(low, high, array.shape[1:], array.dtype.type)


def _discrete_action_space(name: str, array: np.ndarray) -> Space:
    used = len(np.unique(array))
    space = inference.id_space(array.min(axis=0), array.max(axis=0), used)
    if space is None:
        raise OffrlError(
            f'"{name}" takes {used} values between {array.min()} and {array.max()}, which may be ids or '
            "amounts. Pass action_space, or number the ids from 0, or give amounts as floats."
        )
    return space


def _widened(space: Space, next_obs: Any) -> Space:
    """Return `space` with room for states that appear only as successors."""
    if isinstance(space, Dict | Tuple):
        spaces.flatten(space, next_obs, "next_obs")  # names a missing part
    if isinstance(space, Dict):
        return Dict([(key, _widened(child, next_obs[key])) for key, child in space.items()])
    if isinstance(space, Tuple):
        return Tuple([_widened(child, part) for child, part in zip(space, next_obs, strict=False)])
    if not isinstance(space, Discrete):
        return space

    of_successors = _infer_space("next_obs", next_obs)
    if isinstance(of_successors, Discrete) and of_successors.n <= space.n:
        return space
    return of_successors


def _checked_columns(schema: Schema, given: dict[str, Any]) -> spaces.Columns:
    """Return the arrays as checked columns of one length. The shapes (N,) and (N, 1) stand for each other."""
    types = schema.row_types()
    columns = {name: np.atleast_1d(as_numbers(name, values)) for name, values in given.items()}
    first = next(iter(columns))
    count = len(columns[first])
    for name, values in columns.items():
        if len(values) != count:
            raise OffrlError(f'"{name}" has {len(values)} rows and "{first}" has {count}. They must be equal.')
        _, shape = types[name.removeprefix("next_")]
        if {values.shape[1:], shape} == {(), (1,)}:
            columns[name] = values.reshape(count, *shape)
    columns.setdefault("reward", np.zeros(count))
    columns.setdefault("truncated", np.zeros(count, bool))
    stored = checked(schema, columns, np.arange(count))

    rounding = Rounding(schema)
    rounding.add(columns)
    if problem := rounding.problem():
        notify(problem)
    return stored


def _assemble(schema: Schema, columns: spaces.Columns) -> tuple[spaces.Columns, spaces.Columns]:
    """Return `(rows, finals)` as a `Writer` takes them.

    Unlike a file's, these flags are taken as complete, so a jump between rows is an error and not a cut.
    """
    terminated = columns["terminated"]
    truncated = columns["truncated"].copy()
    truncated[-1:] |= ~terminated[-1:]
    goes_on = ~terminated & ~truncated

    with_successors = [name for name in schema.observed() if f"next_{name}" in columns]
    for name in with_successors:
        jumps = np.flatnonzero(differs_from_following(schema, columns, name) & goes_on)
        if jumps.size:
            raise OffrlError(
                f'Row {jumps[0]}: "next_{name}" is not the following row\'s "{name}", yet no flag ends '
                f"the episode there ({len(jumps)} such rows). Put the rows in order, or set truncated."
            )

    count = len(terminated)
    boundaries = Boundaries(
        starts=~of_previous_row(goes_on),
        terminated=terminated,
        truncated=truncated,
        has_next=np.full(count, bool(with_successors)),
        final_follows=np.zeros(count, bool),
    )
    _report_rows_without_successor(boundaries)
    return split_finals(schema, columns, np.ones(count, bool), boundaries)


def _report_rows_without_successor(boundaries: Boundaries) -> None:
    no_successor, alone = boundaries.without_successor()
    if not no_successor.any():
        return
    if no_successor.all():
        raise OffrlError(
            "No transition is left: every row is the last of a cut-off episode, and so has no successor. "
            "Pass next_obs, or set terminated where an episode truly ends."
        )
    message = (
        f"Without next_obs, the last row of each of {no_successor.sum()} cut-off episodes became its final "
        "observation, and that row's action and reward are not stored."
    )
    if alone.any():
        message += f" {alone.sum()} of them had no other row, and are left out."
    notify(message)
