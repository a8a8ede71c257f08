"""Settings as frozen dataclasses whose fields carry their own meaning and limits."""

import json
import math
import os
import tomllib
import types
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

from offrl.errors import OffrlError, unknown

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def setting(
    default: Any,
    meaning: str,
    *,
    least: float = 0,
    most: float = math.inf,
    choices: Sequence[str] = (),
    structural: bool = False,
) -> Any:
    """Declare a setting as a dataclass field.

    A `structural` setting shapes the weights, so fine-tuning cannot change it.
    """
    limits = {"least": least, "most": most, "choices": tuple(choices)}
    return field(default=default, metadata={"meaning": meaning, "structural": structural, **limits})


@dataclass(frozen=True)
class Setting:
    """One declared setting. Its `kind` is str, bool, int, float or a tuple of ints, and with `| None` takes "auto"."""

    name: str
    kind: Any
    default: Any
    meaning: str = ""
    least: float = -math.inf
    most: float = math.inf
    choices: tuple[str, ...] = ()
    structural: bool = False

    def parse(self, value: Any) -> Any:
        """Check a value from Python, a file or the command line, and return it as the declared type."""
        kind = self.kind
        if isinstance(kind, types.UnionType):
            if value is None or value == "auto":
                return None
            kind = get_args(kind)[0]

        if kind is str:
            return self._text(value)
        if kind is bool:
            return self._boolean(value)
        if kind in (int, float):
            return self._number(kind, value)
        return self._whole_numbers(value)

    def _text(self, value: Any) -> str:
        if self.choices and value not in self.choices:
            raise unknown(self.name, value, self.choices)
        return str(value)

    def _boolean(self, value: Any) -> bool:
        word = str(value).lower()
        if word not in _BOOLEANS:
            raise OffrlError(f"{self.name} must be true or false, not {value!r}.")
        return _BOOLEANS[word]

    def _whole_numbers(self, value: Any) -> tuple[int, ...]:
        """Parse a list, or text such as 64,64 or [64, 64] or 64x64."""
        parts = value
        if not isinstance(value, list | tuple):
            parts = str(value).strip("[]()").replace(",", " ").replace("x", " ").split()
        try:
            return tuple(self._number(int, part) for part in parts)
        except OffrlError as error:
            raise OffrlError(f"{error} Separate several by commas, as in 64,64.") from None

    def _number(self, kind: type, value: Any) -> Any:
        with suppress(TypeError, ValueError):
            number = float(value)
            fits = math.isfinite(number) and self.least <= number <= self.most and not isinstance(value, bool)
            if fits and (kind is float or number.is_integer()):
                return kind(number)
        what = "a whole number" if kind is int else "a number"
        span = f"of at least {self.least:g}" if self.most == math.inf else f"from {self.least:g} to {self.most:g}"
        raise OffrlError(f"{self.name} must be {what} {span}, not {value!r}.")


def as_typed(value: Any) -> str:
    """Write a setting's value as `--set` takes it."""
    if value is None:
        return "auto"
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower()


def declared(group: type) -> dict[str, Setting]:
    """Return a dataclass's settings by name. A subclass may give a field a new default and keep its meaning."""
    kinds = get_type_hints(group)
    details: dict[str, Any] = {}
    for ancestor in reversed(group.__mro__):
        if is_dataclass(ancestor):
            details |= {f.name: f.metadata for f in fields(ancestor) if f.metadata}
    return {f.name: Setting(f.name, kinds[f.name], f.default, **details.get(f.name, {})) for f in fields(group)}


def read_config(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Read a TOML file of `name = value` lines, in UTF-8 or UTF-16. No path gives no settings."""
    if path is None:
        return {}
    try:
        content = Path(path).read_bytes()
        # TOML begins with ASCII, as JSON does, so the same test finds its encoding. charset-normalizer would refuse or
        # garble a whole file for a comment in some other encoding, which does no harm here.
        return tomllib.loads(content.decode(json.detect_encoding(content), errors="replace"))
    except OSError as error:
        raise OffrlError(f"Cannot read {path}: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise OffrlError(f'{path} is not valid TOML: {error}. Write lines such as lr = 1e-3, loss = "mse".') from error
