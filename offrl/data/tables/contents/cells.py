"""What cells mean: numbers, lists of numbers, flags and labels, however they are spelled."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.schema import limits
from offrl.data.tables.contents.batches import as_bools, is_list, is_text
from offrl.data.tables.contents.spellings import CURRENCIES, Spellings
from offrl.data.tables.contents.values import TRUE_FRACTION, composed, problem_of

MISSING = ["", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "nil", "\\n"]
TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}  # in any column of numbers
FLAG_WORDS = (
    TRUTHS
    | dict.fromkeys(["t", "y", "x", "on", "wahr", "vrai", "ja", "oui", "sí", "verdadero"], "1")
    | dict.fromkeys(["f", "n", "off", "falsch", "faux", "nein", "non", "falso"], "0")
)
FORMULA_START = r"[=+\-@\t\r]"  # a spreadsheet evaluates a cell that begins with one of these

_NOT_A_FLAG = 2  # stands for any cell that is neither true nor false
_MOST_SHOWN_LETTERS = 60
_FEW_LABELS = 12  # so few amounts with units may well be meant as labels


def _number_pattern(decimal_mark: str, thousands_mark: str) -> str:
    """Return the pattern of a number or percentage. Spaces and apostrophes may always set off thousands."""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands_mark} ']\d{{3}})+)"
    return rf"^[-+]?({whole}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(e[-+]?\d+)?%?$|^[-+]?inf(inity)?$"


# By decimal mark, which is None if no cell has shown it.
_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", "."), None: _number_pattern(".", "")}
_FRACTION_OR_THOUSANDS = r"^\s*-?[1-9]\d{0,2}\.\d{3}\s*$"
_NUMBER_FORMATTING = [  # patterns, and what replaces each
    ("[\u00a0\u202f]", " "),  # no-break spaces
    ("\u2212", "-"),  # the minus sign
    (f" ?[{CURRENCIES}] ?|^'", ""),
    (r"^\((.*)\)$", r"-\1"),  # an accountant's negative number
    (" %", "%"),
]
_ROUNDED_ID = r"^\s*\d[.,]\d+[eE]\+(1[1-9]|[2-9]\d)\s*$"  # as Excel and pandas write a long one: 1.23457E+17
_LOST_DIGITS = "an id that has lost digits as a floating-point number. Write the column again, as text or integers"
_TOO_MANY_LABELS = f"one of over {limits.MOST_LABELS:,} labels. If it is an id or free text, pass --ignore for it"
_LIST_PUNCTUATION = r"(np\.\w+|array|tensor)\(|dtype=[\w.]+|[\[\](),;]"


class CellError(Exception):
    """The cell at `index` of a column has a `problem`."""

    def __init__(self, index: int, problem: str) -> None:
        self.index = int(index)
        self.problem = problem


def refuse(bad: np.ndarray, column: pa.Array, expected: str) -> None:
    """Raise a `CellError` for the first `bad` cell, if there is one. It quotes the cell, and then says `expected`."""
    if not bad.any():
        return
    index = int(bad.argmax())
    shown = str(column[index].as_py())
    if len(shown) > _MOST_SHOWN_LETTERS:
        shown = shown[:_MOST_SHOWN_LETTERS] + "..."
    raise CellError(index, f'is "{shown}", {expected}')


def refuse_unusable(column: pa.Array) -> None:
    """Raise a `CellError` if a reader has found that the whole column must not be used."""
    if problem := problem_of(column):
        raise CellError(0, problem)


def matches(array: pa.Array, pattern: str) -> np.ndarray:
    """Mark the cells in which a regular expression is found."""
    return as_bools(pc.match_substring_regex(array, pattern))


def tidy(array: pa.Array) -> pa.Array:
    """Return text in lower case and trimmed, with null for every spelling of "missing"."""
    plain = pc.utf8_lower(pc.utf8_trim_whitespace(array))
    return pc.if_else(pc.is_in(plain, pa.array(MISSING)), None, plain)


def _bare(array: pa.Array) -> pa.Array:
    """Return tidy text without what spreadsheets put around numbers."""
    array = tidy(array)
    for pattern, plain in _NUMBER_FORMATTING:
        array = pc.replace_substring_regex(array, pattern, plain)
    return array


def _translated(array: pa.Array, words: dict[str, str]) -> pa.Array:
    """Replace the cells that are keys of `words` by their values."""
    places = pc.index_in(array, pa.array(list(words)))
    return pc.coalesce(pa.array(list(words.values())).take(places), array)


def _cast(array: pa.Array) -> np.ndarray | None:
    """Read numbers the quick way, which works for cells that a program wrote. Return None if it does not."""
    try:
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def looks_numeric(sample: pa.Array) -> np.ndarray:
    """Mark the cells that are numbers with either decimal mark."""
    if _cast(sample) is not None:
        return np.ones(len(sample), bool)
    bare = _bare(sample)
    return matches(bare, _NUMBER["."]) | matches(bare, _NUMBER[","])


def decimal_marks(sample: pa.Array) -> tuple[set[str], str | None]:
    """Return the marks that some number in a text column proves, and a number that would differ between the two."""
    if matches(sample, r"^-?0\.\d+$").any() and not matches(sample, ",").any():
        return {"."}, None
    bare = _bare(sample)
    fits_point = matches(bare, _NUMBER["."])
    fits_comma = matches(bare, _NUMBER[","])

    proved = set()
    if (fits_point & ~fits_comma).any():
        proved.add(".")
    if (fits_comma & ~fits_point).any():
        proved.add(",")
    doubtful = bare.filter(fits_point & fits_comma & matches(bare, "[.,]")).to_pylist()
    return proved, max(doubtful, key=lambda number: "," in number, default=None)


@dataclass(frozen=True)
class Numbers:
    """Reads a column of numbers, or of lists of `width` numbers. A missing value is NaN."""

    width: int | None = None
    decimal: str | None = None
    point_is_ambiguous: bool = False  # whether 1.234 might be thousands
    spellings: Spellings = field(default_factory=Spellings, compare=False)  # of the cells so far
    remedy: str = "Correct it, or pass --categorical if the column holds labels"
    remedy_for_other_mark: str = "Use one decimal mark, and name it with --decimal"

    @property
    def size(self) -> int:
        return self.width or 1

    def __call__(self, column: pa.Array) -> np.ndarray:
        """Return a matrix of shape (rows, size)."""
        refuse_unusable(column)
        if column.null_count == len(column):
            return np.full((len(column), self.size), np.nan)
        return self._scalars(column)[:, None] if self.width is None else self._lists(column, self.width)

    def _scalars(self, column: pa.Array) -> np.ndarray:
        if self.point_is_ambiguous and is_text(column):
            refuse(matches(column, _FRACTION_OR_THOUSANDS), column, "a fraction or thousands. Pass --decimal")
        has_decimal_commas = is_text(column) and self.decimal == ","
        if not has_decimal_commas and (values := _cast(column)) is not None:
            self.spellings.add(column, values, has_signs=False)
            return values
        if not is_text(column):
            refuse(as_bools(column.is_valid()), column, "and the column holds single numbers. Correct it")

        bare = _translated(_bare(column), TRUTHS)
        bad = as_bools(bare.is_valid()) & ~matches(bare, _NUMBER[self.decimal])
        if bad.any():
            has_other_mark = looks_numeric(column.slice(bad.argmax(), 1))[0]
            remedy = self.remedy_for_other_mark if has_other_mark else self.remedy
            refuse(bad, column, f"where a number must be. {remedy}")

        digits = pc.replace_substring_regex(bare, "[. '%]" if self.decimal == "," else "[, '%]", "")
        values = pc.replace_substring(digits, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)
        self.spellings.add(column, values, has_signs=True)
        return np.where(matches(bare, "%"), values / 100, values)

    def _lists(self, column: pa.Array, width: int) -> np.ndarray:
        items, item_rows = list_items(column)
        counts = np.bincount(item_rows, minlength=len(column))
        has_other_width = (counts != width) & (counts != 0)
        refuse(has_other_width, column, f"and the column's other lists have {width} numbers. Correct it")
        try:
            numbers = Numbers(spellings=self.spellings)._scalars(items)
        except CellError as error:
            problem = "has an item that is not a number. Give each label a column"
            raise CellError(item_rows[error.index], problem) from None

        rows = np.full((len(column), width), np.nan)
        rows[counts > 0] = numbers.reshape(-1, width)
        return rows


def list_items(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return all items of a column's lists, however nested or written out as text, and the row of each."""
    if is_text(column):
        inside = pc.replace_substring_regex(tidy(column), _LIST_PUNCTUATION, " ")
        inside = pc.utf8_trim_whitespace(inside)
        column = pc.utf8_split_whitespace(pc.if_else(pc.equal(inside, ""), None, inside))

    item_rows = np.arange(len(column))
    depth = 0
    while is_list(column):
        depth += 1
        limits.within(depth, limits.MOST_DEPTH, "A list in the table", "levels of nesting")
        item_rows = np.repeat(item_rows, pc.list_value_length(column).fill_null(0).to_numpy())
        column = column.flatten()
    return column, item_rows


