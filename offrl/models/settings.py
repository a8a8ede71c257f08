"""All of a run's settings under one set of names, from defaults, files and the caller."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from offrl.errors import OffrlError, unknown
from offrl.learners.learner import LearnerSettings
from offrl.learners.registry import ALGORITHMS, AlgoLike, Algorithm, find_algorithm
from offrl.replay.samplers import SAMPLERS, Sampling
from offrl.runs.migration import earlier_settings
from offrl.settings import Setting, as_typed, declared, read_config, setting

OTHER_NAMES = {  # as other libraries call them
    "learning_rate": "lr",
    "actor_learning_rate": "actor_lr",
    "discount": "gamma",
    "net_arch": "hidden",
    "learning_starts": "warmup",
    "max_grad_norm": "clip_grad_norm",
}
COMMAND_OPTIONS = ("steps", "updates", "epochs", "seed", "env", "data", "out", "device", "engine", "threads")
PARTS_THAT_MEET_VALUES = {"network", "critic", "loss"}
PARTS_THAT_MEET_NO_OBS = {"init", "loss", "optimizer"}


@dataclass(frozen=True)
class ReplaySettings:
    """How an off-policy learner gets its batches, from a dataset or a replay buffer."""

    n_step: int = setting(1, "Steps of reward in a target.", least=1)
    reward_scale: float | None = setting(
        1.0, "Factor on the rewards that a learner sees. auto: from the data.", least=1e-300, structural=True
    )
    reward_shift: float = setting(0.0, "Added to every reward, before it is scaled.", least=-math.inf, structural=True)
    sampler: str = setting("uniform", "How rows are drawn. Offline, the default is shuffle.", choices=tuple(SAMPLERS))
    priority_alpha: float = setting(0.6, "How strongly prioritized sampling favours large errors.", most=1)
    priority_beta: float = setting(0.4, "First exponent of the importance weights; it rises to 1.", most=1)
    buffer_size: int = setting(1_000_000, "Most online transitions to keep.", least=1)
    warmup: int = setting(1000, "Random steps before the first update, when starting from nothing.")
    updates_per_step: float = setting(1.0, "Updates for each environment step; any ratio.")
    train_every: int = setting(1, "Steps to take before running the updates that they earn.", least=1)

    def sampling(self, key: int, updates: int) -> Sampling:
        """Choose the sampler that these settings ask for, in a phase of so many `updates`."""
        return Sampling(self.sampler, key, self.priority_alpha, self.priority_beta, max(updates, 1))


@dataclass(frozen=True)
class RolloutSettings:
    """How an on-policy learner gets its batches, from rollouts."""

    num_envs: int = setting(8, "Environments to step together.", least=1)
    rollout_steps: int = setting(128, "Steps of each environment between rounds of learning.", least=1)
    rollout_epochs: int = setting(10, "Passes over a rollout.", least=1)


@dataclass(frozen=True)
class LoopSettings:
    """When a run evaluates, saves, logs and stops, and how it computes.

    Intervals are on the run's clock: offline updates, and then environment steps.
    """

    eval_every: int | None = setting(None, "Clock between evaluations. 0: never. auto: 10 a phase.")
    eval_episodes: int = setting(10, "Episodes in an evaluation.", least=1)
    checkpoint_every: int | None = setting(None, "Clock between checkpoints. 0: at the end only. auto: 10 a phase.")
    keep_checkpoints: int = setting(25, "Newest checkpoints to keep, besides the best. 0: all.")
    log_every: int | None = setting(None, "Clock between rows of metrics.csv. auto: 100 a phase.", least=1)
    stop_return: float | None = setting(None, "Finish at an evaluation this good, if set.", least=-math.inf)
    holdout: float | None = setting(
        None, "Share of episodes kept out of training. auto: 0.1 with no environment.", most=0.9
    )
    holdout_seed: int | None = setting(0, "Decides which episodes are held out. auto: the run's seed.")
    data_fraction: float = setting(1.0, "Share of the other episodes to train on, drawn by the run's seed.", most=1)
    best_by: str = setting("return", "What makes a checkpoint the best.", choices=("return", "estimate"))
    tensorboard: bool = setting(False, "Write the metrics for TensorBoard too, into the run folder.")
    precision: str = setting("fp32", "Of the large products in an update.", choices=("fp32", "bf16"))


@dataclass(frozen=True)
class Settings:
    """All of a run's settings, in three groups whose names do not overlap."""

    learner: LearnerSettings
    feed: ReplaySettings | RolloutSettings
    loop: LoopSettings

    def flat(self) -> dict[str, Any]:
        own = asdict(self.learner)
        taken = {name: own[name] for name in _taken_by(type(self.learner))}
        return own | asdict(self.feed) | asdict(self.loop) | taken


