"""Notices cells that differ as they are written, and may become one number when they are read."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.tables.contents.batches import as_bools, is_text

CURRENCIES = "$€£¥"
_EXACT_BELOW = 2**53  # from here on, float64 rounds some whole numbers to their neighbours


class Spellings:
    """Keeps the first cell of a column of numbers that was written in each way that matters."""

    def __init__(self) -> None:
        self._examples: dict[str, str] = {}  # by a currency's sign, "%", "plain" or "long"
        self.has_truths = False  # such as true, or no

    def add(self, column: pa.Array, values: np.ndarray, *, has_signs: bool) -> None:
        """Look at cells and the `values` that they were read as. Without `has_signs`, all are known to be plain."""
        self.has_truths |= pa.types.is_boolean(column.type)
        is_signed = np.zeros(len(values), bool)
        if has_signs:
            self.has_truths |= bool(pc.any(pc.utf8_is_alpha(column)).as_py())
            for sign in f"{CURRENCIES}%":
                has_sign = as_bools(pc.match_substring(column, sign))
                self._keep(sign, column, has_sign)
                is_signed |= has_sign
        if "plain" not in self._examples:
            self._keep("plain", column, ~is_signed & (np.abs(values) > 0))  # 0 is the same in any unit

        if "long" not in self._examples and not pa.types.is_floating(column.type):
            is_long = np.abs(values) >= _EXACT_BELOW
            if is_long.any() and is_text(column):
                is_long &= as_bools(pc.match_substring_regex(column, r"^\s*['+-]?\d+\s*$"))
            self._keep("long", column, is_long)

    def _keep(self, way: str, column: pa.Array, marked: np.ndarray) -> None:
        if way not in self._examples and marked.any():
            self._examples[way] = str(column[int(marked.argmax())].as_py()).strip()

    def problems(self) -> list[str]:
        """Describe what reading has lost, and what to do about it. Each follows the column's name."""
        examples = self._examples
        problems = []
        amounts = [f'"{examples[sign]}"' for sign in CURRENCIES if sign in examples]
        if len(amounts) > 1:
            problems.append(
                f"mixes currencies, as in {' and '.join(amounts)}. The signs are ignored, so convert all to one."
            )
        if "%" in examples and "plain" in examples:
            problems.append(
                f'has both "{examples["%"]}" and "{examples["plain"]}". Only a number with a % is divided by 100, so '
                "write all in one way if the others are percentages too."
            )
        if "long" in examples:
            problems.append(
                f"has whole numbers as long as {examples['long']}, whose last digits are rounded, so that different "
                "ones may become one. If they are ids, pass --categorical or --ignore for it."
            )
        return problems
