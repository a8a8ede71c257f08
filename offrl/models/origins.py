"""Origins for features that vary so little beside their size, as a timestamp may, that float32 would blur them.

A model that has origins subtracts them from raw values before it rounds those. So its tensors are relative to them.
"""

import numpy as np

from offrl.data.ingest.rounding import is_blurred
from offrl.data.schema.naming import Names
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.errors import notify
from offrl.models.model import Model
from offrl.models.ranges import Ranges, ranges_of
from offrl.replay.table import Table


def origins_of(table: Table) -> Columns:
    """Choose an origin for each column that needs one: a blurred feature's lowest usual value, and else 0."""
    is_wide = any(not np.can_cast(leaf.dtype, np.float32) for leaf in table.schema.observed().values())
    ranges = ranges_of(table) if is_wide else None
    return {} if ranges is None else _origins(table.schema, ranges)


def _origins(schema: Schema, ranges: Ranges) -> Columns:
    usual = ranges.usual_where_wild()
    low, high = np.where(np.isnan(usual), [ranges.low, ranges.high], usual)
    blurred = is_blurred(low, high, np.float32)
    blurred[list(ranges.seen)] = False  # ids are no amounts
    leaves = schema.observed()
    return {
        name: origin
        for name, origin in ranges.by_leaf(schema, np.where(blurred, low, 0)).items()
        if origin.any() and not np.can_cast(leaves[name].dtype, np.float32)
    }


def warn_of_rounding(model: Model, ranges: Ranges) -> None:
    """Warn of the blurred features that the model has no origin for."""
    names = Names(model.schema, "obs")
    blurred = [
        names.name(leaf, int(index))
        for leaf, origin in _origins(model.schema, ranges).items()
        for index in np.flatnonzero(origin)
        if leaf not in model.preprocess.origins()
    ]
    if blurred:
        others = f" and {len(blurred) - 1:,} more" if len(blurred) > 1 else ""
        notify(
            f'The values of "{blurred[0]}"{others} differ too little for their size, so the model, which works in '
            "float32, can hardly tell them apart. Train anew with normalize_obs, or subtract a constant in the data."
        )