def _taken_by(learner: type) -> dict[str, Any]:
    """Return the settings that were added to offrl under a name that a user's learner has for one of its own.

    The name stays the learner's, and offrl's setting keeps the value from before it existed, which is given here.
    """
    added = earlier_settings([ReplaySettings, RolloutSettings, LoopSettings])
    return {field.name: added[field.name] for field in fields(learner) if field.name in added}


def _groups(algorithm: Algorithm) -> dict[str, type]:
    """Return the class of each field of an algorithm's `Settings`."""
    feed = RolloutSettings if algorithm.is_on_policy else ReplaySettings
    return {"learner": algorithm.learner.Settings, "feed": feed, "loop": LoopSettings}


def known_settings(algorithm: Algorithm) -> dict[str, Setting]:
    """Return every setting that an algorithm accepts, with its own defaults."""
    known: dict[str, Setting] = {}
    for group in _groups(algorithm).values():
        known |= declared(group)
    own = algorithm.learner.Settings
    known |= {name: declared(own)[name] for name in _taken_by(own)}
    for name, value in _defaults(algorithm).items():
        known[name] = replace(known[name], default=value)
    return known


def _scales_rewards(algorithm: Algorithm) -> bool:
    """Say whether it has offrl's setting `reward_scale`, and not none or its own of that name."""
    return not algorithm.is_on_policy and "reward_scale" not in _taken_by(algorithm.learner.Settings)


def _defaults(algorithm: Algorithm) -> dict[str, Any]:
    scaled = {"reward_scale": None} if algorithm.is_scaled_to_data and _scales_rewards(algorithm) else {}
    return scaled | dict(algorithm.defaults)


def defaults_for_parts(algorithm: Algorithm, parts: Mapping[str, Any], has_data: bool = False) -> dict[str, Any]:
    """Return the defaults that depend on the user's own modules, which are given the units that they were made for."""
    defaults: dict[str, Any] = {}
    if parts.keys() & PARTS_THAT_MEET_VALUES and _scales_rewards(algorithm):
        defaults["reward_scale"] = 1.0
    if has_data and algorithm.is_built_in and parts.keys() <= PARTS_THAT_MEET_NO_OBS:
        defaults["normalize_obs"] = True
    return defaults


def in_reward_units(algorithm: Algorithm, parsed: Mapping[str, Any]) -> dict[str, int]:
    """Return the power of the reward's unit that each of these settings has, if any. A value of 0 has no unit."""
    return {name: power for name, power in algorithm.learner.POWERS_OF_REWARD.items() if parsed.get(name)}


def form_taking(algorithm: Algorithm, names: Iterable[str]) -> Algorithm:
    """Return the form of an algorithm that knows most of these settings and parts."""
    wanted = set(names)
    return max(algorithm.forms, key=lambda form: len(wanted & {*known_settings(form), *form.learner.PARTS}))


def list_settings(algo: AlgoLike) -> dict[str, dict[str, Any]]:
    """List each setting of an algorithm, with its `default`, `meaning` and, where they are few, `choices`."""
    algorithm = find_algorithm(algo)
    known = known_settings(algorithm)
    for name in algorithm.unused:
        unused = known.pop(name)  # so that it is listed last
        known[name] = replace(unused, meaning=f"No effect on {algorithm.name}.")
    if algorithm.continuous:
        known = _with_continuous(known, known_settings(algorithm.continuous))
    return {
        entry.name: {"default": entry.default, "meaning": entry.meaning, "choices": list(entry.choices)}
        for entry in known.values()
    }


