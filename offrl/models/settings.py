"""All of a run's settings under one set of names, from defaults, files and the caller."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from offrl.errors import OffrlError, unknown
from offrl.learners.learner import LearnerSettings
from offrl.learners.registry import ALGORITHMS, AlgoLike, Algorithm, find_algorithm
from offrl.replay.samplers import SAMPLERS, Sampling
from offrl.settings import Setting, declared, read_config, setting

OTHER_NAMES = {  # as other libraries call them
    "learning_rate": "lr",
    "actor_learning_rate": "actor_lr",
    "discount": "gamma",
    "net_arch": "hidden",
    "learning_starts": "warmup",
    "max_grad_norm": "clip_grad_norm",
}


@dataclass(frozen=True)
class ReplaySettings:
    n_step: int = setting(1, "Steps of reward in a target.", least=1)
    sampler: str = setting("uniform", "How rows are drawn. Offline, the default is shuffle.", choices=tuple(SAMPLERS))
    priority_alpha: float = setting(0.6, "How strongly prioritized sampling favours large errors.", most=1)
    priority_beta: float = setting(0.4, "First exponent of the importance weights; it rises to 1.", most=1)
    buffer_size: int = setting(1_000_000, "Most online transitions to keep.", least=1)
    warmup: int = setting(1000, "Random steps before the first update, when starting from nothing.")
    updates_per_step: float = setting(1.0, "Updates for each environment step; any ratio.")
    train_every: int = setting(1, "Steps to take before running the updates that they earn.", least=1)

    def sampling(self, key: int, updates: int) -> Sampling:
        """The sampler that these settings ask for, in a phase of so many `updates`."""
        return Sampling(self.sampler, key, self.priority_alpha, self.priority_beta, max(updates, 1))


@dataclass(frozen=True)
class RolloutSettings:
    num_envs: int = setting(8, "Environments to step together.", least=1)
    rollout_steps: int = setting(128, "Steps of each environment between rounds of learning.", least=1)
    rollout_epochs: int = setting(10, "Passes over a rollout.", least=1)


@dataclass(frozen=True)
class LoopSettings:
    """Intervals are on the run's clock: offline updates, and then environment steps."""

    eval_every: int | None = setting(None, "Clock between evaluations. 0: never. auto: 10 a phase.")
    eval_episodes: int = setting(10, "Episodes in an evaluation.", least=1)
    checkpoint_every: int | None = setting(None, "Clock between checkpoints. 0: at the end only. auto: 10 a phase.")
    keep_checkpoints: int = setting(25, "Newest checkpoints to keep, besides the best. 0: all.")
    log_every: int | None = setting(None, "Clock between rows of metrics.csv. auto: 100 a phase.", least=1)
    stop_return: float | None = setting(None, "Finish at an evaluation this good, if set.", least=-math.inf)
    holdout: float | None = setting(
        None, "Share of episodes kept out of training. auto: 0.1 with no environment.", most=0.9
    )
    best_by: str = setting("return", "What makes a checkpoint the best.", choices=("return", "estimate"))
    tensorboard: bool = setting(False, "Write the metrics for TensorBoard too, into the run folder.")


@dataclass(frozen=True)
class Settings:
    learner: LearnerSettings
    feed: ReplaySettings | RolloutSettings
    loop: LoopSettings

    def flat(self) -> dict[str, Any]:
        return asdict(self.learner) | asdict(self.feed) | asdict(self.loop)


def _groups(algorithm: Algorithm) -> list[type]:
    return [algorithm.learner.Settings, RolloutSettings if algorithm.is_on_policy else ReplaySettings, LoopSettings]


def known_settings(algorithm: Algorithm) -> dict[str, Setting]:
    known = {name: entry for group in _groups(algorithm) for name, entry in declared(group).items()}
    return known | {name: replace(known[name], default=value) for name, value in algorithm.defaults.items()}


def list_settings(algo: AlgoLike) -> dict[str, dict[str, Any]]:
    """Each setting of an algorithm, with its `default`, `meaning` and, where they are few, `choices`."""
    algorithm = find_algorithm(algo)
    known = known_settings(algorithm)
    for name in algorithm.unused:
        known[name] = replace(known.pop(name), meaning=f"No effect on {algorithm.name}.")
    return {s.name: {"default": s.default, "meaning": s.meaning, "choices": list(s.choices)} for s in known.values()}


def parse(algorithm: Algorithm, given: Mapping[str, Any]) -> dict[str, Any]:
    known = known_settings(algorithm)
    for name in given.keys() - known.keys():
        if isinstance(given[name], dict):
            raise OffrlError(f"Settings are not grouped. Remove the [{name}] heading.")
        if name in ("steps", "updates", "epochs", "seed", "env", "data", "out", "device", "engine", "threads"):
            raise OffrlError(f'"{name}" is not a setting. It has its own place in the command: --{name}.')
        if owners := [other.name for other in ALGORITHMS.values() if name in known_settings(other)]:
            raise OffrlError(f'Unknown setting "{name}" for {algorithm.name}. It belongs to: {", ".join(owners)}.')
        remedy = f"`offrl settings {algorithm.name}` lists them." if algorithm.is_built_in else ""
        raise unknown("setting", name, known, remedy, OTHER_NAMES.get(name.replace("-", "_")))
    return {name: known[name].parse(value) for name, value in given.items()}


def resolve(algorithm: Algorithm, *layers: Mapping[str, Any]) -> Settings:
    """The algorithm's defaults, overridden by each layer in turn."""
    values: dict[str, Any] = {}
    for layer in (algorithm.defaults, *layers):
        parsed = parse(algorithm, layer)
        values |= algorithm.learner.implied(parsed) | parsed
    return Settings(
        *(group(**{name: values[name] for name in declared(group) if name in values}) for group in _groups(algorithm))
    )


def split_parts(algorithm: Algorithm, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keyword arguments as settings, and as the user's own modules and functions."""
    parts = {name: value for name, value in given.items() if name in algorithm.learner.PARTS and callable(value)}
    for name in (given.keys() - parts.keys()) & set(algorithm.learner.PARTS):
        if isinstance(given[name], torch.optim.Optimizer):
            kind = type(given[name]).__name__
            raise OffrlError(f"{name} is an instance, bound to other weights. Pass the class, as in {name}={kind}.")
        if name not in known_settings(algorithm) or not isinstance(given[name], str):
            raise OffrlError(f"{name} must be a class, module or function, not {type(given[name]).__name__}.")
    return {name: value for name, value in given.items() if name not in parts}, parts


def find_preset(algorithm: Algorithm, env: str) -> dict[str, Any]:
    presets = read_config(Path(__file__).with_name("presets.toml"))
    return dict(presets.get(algorithm.name, {}).get(env, {})) if algorithm.is_built_in else {}
