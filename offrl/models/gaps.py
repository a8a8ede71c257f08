"""Finding the gaps in observations that a policy is given. One from a log takes them in any float or label."""

import numpy as np

from offrl.data.schema.encoding import LABELS, NO_LABEL
from offrl.data.schema.naming import Names
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import BadValueError, checked
from offrl.errors import notify
from offrl.nets.preprocess import features_with_gaps


class Gaps:
    """Knows where observations of `schema` may have gaps, and where the training data had them."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._in_training = features_with_gaps(schema.observation_space, schema.encoding)

    def marker(self, name: str) -> float | None:
        """Return the value that marks a gap in a column, or None if it can have none."""
        if name not in self._in_training:
            return None
        return NO_LABEL if name == LABELS and self._schema.encoding and self._schema.encoding.texts else np.nan

    def checked(self, columns: Columns, row_numbers: np.ndarray) -> Columns:
        """Do as `checked` does, but let gaps pass, and refuse a number that is too large for a model's float32."""
        gaps = self._find(columns)
        filled = {name: np.where(is_gap, 0, columns[name]) for name, is_gap in gaps.items()}
        result = checked(self._schema, columns | filled, row_numbers)
        for name, values in result.items():
            _check_fits_float32(name, values, row_numbers)
        for name, is_gap in gaps.items():
            result[name][is_gap] = self.marker(name)
        return result

    def warn_of_new(self, columns: Columns) -> None:
        """Warn if a feature has a gap that had none in training, or a label that is listed but was never in it."""
        self._warn_of_unseen(columns)
        for name, is_gap in self._find(columns).items():
            had_gaps = self._in_training[name].ravel()
            is_new = is_gap.reshape(-1, len(had_gaps)).any(axis=0) & ~had_gaps
            if is_new.any():
                feature = Names(self._schema, "obs").name(name, int(is_new.argmax()))
                notify(f'"{feature}" is missing, which it never was in training. The policy takes it as average.')

    def _warn_of_unseen(self, columns: Columns) -> None:
        texts = self._schema.encoding.texts if self._schema.encoding else []
        for place, field in enumerate(texts):
            if not (field.unseen and field.labels):
                continue
            unseen = np.intersect1d(columns[LABELS][..., place], field.unseen)
            if len(unseen):
                notify(
                    f'"{field.name}" is "{field.labels[unseen[0]]}", which the training data never had. '
                    f"The policy takes it as {'missing' if field.has_gaps else 'average'}."
                )

    def _find(self, columns: Columns) -> Columns:
        """Mark the gaps, in the columns that have any."""
        found = {}
        for name, values in columns.items():
            marker = self.marker(name)
            if marker is not None:
                found[name] = np.isnan(values) if np.isnan(marker) else values == marker
        return {name: is_gap for name, is_gap in found.items() if is_gap.any()}


def _check_fits_float32(name: str, values: np.ndarray, row_numbers: np.ndarray) -> None:
    if values.dtype != np.float64:
        return
    is_too_large = np.abs(values) > np.finfo(np.float32).max
    if is_too_large.any():
        where = np.unravel_index(is_too_large.argmax(), values.shape)
        raise BadValueError(name, int(row_numbers[where[0]]), f"is {values[where]}, which is too large")