def fits_float32(column: pa.Array) -> bool:
    """Say whether float32 holds every value of a column's type, or of its lists' items, exactly."""
    kind = column.type
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return kind in (pa.float32(), pa.float16(), pa.bool_(), pa.int8(), pa.uint8(), pa.int16(), pa.null())


def flags(column: pa.Array) -> np.ndarray:
    """Read a column of true and false as 1 and 0, with NaN where it is empty."""
    refuse_unusable(column)
    if is_text(column):
        with suppress(pa.ArrowInvalid):  # the quick way, for true, false, 1 and 0
            column = column.cast(pa.bool_())

    if is_text(column):
        encoded = column.dictionary_encode()
        words = pc.replace_substring(_translated(tidy(encoded.dictionary), FLAG_WORDS), ",", ".")
        known = pc.if_else(pc.match_substring_regex(words, r"^[01](\.0*)?$"), words, str(_NOT_A_FLAG))
        values = known.cast(pa.float64()).take(encoded.indices).to_numpy(zero_copy_only=False)
    else:
        try:
            values = Numbers()(column)[:, 0]
        except CellError as error:
            values = np.where(np.arange(len(column)) == error.index, _NOT_A_FLAG, 0)

    refuse((values != 0) & (values != 1) & ~np.isnan(values), column, "where true or false must be. Correct it")
    return values


