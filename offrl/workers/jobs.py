"""Jobs and results are the plain values that pass between a command and its workers. Nothing is pickled."""

import ast
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from offrl.envs.make import has_text_keys
from offrl.errors import OffrlError

Job: TypeAlias = dict[str, Any]
"""A job is a dict of plain values, among them the `path` that it writes."""
Result: TypeAlias = dict[str, Any]
"""A result holds what the job's function returned, or its `error`, or how its worker was `lost`."""
JobFunction: TypeAlias = Callable[[Job], Result]
"""A worker imports this function by its name, so it must be at the top level of a module."""


def to_plain(name: str, value: Any) -> Any:
    """Return the argument `name` as a worker will get it, which is as JSON gives it back."""

    def convert(part: Any) -> Any:
        if isinstance(part, os.PathLike):
            return os.fspath(part)
        if isinstance(part, np.generic):
            return part.item()
        raise OffrlError(
            f"Workers take plain values, and {name} holds a {type(part).__name__}. "
            "Name it by a path, an id, module:Id or module:function."
        )

    return json.loads(json.dumps(value, default=convert))


def encode_env_args(env_args: Mapping[str, Any]) -> str:
    """Write an environment's arguments as a Python literal, or as JSON if they are no literal.

    JSON comes second because it makes lists of tuples, and text of every key.
    """
    with suppress(SyntaxError, ValueError):
        literal = repr(dict(env_args))
        if ast.literal_eval(literal) == env_args:
            return literal

    as_json = json.dumps(to_plain("env_args", env_args))
    if not has_text_keys(env_args):
        raise OffrlError("env_args has both keys that are not text and values that are not literals. Change either.")
    return as_json


def decode_env_args(text: str) -> dict[str, Any]:
    """Read what `encode_env_args` wrote."""
    try:
        return dict(json.loads(text))
    except ValueError:
        return dict(ast.literal_eval(text))
