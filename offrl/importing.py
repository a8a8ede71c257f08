"""Imports the code that a caller names. A name must never come from a dataset, a record or another such file."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from offrl.errors import OffrlError


def import_named(module: str) -> ModuleType:
    """Import a module that the caller named, looking in the current folder too, as `python -m` does."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        if module.endswith(".py"):
            name = os.path.basename(module).removesuffix(".py")
            raise OffrlError(
                f'"{module}" is a file name. Drop the .py: write "{name}", and run from its folder.'
            ) from None
        raise OffrlError(f'Cannot import "{module}": {error}. Install it, or run from its folder.') from error


def import_file(path: Path) -> ModuleType:
    """Import a Python file under its own name. It can import its neighbours, as it could if run as a script."""
    if not path.is_file():
        raise OffrlError(f"Cannot import {path}: there is no such file. Check the path before the colon.")
    path = path.resolve()
    if not path.stem.isidentifier():
        raise OffrlError(f"Cannot import {path}. Rename it with only letters, digits and underscores.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    found = importlib.util.find_spec(path.stem)
    if found and not (found.origin and Path(found.origin).resolve() == path):
        raise OffrlError(f'Cannot import {path}, because "{path.stem}" is the name of another module. Rename the file.')
    return import_named(path.stem)
