"""The code that makes the Gymnasium environment that a user names, and records how to make it again."""

import copy
import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import VectorEnv

from offrl.data.ingest.incoming import EnvFacts
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.envs.choice import EnvChoice, EnvLike
from offrl.envs.steppers import SerialStepper, VectorStepper
from offrl.envs.wrapping import check_storable, explained, find_wrapper, has_keys, keep_keys, wrap
from offrl.errors import OffrlError, unknown
from offrl.importing import import_named

# Arguments that do not change what a single environment does, and so are left out of its record.
UNRECORDED_ARGS = {"render_mode", "num_envs", "vectorization_mode", "vector_kwargs"}


class Envs(ExitStack):
    """Makes instances of one environment, and on exit closes those that it made.

    `record` says how to make the environment again, if names and arguments can. `limit` is its time limit in steps.
    `vector` is the caller's own vector environment, if that is what was given.
    """

    def __init__(self, choice: EnvChoice) -> None:
        super().__init__()
        env = choice.env
        self._args = choice.args
        self._wrappers = choice.wrappers or ()
        self._obs_keys = choice.obs_keys or ()
        self.vector = env if isinstance(env, VectorEnv) else None
        self.record: EnvRecord | None = None
        for wrapper in self._wrappers:
            find_wrapper(wrapper)  # its package may register the id too
        if isinstance(env, str):
            module, _, name = env.rpartition(":")
            if module:
                import_named(module)
            env = _registered(name)
            self.record = _record(env, self._args, module or None)
        elif self._args:
            raise OffrlError("env_args go with an environment's id. Leave them out, or pass the id.")
        elif not (isinstance(env, gym.Env | VectorEnv) or callable(env)):
            raise OffrlError(f"env must be a Gymnasium environment, its id or a function, not {type(env).__name__}.")
        self._given: EnvLike = env

        example = env if isinstance(env, gym.Env | VectorEnv) else self._make_bare()
        if not isinstance(env, str):
            self.record = _record_of(example)
        self._unused: list[gym.Env] = []
        if isinstance(example, VectorEnv):
            if self._wrappers or self._obs_keys:
                raise OffrlError("wrappers and obs_keys go on a single environment. Pass an id or a function.")
            self.observation_space = example.single_observation_space
            self.action_space = example.single_action_space
        else:
            example = self._wrapped(example)
            if choice.obs_keys is None and has_keys(example.observation_space, choice.recorded_keys):
                self._obs_keys = choice.recorded_keys
            example = self._filtered(example)
            if not isinstance(env, gym.Env):
                self.callback(example.close)
            self.observation_space = example.observation_space
            self.action_space = example.action_space
            self._unused.append(example)

        self.limit = _time_limit(example)
        self.name = "the environment"
        if self.record:
            self.record = replace(self.record, wrappers=self._wrappers, obs_keys=self._obs_keys)
            self.name = f"the wrapped {self.record.id}" if self._wrappers else self.record.id
        check_storable(self.observation_space, self.name)

    @staticmethod
    def chosen(choice: EnvChoice, record: EnvRecord | None, owner: object) -> "Envs":
        """Return the caller's environment, with what they left out as the file `owner` records it."""
        envs = Envs(choice.completed(record, owner))
        if choice.env is None and record and envs.record:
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
        """Make the environment's own vectorised form, if it has one. That cannot take wrappers."""
        if self._wrappers or self._obs_keys:
            return None
        if not isinstance(self._given, str) or gym.spec(self._given).vector_entry_point is None:
            return None
        try:
            vector = gym.make_vec(self._given, count, "vector_entry_point", **self._args)
        except (gym.error.Error, TypeError):  # it may not take the same arguments
            return None
        self.callback(vector.close)
        return vector if _has_spaces(vector, self.observation_space, self.action_space) else None

    def _make(self) -> gym.Env:
        env = self._filtered(self._wrapped(self._make_bare()))
        self.callback(env.close)
        return env

    def _wrapped(self, env: gym.Env) -> gym.Env:
        for name in self._wrappers:
            env = wrap(env, name)
        return env

    def _filtered(self, env: gym.Env) -> gym.Env:
        return keep_keys(env, self._obs_keys) if self._obs_keys else env

    def _make_bare(self) -> gym.Env:
        given = self._given
        if isinstance(given, VectorEnv):
            if self.record is None:
                raise OffrlError("This needs a single environment, not a vector one. Pass an id or a function.")
            env = gym.make(self.record.id, **self.record.args)
        elif isinstance(given, gym.Env):
            with explained("Cannot copy the environment", "Pass a function that makes one"):
                env = copy.deepcopy(given)
        elif isinstance(given, str):
            with explained(f"Cannot make {given}", "Check its arguments and packages"):
                env = gym.make(given, **self._args)
        else:
            env = given()
            if not isinstance(env, gym.Env):
                raise OffrlError(f"The env function returned {type(env).__name__}, not a Gymnasium environment.")
        return env


def facts_about(choice: EnvChoice) -> EnvFacts | None:
    """Return the spaces, time limit and record of an environment, if one is given."""
    if choice.env is None:
        given = {"--env-arg": choice.args, "--wrapper": choice.wrappers, "--obs-keys": choice.obs_keys}
        for option, value in given.items():
            if value:
                raise OffrlError(f"{option} goes with --env. Pass that too.")
        return None
    with Envs(choice) as envs:
        return EnvFacts(Schema(envs.observation_space, envs.action_space), envs.limit, envs.record)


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
    record = _record(spec.id, {key: args[key] for key in sorted(changed - UNRECORDED_ARGS)})
    if record and isinstance(env, VectorEnv) and spec.kwargs.get("vectorization_mode") == "vector_entry_point":
        return record if _makes_single_form(record, env) else None
    return record


def _makes_single_form(record: EnvRecord, vector: VectorEnv) -> bool:
    """Tell whether a record makes the environment that a native vector one has in each lane."""
    try:
        single = gym.make(record.id, **record.args)
    except (gym.error.Error, TypeError):  # it may have no single form, or one that takes other arguments
        return False
    single.close()
    return _has_spaces(vector, single.observation_space, single.action_space)


def _has_spaces(vector: VectorEnv, observation_space: gym.Space, action_space: gym.Space) -> bool:
    """Tell whether each lane has these spaces. Some native ones, such as ALE's, preprocess, and so have others."""
    return vector.single_observation_space == observation_space and vector.single_action_space == action_space