def labels(column: pa.Array) -> pa.DictionaryArray:
    """Read cells as text, the same for 7, 7.0 and " 7". Empty ones are null. The dictionary may repeat an entry."""
    refuse_unusable(column)
    if is_list(column):
        refuse(as_bools(column.is_valid()), column, "where a single label must be. Correct it")
    if pa.types.is_floating(column.type):
        column = _float_labels(column)

    encoded = column.cast(pa.string()).dictionary_encode()
    if pc.all(pc.ascii_is_decimal(encoded.dictionary)).as_py():  # the usual ids, which have no other spelling
        return encoded
    names = pc.utf8_rtrim(encoded.dictionary, "\0")  # with which some programs pad a cell or end a file
    if matches(names, f"{_ROUNDED_ID}|{TRUE_FRACTION}").any():
        refuse(matches(encoded.dictionary_decode(), _ROUNDED_ID), column, _LOST_DIGITS)
        is_fraction = matches(names, TRUE_FRACTION)
        names = pc.replace_with_mask(names, is_fraction, _float_labels(names.filter(is_fraction).cast(pa.float64())))
    names = pc.replace_substring_regex(names, r'^ +"(.*)" *$', r"\1")  # quotes after a space
    names = pc.utf8_trim_whitespace(names)
    if pc.any(pc.invert(pc.string_is_ascii(names))).as_py():  # Arrow's own normalising composes only from version 25
        names = pa.array([composed(name) for name in names.to_pylist()], pa.string())
    names = pc.replace_substring_regex(names, r"^(-?\d+)\.0$", r"\1")
    names = pc.replace_substring_regex(names, f"^'('*{FORMULA_START})", r"\1")  # as exported CSV guards them
    is_empty = pc.equal(names, "").take(encoded.indices)
    return pa.DictionaryArray.from_arrays(pc.if_else(is_empty, None, encoded.indices), names)


def _float_labels(column: pa.Array) -> pa.Array:
    """Write floats as labels, whole ones with every digit. One too large to differ from its neighbour is refused."""
    values = column.to_numpy(zero_copy_only=False)
    exact_below = 2 ** (np.finfo(values.dtype).nmant + 1)
    refuse(np.isfinite(values) & (np.abs(values) >= exact_below), column, _LOST_DIGITS)

    distinct, places = np.unique(values, return_inverse=True)
    texts = [str(int(value)) if value.is_integer() else f"{value:.15g}" for value in distinct.tolist()]
    return pa.array(texts, pa.string(), mask=np.isnan(distinct)).take(places)


class Vocabulary:
    """Gives labels ids: the next free one for a new label. A missing label is NaN."""

    size = 1  # values a row

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}

    def __call__(self, column: pa.Array) -> np.ndarray:
        """Return a matrix of shape (rows, 1)."""
        encoded = labels(column)
        ids = []
        for index, label in enumerate(encoded.dictionary.to_pylist()):
            if label and label not in self.ids:
                if len(self.ids) == limits.MOST_LABELS:
                    refuse(as_bools(pc.equal(encoded.indices, index)), column, _TOO_MANY_LABELS)
                self.ids[label] = len(self.ids)
            ids.append(self.ids[label] if label else None)
        return pa.array(ids, pa.float64()).take(encoded.indices).to_numpy(zero_copy_only=False)[:, None]


def has_units(sample: pa.Array) -> bool:
    """Say whether nearly all cells are amounts such as "12 kg", which as labels would lose their order."""
    pattern = re.compile(r"[-+]?\d[\d.,]* ?[^\W\d_]{1,5}([/ ]\w+)?")
    distinct = sample.unique().to_pylist()
    amounts = sum(bool(pattern.fullmatch(cell.strip())) for cell in distinct)
    return len(distinct) > _FEW_LABELS and amounts > 0.9 * len(distinct)


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Find two labels that are likely one, typed in two ways."""
    seen: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"[\s\x00_]|\.$", "", unicodedata.normalize("NFKC", name).casefold())
        if seen.get(plain, name) != name:
            return seen[plain], name
        seen[plain] = name
    return None
