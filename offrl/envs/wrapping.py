"""Puts wrappers and a choice of observation keys on an environment."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Dict

from offrl.data.schema import spaces
from offrl.errors import OffrlError, unknown
from offrl.importing import import_named


@contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Turn whatever the environment's own code raises into a message for the user."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition(" was raised from the environment creator")[0].rstrip(".")
        raise OffrlError(f"{what}: {cause or type(error).__name__}. {remedy}.") from error


def find_wrapper(name: str) -> Callable[[gym.Env], Any]:
    """Import the class or function `module:Name`. The name must come from the caller, and never from a file."""
    module, _, attribute = name.rpartition(":")
    if not module:
        raise OffrlError(
            f'The wrapper "{name}" names no module. Write module:Name, as in gymnasium.wrappers:ClipAction.'
        )
    wrapper = getattr(import_named(module), attribute, None)
    if not callable(wrapper):
        raise OffrlError(f'{module} has no wrapper "{attribute}". Check the name after the colon.')
    return wrapper


def wrap(env: gym.Env, name: str) -> gym.Env:
    """Put the wrapper `module:Name` around `env`."""
    wrapper = find_wrapper(name)
    with explained(f"Cannot apply {name}", "To give a wrapper arguments, name a function of yours that applies it"):
        wrapped = wrapper(env)
    if not isinstance(wrapped, gym.Env):
        raise OffrlError(f"The wrapper {name} returned {type(wrapped).__name__}, not a Gymnasium environment.")
    return wrapped


def has_keys(space: gym.Space, keys: Sequence[str]) -> bool:
    """Tell whether `space` is a Dict with all these keys."""
    return isinstance(space, Dict) and set(keys) <= space.spaces.keys()


def keep_keys(env: gym.Env, keys: Sequence[str]) -> gym.Env:
    """Wrap `env` so that its observations have only these keys."""
    space = env.observation_space
    if not isinstance(space, Dict):
        raise OffrlError(f"--obs-keys picks parts of a Dict, and observations are {spaces.describe(space)}. Drop it.")
    for key in keys:
        if key not in space.spaces:
            raise unknown("observation key", key, map(str, space.spaces))
    return gym.wrappers.FilterObservation(env, list(keys))


def check_storable(space: gym.Space, name: str) -> None:
    """Refuse a Dict of observations of which only some parts hold numbers, and say how to keep those."""
    if not isinstance(space, Dict):
        return
    kept = [key for key, part in space.items() if isinstance(key, str) and _is_storable(part)]
    others = [key for key, part in space.items() if not _is_storable(part)]
    if kept and others:
        raise OffrlError(
            f'The observations of {name} have "{others[0]}" in a {type(space[others[0]]).__name__} space, which offrl '
            f"cannot store. Keep the rest with --obs-keys {shlex.quote(','.join(kept))}, "
            "or turn it into numbers with --wrapper module:Name."
        )


def _is_storable(space: gym.Space) -> bool:
    try:
        spaces.leaves(space, "obs")
    except OffrlError:
        return False
    return True
