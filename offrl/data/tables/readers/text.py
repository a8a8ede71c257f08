"""Text files, compressed or not, in the encodings that people save them in."""

import bz2
import codecs
import gzip
import io
from collections.abc import Generator
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from offrl.data.schema import limits
from offrl.errors import OffrlError

HEAD_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open}


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        return _DECOMPRESSORS.get(file.read(3), open)(path, "rb")


def encoding_of(path: Path, asked: str | None) -> str:
    if asked is not None:
        try:
            b"\0\0\0\0".decode(asked, "ignore")
        except LookupError:
            raise OffrlError(f'Unknown encoding "{asked}". Use a name such as utf-8, cp1252 or shift_jis.') from None
        return codecs.lookup(asked).name
    with open_bytes(path) as file:
        head = file.read(HEAD_BYTES)
    if len(head) == HEAD_BYTES:
        head = _whole_characters(head)
    usual = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
    found = charset_normalizer.from_bytes(head, cp_isolation=usual, threshold=1.0, preemptive_behaviour=False)
    if not (fitting := [name for name in usual if any(name in match.could_be_from_charset for match in found)]):
        raise OffrlError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. If it is text, pass --encoding.")
    wide = b"\0" in head[:4]
    return codecs.lookup(next((name for name in fitting if wide == ("16" in name)), fitting[0])).name


def _whole_characters(head: bytes) -> bytes:
    """Up to the last pair of ASCII bytes, which ends a character in UTF-8 and in UTF-16 alike."""
    ends = range(len(head), 0, -2)
    return head[: next((end for end in ends if head[end - 2 : end].isascii()), len(head))]


def lines(path: Path, encoding: str) -> Generator[str]:
    """Without a byte-order mark."""
    with io.TextIOWrapper(open_bytes(path), encoding, newline="") as file:
        while line := file.readline(limits.MOST_LINE_BYTES + 1):
            if len(line) > limits.MOST_LINE_BYTES:
                raise OffrlError(
                    f"{path} has a line of over {limits.MOST_LINE_BYTES:,} characters. Write a row a line."
                )
            yield line.removeprefix("\ufeff")
