"""The code that makes the Gymnasium environment that a user names, and records how to make it again."""

import copy
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import VectorEnv

from offrl.data.ingest.incoming import EnvFacts
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.envs.steppers import SerialStepper, VectorStepper
from offrl.errors import OffrlError, unknown

EnvLike: TypeAlias = str | gym.Env | VectorEnv | Callable[[], gym.Env]
"""An id (or `module:Id`), an environment, or a function that makes one."""

# Arguments that do not change what a single environment does, and so are left out of its record.
UNRECORDED_ARGS = {"render_mode", "num_envs", "vectorization_mode", "vector_kwargs"}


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


class Envs(ExitStack):
    """Makes instances of one environment, and on exit closes those that it made.

    `record` says how to make the environment again, if an id and arguments can. `limit` is its time limit in steps.
    `vector` is the caller's own vector environment, if that is what was given.
    """

    def __init__(self, env: EnvLike, args: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._given = env
        self._args = dict(args or {})
        self.vector = env if isinstance(env, VectorEnv) else None
        self.record: EnvRecord | None = None
        if isinstance(env, str):
            module, _, name = env.rpartition(":")
            if module:
                import_named(module)
            self._given = _registered(name)
            self.record = _record(self._given, self._args, module or None)
        elif self._args:
            raise OffrlError("env_args go with an environment's id. Leave them out, or pass the id.")
        elif not (isinstance(env, gym.Env | VectorEnv) or callable(env)):
            raise OffrlError(f"env must be a Gymnasium environment, its id or a function, not {type(env).__name__}.")

        example = env if isinstance(env, gym.Env | VectorEnv) else self._make()
        self._unused: list[gym.Env] = []
        if isinstance(example, VectorEnv):
            self.observation_space = example.single_observation_space
            self.action_space = example.single_action_space
        else:
            self.observation_space = example.observation_space
            self.action_space = example.action_space
            self._unused.append(example)

        if not isinstance(env, str):
            self.record = _record_of(example)
        self.limit = _time_limit(example)
        self.name = self.record.id if self.record else "the environment"

    @staticmethod
    def chosen(env: EnvLike | None, args: Mapping[str, Any] | None, record: EnvRecord | None, owner: object) -> "Envs":
        """Return the caller's environment, or else the one that the file `owner` records.

        That one is only looked up in the registry: a file never gets code imported.
        """
        if isinstance(env, str) and record and env.rpartition(":")[2] == record.id:
            args = record.args | dict(args or {})
        if env is not None:
            return Envs(env, args)

        if record is None:
            raise OffrlError(f"{owner} names no environment. Pass --env." if owner else "--steps needs --env.")
        if record.id not in gym.registry:
            option = f"{record.module or 'MODULE'}:{record.id}"
            raise OffrlError(f'{owner} uses "{record.id}", which is not registered. Pass --env {option}.')
        envs = Envs(record.id, record.args | dict(args or {}))
        if envs.record:
            envs.record = replace(envs.record, module=record.module)
        return envs

    @cached_property
    def schema(self) -> Schema:
        """The spaces, and whether there are action masks, which takes a reset to find out."""
        if self.vector:
            return VectorStepper(self.vector, seed=0).schema
        if not self._unused:
            self._unused = [self._make()]
        return SerialStepper(self._unused[:1], seed=0).schema

    def take(self, count: int) -> list[gym.Env]:
        """Return instances that nothing else uses. Take all that you need before stepping any."""
        return [self._unused.pop() if self._unused else self._make() for _ in range(count)]

    def native_vector(self, count: int) -> VectorEnv | None:
        """Make the environment's own vectorised form, if it has one."""
        if not isinstance(self._given, str) or gym.spec(self._given).vector_entry_point is None:
            return None
        try:
            vector = gym.make_vec(self._given, count, "vector_entry_point", **self._args)
        except (gym.error.Error, TypeError):  # it may not take the same arguments
            return None
        self.callback(vector.close)
        # Some, such as ALE's, preprocess, and so are not the environment that was asked for.
        return vector if vector.single_observation_space == self.observation_space else None

    def _make(self) -> gym.Env:
        given = self._given
        if isinstance(given, VectorEnv):
            if self.record is None:
                raise OffrlError("This needs a single environment, not a vector one. Pass an id or a function.")
            env = gym.make(self.record.id, **self.record.args)
        elif isinstance(given, gym.Env):
            with _explained("Cannot copy the environment", "Pass a function that makes one"):
                env = copy.deepcopy(given)
        elif isinstance(given, str):
            with _explained(f"Cannot make {given}", "Check its arguments and packages"):
                env = gym.make(given, **self._args)
        else:
            env = given()
            if not isinstance(env, gym.Env):
                raise OffrlError(f"The env function returned {type(env).__name__}, not a Gymnasium environment.")
        self.callback(env.close)
        return env


def facts_about(env: EnvLike | None, args: Mapping[str, Any] | None) -> EnvFacts | None:
    """Return the spaces, time limit and record of an environment, if one is given."""
    if env is None:
        if args:
            raise OffrlError("--env-arg goes with --env. Pass that too.")
        return None
    with Envs(env, args) as envs:
        return EnvFacts(Schema(envs.observation_space, envs.action_space), envs.limit, envs.record)


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    """Turn whatever the environment's own code raises into a message for the user."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition(" was raised from the environment creator")[0].rstrip(".")
        raise OffrlError(f"{what}: {cause}. {remedy}.") from error


def _time_limit(env: gym.Env | VectorEnv) -> int | None:
    spec = env.spec
    if spec:
        return spec.max_episode_steps
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    return getattr(env, "_max_episode_steps", None)


def _registered(name: str) -> str:
    """Return the id as the registry has it. One without a version means the newest."""
    try:
        namespace, base, version = parse_env_id(name)
        if version is None:
            version = find_highest_version(namespace, base)
        name = get_env_id(namespace, base, version)
    except gym.error.Error:
        pass  # a malformed id is reported as an unknown one
    if name not in gym.registry:
        raise unknown("environment", name, gym.registry, "For one that a package registers, write module:Id.")
    return name


def _record(name: str, args: dict[str, Any], module: str | None = None) -> EnvRecord | None:
    """Return a record of an id and its arguments, or None if those cannot be saved.

    The id alone would name another environment.
    """
    try:
        saved = json.loads(json.dumps(args, allow_nan=False))
    except (TypeError, ValueError):
        return None
    return EnvRecord(name, saved, module) if has_text_keys(args) else None


def has_text_keys(value: Any) -> bool:
    """Tell whether every mapping in `value` has only text for keys. JSON silently makes text of any other key."""
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and has_text_keys(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(has_text_keys, value))
    return True


def _record_of(env: gym.Env | VectorEnv) -> EnvRecord | None:
    """Return an instance's record, or None if no id and arguments would make it again, as when it has wrappers."""
    spec = env.spec
    if spec is None or spec.id not in gym.registry or spec.additional_wrappers:
        return None
    if isinstance(env, VectorEnv) and env is not env.unwrapped:
        return None

    registered = gym.registry[spec.id]
    args = {"max_episode_steps": spec.max_episode_steps} | spec.kwargs
    defaults = {"max_episode_steps": registered.max_episode_steps} | registered.kwargs
    changed = {key for key in args if key not in defaults or repr(args[key]) != repr(defaults[key])}
    return _record(spec.id, {key: args[key] for key in sorted(changed - UNRECORDED_ARGS)})
