"""What a caller says about an environment, and how a run's or a store's record fills in the rest."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.vector import VectorEnv

from offrl.data.schema.schema import EnvRecord
from offrl.envs.wrapping import find_wrapper
from offrl.errors import OffrlError, notify

EnvLike: TypeAlias = str | gym.Env | VectorEnv | Callable[[], gym.Env]
"""An id (or `module:Id`), an environment, or a function that makes one."""
Names: TypeAlias = str | Iterable[str]
"""Several names, or one text of names separated by commas."""

NO_WRAPPERS = "none"


@dataclass(frozen=True)
class EnvChoice:
    """An environment as a caller describes it. What is None is left to a record."""

    env: EnvLike | None
    args: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[str, ...] | None = None
    obs_keys: tuple[str, ...] | None = None
    recorded_keys: tuple[str, ...] = ()  # stand in for `obs_keys` if the observations have them all

    @staticmethod
    def of(
        env: EnvLike | None,
        env_args: Mapping[str, Any] | None = None,
        wrappers: Names | None = None,
        obs_keys: Names | None = None,
    ) -> "EnvChoice":
        """Check and bundle the arguments that the public functions have for an environment."""
        names = _names("wrappers", wrappers, "module:Name")
        keys = _names("obs_keys", obs_keys, "image")
        return EnvChoice(
            env,
            dict(env_args or {}),
            () if names == (NO_WRAPPERS,) else names,
            None if keys is None else tuple(sorted(set(keys))),
        )

    @property
    def is_explicit(self) -> bool:
        """Whether the caller named an environment or its wrapping, and so counts on having one."""
        return self.env is not None or self.wrappers is not None or self.obs_keys is not None

    def completed(self, record: EnvRecord | None, owner: object) -> "EnvChoice":
        """Fill in what the caller left out from the record in the file `owner`.

        A file never gets code imported: its id is only looked up in the registry, and its wrappers must be named again.
        """
        if record is None:
            if self.env is None:
                raise OffrlError(f"{owner} names no environment. Pass --env." if owner else "--steps needs --env.")
            return self

        choice = replace(self, recorded_keys=record.obs_keys)
        if not (self.env is None or isinstance(self.env, str)):
            return choice  # the caller's code made it, and wrapped it as it saw fit
        self._check_named_again(record, owner)
        if self.env is None or self.env.rpartition(":")[2] == record.id:
            return replace(choice, env=record.id if self.env is None else self.env, args=record.args | self.args)
        return choice

    def _check_named_again(self, record: EnvRecord, owner: object) -> None:
        """Refuse to go without code that only the record names, and say all that the caller has to pass."""
        for name in self.wrappers or ():
            find_wrapper(name)  # its package may register the id too
        wrappers = record.wrappers if self.wrappers is None else ()
        if self.env is None and record.id not in gym.registry:
            options = options_for(replace(record, wrappers=wrappers))
            raise OffrlError(f'{owner} uses "{record.id}", which is not registered. Pass {shlex.join(options)}.')
        if wrappers:
            raise OffrlError(
                f"{owner} was made with wrappers, which are imported only if you name them. "
                f"Pass {shlex.join(wrapper_options(wrappers))}. To do without, pass --wrapper {NO_WRAPPERS}."
            )
        if self.wrappers and record.wrappers and self.wrappers != record.wrappers:
            notify(f"{owner} was made with other wrappers: {shlex.join(wrapper_options(record.wrappers))}.")


def options_for(record: EnvRecord) -> list[str]:
    """Return the words that a command needs in order to make a record's environment in this process."""
    options = [] if record.id in gym.registry else ["--env", f"{record.module or 'MODULE'}:{record.id}"]
    return options + wrapper_options(record.wrappers)


def wrapper_options(names: Iterable[str]) -> list[str]:
    """Return the words of a command that name these wrappers."""
    return [word for name in names for word in ("--wrapper", name)]


def _names(argument: str, given: Names | None, example: str) -> tuple[str, ...] | None:
    if given is None:
        return None
    if isinstance(given, str):
        return tuple(name.strip() for name in given.split(","))
    names = tuple(given) if isinstance(given, Iterable) else (given,)
    for name in names:
        if not isinstance(name, str):
            raise OffrlError(f'{argument} takes names, such as "{example}", and not {name!r}.')
    return names