def _with_continuous(discrete: dict[str, Setting], continuous: dict[str, Setting]) -> dict[str, Setting]:
    """Join the settings of an algorithm's two forms, and say in their meanings where those differ."""
    joined = {}
    for name, entry in (continuous | discrete).items():
        if name not in continuous:
            note = " Discrete actions only."
        elif name not in discrete:
            note = " Continuous actions only."
        else:
            other = continuous[name].default
            note = "" if other == entry.default else f" For continuous actions, the default is {as_typed(other)}."
        joined[name] = replace(entry, meaning=entry.meaning + note)
    return {name: joined[name] for name in discrete | continuous}


def parse(algorithm: Algorithm, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the names and values of the `given` settings, and convert each value to its setting's type.

    All that `list_settings` gives may be passed back, so one for continuous actions is ignored at its default.
    """
    known = known_settings(algorithm)
    others = known_settings(algorithm.continuous) if algorithm.continuous else {}
    for name, value in given.items():
        is_idle = name in others and value == others[name].default
        if name not in known and not is_idle:
            raise _unknown_setting(algorithm, name, value)
    return {name: known[name].parse(value) for name, value in given.items() if name in known}


def _unknown_setting(algorithm: Algorithm, name: str, value: Any) -> OffrlError:
    """Make the error for a name that is no setting of the algorithm, with a guess at what was meant."""
    if isinstance(value, dict):
        return OffrlError(f"Settings are not grouped. Remove the [{name}] heading.")
    if name in COMMAND_OPTIONS:
        return OffrlError(f'"{name}" is not a setting. It has its own place in the command: --{name}.')
    owners = [other.name for other in ALGORITHMS.values() if name in known_settings(form_taking(other, [name]))]
    if algorithm.is_built_in and algorithm.name in owners:
        kind = "continuous" if algorithm.continuous else "discrete"
        return OffrlError(f'{algorithm.name} has the setting "{name}" only for {kind} actions.')
    if owners:
        return OffrlError(f'Unknown setting "{name}" for {algorithm.name}. It belongs to: {", ".join(owners)}.')
    command_name = algorithm.name if algorithm.is_built_in else algorithm.import_name
    remedy = f"`offrl settings {command_name}` lists them." if command_name else ""
    return unknown("setting", name, known_settings(algorithm), remedy, OTHER_NAMES.get(name.replace("-", "_")))


def resolve(algorithm: Algorithm, *layers: Mapping[str, Any]) -> Settings:
    """Return the algorithm's defaults, overridden by each layer in turn.

    A setting in units of reward that a layer gives is meant for the rewards as they are, unless one gives their scale.
    """
    values: dict[str, Any] = {}
    for layer in (_defaults(algorithm), *layers):
        parsed = parse(algorithm, layer)
        values |= algorithm.learner.implied(parsed)
        values |= parsed
    given = parse(algorithm, {name: value for layer in layers for name, value in layer.items()})
    if in_reward_units(algorithm, given) and "reward_scale" not in given and _scales_rewards(algorithm):
        values["reward_scale"] = 1.0

    groups = {}
    for field, group in _groups(algorithm).items():
        offered = values if field == "learner" else values | _taken_by(algorithm.learner.Settings)
        own_values = {name: offered[name] for name in declared(group) if name in offered}
        groups[field] = group(**own_values)
    return Settings(**groups)


def recorded_settings(algorithm: Algorithm, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings, with any that were added since at the values that keep its behaviour."""
    return earlier_settings(_groups(algorithm).values()) | dict(recorded)


def split_parts(algorithm: Algorithm, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split keyword arguments into settings, and the user's own modules and functions."""
    settings = {}
    parts = {}
    for name, value in given.items():
        kind = type(value).__name__
        if name not in algorithm.learner.PARTS:
            settings[name] = value
        elif callable(value):
            parts[name] = value
        elif isinstance(value, str) and name in known_settings(algorithm):  # a built-in part, as in loss="huber"
            settings[name] = value
        elif isinstance(value, torch.optim.Optimizer):
            raise OffrlError(f"{name} is an instance, bound to other weights. Pass the class, as in {name}={kind}.")
        else:
            raise OffrlError(f"{name} must be a class, module or function, not {kind}.")
    return settings, parts


def find_preset(algorithm: Algorithm, env: str) -> dict[str, Any]:
    """Return the settings that are tuned for an algorithm in an environment. Most pairs have none."""
    if not algorithm.is_built_in:
        return {}
    presets = read_config(Path(__file__).with_name("presets.toml"))
    return dict(presets.get(algorithm.name, {}).get(env, {}))
