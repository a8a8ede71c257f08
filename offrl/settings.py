"""Settings as frozen dataclasses whose fields carry their own meaning and limits."""

import math
import os
import tomllib
import types
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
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
    """Declare a field. A `structural` setting shapes the weights, so fine-tuning cannot change it."""
    limits = {"least": least, "most": most, "choices": tuple(choices)}
    return field(default=default, metadata={"meaning": meaning, "structural": structural, **limits})


@dataclass(frozen=True)
class Setting:
    name: str
    kind: Any
    default: Any
    meaning: str = ""
    least: float = -math.inf
    most: float = math.inf
    choices: tuple[str, ...] = ()
    structural: bool = False

    def parse(self, value: Any) -> Any:
        """A value from Python, a file or the command line, as the declared type."""
        kind = self.kind
        if isinstance(kind, types.UnionType):
            if value is None or value == "auto":
                return None
            kind = get_args(kind)[0]
        if kind is str:
            if self.choices and value not in self.choices:
                raise unknown(self.name, value, self.choices)
            return str(value)
        if kind is bool:
            if str(value).lower() not in _BOOLEANS:
                raise OffrlError(f"{self.name} must be true or false, not {value!r}.")
            return _BOOLEANS[str(value).lower()]
        if kind in (int, float):
            return self._number(kind, value)
        parts = (
            value
            if isinstance(value, list | tuple)
            else str(value).strip("[]()").replace(",", " ").replace("x", " ").split()
        )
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


def declared(group: type) -> dict[str, Setting]:
    """A dataclass's settings. A subclass may give a field a new default and keep its meaning."""
    kinds = get_type_hints(group)
    details: dict[str, Any] = {}
    for ancestor in reversed(group.__mro__):
        details |= {name: f.metadata for name, f in getattr(ancestor, "__dataclass_fields__", {}).items() if f.metadata}
    return {f.name: Setting(f.name, kinds[f.name], f.default, **details.get(f.name, {})) for f in fields(group)}


def read_config(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    """A TOML file of `name = value` lines."""
    if path is None:
        return {}
    try:
        content = Path(path).read_bytes()
        is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        return tomllib.loads(content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace"))
    except OSError as error:
        raise OffrlError(f"Cannot read {path}: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise OffrlError(f'{path} is not valid TOML: {error}. Write lines such as lr = 1e-3, loss = "mse".') from error
