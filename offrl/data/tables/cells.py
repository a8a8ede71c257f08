"""What cells mean: numbers, lists of numbers, flags and labels, however they are spelled."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.schema import limits
from offrl.data.tables.batches import as_bools, is_list, is_text

MISSING = ["", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "nil", "\\n"]
TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
FLAG_WORDS = TRUTHS | dict.fromkeys(["t", "y", "x", "on", "wahr", "vrai", "ja", "oui", "sí", "verdadero"], "1")
FLAG_WORDS |= dict.fromkeys(["f", "n", "off", "falsch", "faux", "nein", "non", "falso"], "0")
FORMULA_START = r"[=+\-@\t\r]"


def _grammar(mark: str, groups: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{groups} ']\d{{3}})+)"
    return rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?%?$|^[-+]?inf(inity)?$"


_NUMBER = {".": _grammar(".", ","), ",": _grammar(",", "."), None: _grammar(".", "")}


class CellError(Exception):
    """The cell at `index` of a column has a `problem`."""

    def __init__(self, index: int, problem: str) -> None:
        self.index, self.problem = int(index), problem


def refuse(bad: np.ndarray, column: pa.Array, expected: str) -> None:
    if bad.any():
        shown = str(column[int(bad.argmax())].as_py())
        raise CellError(int(bad.argmax()), f'is "{shown[:60]}{"..." * (len(shown) > 60)}", {expected}')


def matches(array: pa.Array, pattern: str) -> np.ndarray:
    return as_bools(pc.match_substring_regex(array, pattern))


def tidy(array: pa.Array) -> pa.Array:
    """Lower case and trimmed, with null for every spelling of "missing"."""
    plain = pc.utf8_lower(pc.utf8_trim_whitespace(array))
    return pc.if_else(pc.is_in(plain, pa.array(MISSING)), None, plain)


def _bare(array: pa.Array) -> pa.Array:
    """Tidy text without what spreadsheets put around numbers."""
    array = tidy(array)
    for pattern, plain in [
        ("[\u00a0\u202f]", " "),
        ("\u2212", "-"),
        (" ?[$€£¥] ?|^'", ""),
        (r"^\((.*)\)$", r"-\1"),
        (" %", "%"),
    ]:
        array = pc.replace_substring_regex(array, pattern, plain)
    return array


def _translated(array: pa.Array, words: dict[str, str]) -> pa.Array:
    return pc.coalesce(pa.array(list(words.values())).take(pc.index_in(array, pa.array(list(words)))), array)


def _cast(array: pa.Array) -> np.ndarray | None:
    """The quick way, for cells that a program wrote."""
    try:
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def looks_numeric(sample: pa.Array) -> np.ndarray:
    if _cast(sample) is not None:
        return np.ones(len(sample), bool)
    bare = _bare(sample)
    return matches(bare, _NUMBER["."]) | matches(bare, _NUMBER[","])


def decimal_marks(sample: pa.Array) -> tuple[set[str], str | None]:
    """The marks that some number in a text column proves, and a number that would differ between the two."""
    if matches(sample, r"^-?0\.\d+$").any() and not matches(sample, ",").any():
        return {"."}, None
    bare = _bare(sample)
    point, comma = matches(bare, _NUMBER["."]), matches(bare, _NUMBER[","])
    doubtful = bare.filter(point & comma & matches(bare, "[.,]")).to_pylist()
    proved = {mark for mark, only in [(".", point & ~comma), (",", comma & ~point)] if only.any()}
    return proved, max(doubtful, key=lambda number: "," in number, default=None)


@dataclass(frozen=True)
class Numbers:
    """Reads a column of numbers, or of lists of `width` numbers. A missing value is NaN."""

    width: int | None = None
    decimal: str | None = None
    doubts_points: bool = False  # whether 1.234 might be thousands
    remedy: str = "Correct it, or pass --categorical if the column holds labels"

    @property
    def size(self) -> int:
        return self.width or 1

    def __call__(self, column: pa.Array) -> np.ndarray:
        """Rows by numbers."""
        if column.null_count == len(column):
            return np.full((len(column), self.size), np.nan)
        return self._scalars(column)[:, None] if self.width is None else self._lists(column, self.width)

    def _scalars(self, column: pa.Array) -> np.ndarray:
        if self.doubts_points and is_text(column):
            refuse(matches(column, r"^\s*-?[1-9]\d{0,2}\.\d{3}\s*$"), column, "a fraction or thousands. Pass --decimal")
        if not (is_text(column) and self.decimal == ",") and (values := _cast(column)) is not None:
            return values
        if not is_text(column):
            refuse(as_bools(column.is_valid()), column, "and the column holds single numbers. Correct it")
        bare = _translated(_bare(column), TRUTHS)
        bad = as_bools(bare.is_valid()) & ~matches(bare, _NUMBER[self.decimal])
        is_other_mark = bad.any() and looks_numeric(column.slice(bad.argmax(), 1))[0]
        remedy = "Use one decimal mark, and name it with --decimal" if is_other_mark else self.remedy
        refuse(bad, column, f"where a number must be. {remedy}")
        digits = pc.replace_substring_regex(bare, "[. '%]" if self.decimal == "," else "[, '%]", "")
        values = pc.replace_substring(digits, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)
        return np.where(matches(bare, "%"), values / 100, values)

    def _lists(self, column: pa.Array, width: int) -> np.ndarray:
        values, owners = list_items(column)
        counts = np.bincount(owners, minlength=len(column))
        refuse(
            (counts != width) & (counts != 0), column, f"and the column's other lists have {width} numbers. Correct it"
        )
        try:
            numbers = Numbers()._scalars(values)
        except CellError as error:
            raise CellError(owners[error.index], "has an item that is not a number. Give each label a column") from None
        rows = np.full((len(column), width), np.nan)
        rows[counts > 0] = numbers.reshape(-1, width)
        return rows


def list_items(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """All items of a column's lists, however nested or written out as text, and the row of each."""
    if is_text(column):
        inside = pc.replace_substring_regex(tidy(column), r"(np\.\w+|array|tensor)\(|dtype=[\w.]+|[\[\](),;]", " ")
        inside = pc.utf8_trim_whitespace(inside)
        column = pc.utf8_split_whitespace(pc.if_else(pc.equal(inside, ""), None, inside))
    owners, depth = np.arange(len(column)), 0
    while is_list(column):
        limits.within(depth := depth + 1, limits.MOST_DEPTH, "A list in the table", "levels of nesting")
        owners, column = np.repeat(owners, pc.list_value_length(column).fill_null(0).to_numpy()), column.flatten()
    return column, owners


