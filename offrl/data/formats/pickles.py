"""Recognises pickles by their names, only to say why offrl does not read them."""

from pathlib import Path
from typing import NoReturn

from offrl.data.ingest.incoming import Reading
from offrl.errors import OffrlError

_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")


def matches(path: Path) -> bool:
    is_gzipped = path.suffix == ".gz" and path.stem.endswith(_SUFFIXES)
    return path.is_file() and (path.suffix.lower() in _SUFFIXES or is_gzipped)


def refuse(path: Path, reading: Reading) -> NoReturn:
    raise OffrlError(
        f"{path} is a pickle, which can run any code, so offrl never loads it. If you trust it, load it yourself "
        "and pass its arrays to `offrl.from_arrays` or `numpy.savez`."
    )
