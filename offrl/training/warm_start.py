"""What a run passes on when it is fine-tuned, or loaded by an `Agent`: its algorithm, settings and parts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import Space

from offrl.errors import OffrlError, notify
from offrl.learners.registry import ALGORITHMS, AlgoLike, Algorithm, find_algorithm, names_code
from offrl.models.loading import algorithm_of
from offrl.models.model import check_action_space
from offrl.models.settings import (
    PARTS_THAT_MEET_VALUES,
    Settings,
    defaults_for_parts,
    in_reward_units,
    known_settings,
    parse,
    recorded_settings,
    resolve,
    split_parts,
)
from offrl.models.units import saved_scaling
from offrl.nets.actions import find_codec
from offrl.runs.folder import RunFolder

NOT_INHERITED = (
    "eval_every",
    "checkpoint_every",
    "log_every",
    "stop_return",
    "actor_warmup",
    "holdout",
    "data_fraction",
    "best_by",
)
POLICY_PARTS = ("network", "actor", "encoder")


class WarmStart(NamedTuple):
    algorithm: Algorithm
    settings: Settings
    parts: dict[str, Any]


def warm_start(
    run: RunFolder,
    checkpoint: int,
    algo: AlgoLike | None,
    arguments: Mapping[str, Any],
    overrides: Mapping[str, Any] = {},
    *,
    online: bool = True,
) -> WarmStart:
    """Work out how a run goes on: `online` at some point, or else offline only.

    `overrides` replace the run's settings, and the caller's `arguments` replace both.
    """
    own_learner = find_algorithm(algo).learner if algo and names_code(algo) else None
    source = algorithm_of(run, {"algo": own_learner})
    if online:
        algo = algo or source.fine_tuned_as
    space = run.record.schema.action_space
    algorithm = find_algorithm(algo).for_actions(space) if algo else source
    if online:
        algorithm.check_goes_online()
    check_action_space(algorithm, space)
    _check_can_follow(source, algorithm, space, online)

    given, new_parts = split_parts(algorithm, arguments)
    # A critic is another kind of module in another learner, so only what the policy is made of has to carry over.
    carried = algorithm.learner.PARTS if algorithm.learner is source.learner else POLICY_PARTS
    wanted = [name for name in carried if name in algorithm.learner.PARTS and name not in given]
    parts = run.own_parts(new_parts, wanted) | new_parts

    recorded = recorded_settings(source, run.record.settings)
    inherited = _inherited(source, recorded, algorithm, given)
    if online and algorithm != source:
        inherited |= _handover(algorithm, recorded, given)
    weights = run.checkpoints.weights(checkpoint)
    for network, defaults in algorithm.learner.WARM_START_WITHOUT.items():
        if not any(name.startswith(f"learner.{network}.") for name in weights):
            inherited |= defaults
    online_defaults = algorithm.learner.WARM_START if online else {}
    scaling = saved_scaling(weights)
    keeps_fitted_scale = inherited.get("reward_scale", 1) is None and "reward_scale" not in given
    if scaling and keeps_fitted_scale:
        given = _for_scaled_rewards(algorithm, given, scaling.scale)
        if not algorithm.is_scaled_to_data or new_parts.keys() & PARTS_THAT_MEET_VALUES:
            notify(
                f"{run.address} learned from rewards that were centred and multiplied by {scaling.scale:.3g}, so your "
                "own code gets them so too. For raw ones, train the source run with reward_scale=1."
            )
    settings = resolve(algorithm, online_defaults, defaults_for_parts(algorithm, parts), inherited, overrides, given)
    _check_shares_alike(source, recorded, algorithm, settings)
    return WarmStart(algorithm, settings, parts)


def _check_shares_alike(source: Algorithm, recorded: Mapping[str, Any], algorithm: Algorithm, new: Settings) -> None:
    """Refuse a switch between learners of which only one would have a shared encoder."""
    if not (source.is_built_in and algorithm.is_built_in):
        return
    if recorded.get("shared_encoder", False) != new.flat().get("shared_encoder", False):
        lacking = algorithm if recorded.get("shared_encoder") else source
        raise OffrlError(
            f"{lacking.name} has no shared_encoder, which shapes the weights. "
            f"So {algorithm.name} can go on from {source.name} only if neither uses it."
        )


def _handover(algorithm: Algorithm, recorded: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults under which the source's restraint fades, unless the caller sets a restraint of their own."""
    handover = {name: recorded.get(name) or value for name, value in algorithm.handover.items()}
    if "anchor_weight" in handover and algorithm.restraint:
        weight = recorded.get(algorithm.restraint) or handover["anchor_weight"]
        handover["anchor_weight"] = 0.0 if algorithm.restraint in given else weight
    return handover


def _for_scaled_rewards(algorithm: Algorithm, given: Mapping[str, Any], scale: float) -> dict[str, Any]:
    """Convert the settings that are given in units of reward to those in which the source's critics learned."""
    parsed = parse(algorithm, given)
    return parsed | {name: parsed[name] * scale**power for name, power in in_reward_units(algorithm, parsed).items()}


def _check_can_follow(source: Algorithm, algorithm: Algorithm, space: Space, online: bool) -> None:
    source_codec = check_action_space(source, space)

    def is_able(other: Algorithm) -> bool:
        codec = find_codec(space, other.learner.ACTIONS)  # an integer Box is discrete to some and continuous to others
        return codec is not None and codec.kind == source_codec.kind and _can_follow(source, other, online)

    if not is_able(algorithm):
        able = [name for name, other in ALGORITHMS.items() if is_able(other.for_actions(space))]
        raise OffrlError(
            f"{algorithm.name} cannot act with the networks of {source.name}. Use one of: {', '.join(able)}."
        )
    if algorithm.learner.POLICY != source.learner.POLICY:
        notify(f"{algorithm.name} acts with only a part of the {source.name} policy, so it may not start as well.")


def _can_follow(source: Algorithm, algorithm: Algorithm, online: bool) -> bool:
    """Say whether `algorithm` can act with networks that `source` has, and explore if it goes `online`."""
    if online and not algorithm.can_explore:
        return False
    if algorithm.learner is source.learner:
        return True
    policy = set(algorithm.learner.POLICY)
    return bool(policy) and policy <= set(source.learner.POLICY)


def _inherited(
    source: Algorithm, recorded: Mapping[str, Any], algorithm: Algorithm, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the source run's settings that still hold. The others start again from their defaults."""
    known = known_settings(algorithm)
    old = parse(source, recorded)
    source_defaults = resolve(source).flat()
    if algorithm.learner is not source.learner:  # what had no effect has shaped no weights, and was not chosen
        old = {name: old[name] for name in old if name not in source.unused or old[name] != source_defaults[name]}
    if not source.learner.NEEDS_REWARD and old.get("reward_scale") == 1:  # as every early run has it
        del old["reward_scale"]
    for name, value in parse(algorithm, given).items():
        if known[name].structural and old.get(name, value) != value:
            was = "auto" if old[name] is None else old[name]
            raise OffrlError(f"{name} is {was} in the source run and shapes its weights, so it cannot change.")

    untouched = {name for name in old if old[name] == source_defaults[name]}
    renewed = {*NOT_INHERITED, *(untouched & algorithm.learner.WARM_START.keys())}
    if algorithm != source:
        renewed |= {*source.defining, *algorithm.defining}
    if algorithm.learner is not source.learner:  # one learner's defaults may not suit another
        renewed |= untouched
    return {name: old[name] for name in old if name in known and (known[name].structural or name not in renewed)}