def fits_float32(column: pa.Array) -> bool:
    kind = column.type
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return kind in (pa.float32(), pa.float16(), pa.bool_(), pa.int8(), pa.uint8(), pa.int16(), pa.null())


def flags(column: pa.Array) -> np.ndarray:
    """0, 1, or NaN where empty."""
    with suppress(pa.ArrowInvalid):  # the quick way, for true, false, 1 and 0
        column = column.cast(pa.bool_()) if is_text(column) else column
    encoded = column.dictionary_encode() if is_text(column) else None
    try:
        if encoded is None:
            values = Numbers()(column)[:, 0]
        else:
            words = pc.replace_substring(_translated(tidy(encoded.dictionary), FLAG_WORDS), ",", ".")
            known = pc.if_else(pc.match_substring_regex(words, r"^[01](\.0*)?$"), words, "2").cast(pa.float64())
            values = known.take(encoded.indices).to_numpy(zero_copy_only=False)
    except CellError as error:
        values = np.where(np.arange(len(column)) == error.index, 2, 0)
    refuse((values != 0) & (values != 1) & ~np.isnan(values), column, "where true or false must be. Correct it")
    return values


def labels(column: pa.Array) -> pa.DictionaryArray:
    """Cells as text, the same for 7, 7.0 and " 7". Empty ones are null. The dictionary may repeat an entry."""
    if is_list(column):
        refuse(as_bools(column.is_valid()), column, "where a single label must be. Correct it")
    if pa.types.is_floating(column.type):
        whole = [None if value is None or value != value else f"{value:.15g}" for value in column.unique().to_pylist()]
        column = pa.array(whole, pa.string()).take(pc.index_in(column, column.unique()))
    encoded = column.cast(pa.string()).dictionary_encode()
    names = pc.replace_substring_regex(encoded.dictionary, r'^ +"(.*)" *$', r"\1")  # quotes after a space
    names = pc.utf8_normalize(pc.utf8_trim_whitespace(names), "NFC")
    names = pc.replace_substring_regex(names, r"^(-?\d+)\.0$", r"\1")
    names = pc.replace_substring_regex(names, f"^'('*{FORMULA_START})", r"\1")  # as exported CSV guards them
    is_empty = pc.equal(names, "").take(encoded.indices)
    return pa.DictionaryArray.from_arrays(pc.if_else(is_empty, None, encoded.indices), names)


class Vocabulary:
    """Gives labels ids: the next free one for a new label, unless it is `fixed`. A missing label is NaN."""

    size = 1  # values a row

    def __init__(self, known: Iterable[str] = (), fixed: bool = False) -> None:
        self.ids, self._fixed = {label: index for index, label in enumerate(known)}, fixed

    def __call__(self, column: pa.Array) -> np.ndarray:
        encoded = labels(column)
        ids = []
        for index, label in enumerate(encoded.dictionary.to_pylist()):
            if label and label not in self.ids and (self._fixed or len(self.ids) == limits.MOST_LABELS):
                refuse(as_bools(pc.equal(encoded.indices, index)), column, self._why_no_more())
            ids.append(self.ids.setdefault(label, len(self.ids)) if label else None)
        return pa.array(ids, pa.float64()).take(encoded.indices).to_numpy(zero_copy_only=False)[:, None]

    def _why_no_more(self) -> str:
        if self._fixed:
            known = ", ".join(list(self.ids)[:8]) + ", ..." * (len(self.ids) > 8)
            return f"which the training data never had. Use one of: {known}"
        return f"one of over {limits.MOST_LABELS:,} labels. If it is an id or free text, pass --ignore for it"


def has_units(sample: pa.Array) -> bool:
    """Amounts such as "12 kg", which as labels would lose their order."""
    pattern = re.compile(r"[-+]?\d[\d.,]* ?[^\W\d_]{1,5}([/ ]\w+)?")
    distinct = sample.unique().to_pylist()
    return len(distinct) > 12 and sum(bool(pattern.fullmatch(cell.strip())) for cell in distinct) > 0.9 * len(distinct)


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two labels that are likely one, typed in two ways."""
    seen: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"[\s\x00_]|\.$", "", unicodedata.normalize("NFKC", name).casefold())
        if seen.setdefault(plain, name) != name:
            return seen[plain], name
    return None
