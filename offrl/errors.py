"""How offrl tells a caller that something is wrong, or worth knowing."""

import difflib
import inspect
import re
import warnings
from collections.abc import Iterable
from typing import TypedDict

# Control codes other than tab and newline, and those that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, so that a name from a file is only ever shown."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class OffrlError(ValueError):
    """Input that offrl cannot use. The message gives the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class DivergedError(OffrlError):
    """Training produced values that no longer mean anything."""


class OffrlWarning(UserWarning):
    """Work goes on, but not quite as the caller may assume."""


class Caution(TypedDict):
    """A reason to doubt a result. Its `code` stays the same from release to release, and its words may not."""

    code: str
    message: str
    remedy: str


def in_words(caution: Caution) -> str:
    return f"{caution['message']} {caution['remedy']}"


def notify(message: str, category: type[OffrlWarning] = OffrlWarning) -> None:
    """Warn at the line that called into offrl."""
    # `warnings.warn` can skip a package's frames by itself only from Python 3.12.
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("offrl", "contextlib"):
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), category, stacklevel=level)


def unknown(kind: str, name: object, known: Iterable[str], remedy: str = "", like: str | None = None) -> OffrlError:
    """Make the error for a name that is not in `known`. It suggests the one nearest to the name, or to `like`."""
    by_lower = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(like or name).lower(), by_lower, n=1, cutoff=0.6)
    guess = f' Did you mean "{by_lower[nearest[0]]}"?' if nearest else ""
    remedy = remedy or f"Choose from: {', '.join(by_lower.values())}."
    return OffrlError(f'Unknown {kind} "{name}".{guess} {remedy}')


def missing_extra(cause: str, packages: str, extra: str) -> OffrlError:
    """Make the error for an optional dependency that is not installed."""
    return OffrlError(f"{cause}. Run `pip install {packages}`, or install offrl with its {extra} extra.")


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, or raise if it is not a whole number of at least `least`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise OffrlError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value.__index__())
