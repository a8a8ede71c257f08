"""Text files, compressed or not, in the encodings that people save them in."""

import bz2
import codecs
import gzip
import io
from collections.abc import Generator
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.errors import OffrlError

HEAD_BYTES = 1 << 20  # that the encoding is chosen from
# In order of preference, with the names that messages use. The last is UTF-16 without a byte-order mark.
_ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "cp1252": "Windows-1252", "utf_16_le": "UTF-16"}
# By a file's first bytes. Arrow, pandas and fsspec go by its name, and so miss a compressed log.csv.
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open}


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading, and decompress it if it is gzip or bzip2."""
    with path.open("rb") as file:
        signature = file.read(3)
    return _DECOMPRESSORS.get(signature, open)(path, "rb")


def encoding_of(path: Path, reading: Reading) -> str:
    """Return the codec that the caller named, or else the one that fits the file, with a note unless it is UTF-8."""
    if reading.options.encoding is not None:
        return _named_codec(reading.options.encoding)

    # A table is far messier than the prose that the default threshold is for. And `best()` would take some valid
    # UTF-8 for Windows-1252, so our order decides among the encodings that fit.
    matches = charset_normalizer.from_bytes(
        _head(path), cp_isolation=list(_ENCODINGS), threshold=1.0, preemptive_behaviour=False
    )
    fitting = [name for match in matches for name in match.could_be_from_charset]
    if not fitting:
        raise OffrlError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. If it is text, pass --encoding.")

    encoding = min(fitting, key=list(_ENCODINGS).index)
    if encoding != "utf_8":
        reading.notes.add(f"The text was read as {_ENCODINGS[encoding]}. If letters look wrong, pass --encoding.")
    return codecs.lookup(encoding).name


def _named_codec(name: str) -> str:
    try:
        b"\0\0\0\0".decode(name, "ignore")  # unlike `lookup`, this refuses codecs that are not for text, such as hex
    except LookupError:
        raise OffrlError(f'Unknown encoding "{name}". Use a name such as utf-8, cp1252 or shift_jis.') from None
    return codecs.lookup(name).name


def _head(path: Path) -> bytes:
    """Read a file's first bytes, and do not stop within a character."""
    with open_bytes(path) as file:
        head = file.read(HEAD_BYTES)
    if len(head) == HEAD_BYTES:
        for end in range(len(head), 0, -2):
            if head[end - 2 : end].isascii():  # such a pair ends a character in UTF-8 and in UTF-16 alike
                return head[:end]
    return head


def lines(path: Path, encoding: str) -> Generator[str]:
    """Yield a file's lines, with their endings and without a byte-order mark."""
    with io.TextIOWrapper(open_bytes(path), encoding, newline="") as file:
        while line := file.readline(limits.MOST_LINE_BYTES + 1):
            if len(line) > limits.MOST_LINE_BYTES:
                raise OffrlError(
                    f"{path} has a line of over {limits.MOST_LINE_BYTES:,} characters. Write a row a line."
                )
            yield line.removeprefix("\ufeff")
