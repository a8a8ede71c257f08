"""Collecting a dataset from an environment."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.dataset import Dataset
from offrl.data.spaces import Columns
from offrl.data.writer import Writer, check_destination
from offrl.envs.behaviours import Behaviour, RandomBehaviour, exploring, function_behaviour
from offrl.envs.make import EnvLike, Envs, import_named
from offrl.envs.recorder import Recorder
from offrl.envs.steppers import SerialStepper, Stepper, VectorStepper, limit_to_budget
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike
from offrl.interrupts import deferred_interrupts
from offrl.progress import show_progress
from offrl.seeds import derive_seed

if TYPE_CHECKING:
    from offrl.training.policy import Policy


def collect(
    env: EnvLike,
    out: PathLike,
    steps: int,
    *,
    policy: "PathLike | Policy | Callable[..., Any]" = "random",
    checkpoint: str | int = "last",
    epsilon: float = 0.0,
    noise: float = 0.0,
    num_envs: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    seed: int = 0,
    compress: bool | None = None,
    append: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Dataset:
    """Write exactly `steps` transitions to the store `out`. Episodes still open at the end count as truncated.

    `policy` is `"random"`, a run (at `checkpoint`) or `Policy`, a function, or `"module:function"`. A function
    takes one observation, and the mask too if it has a parameter `action_mask`. It returns an action, or for
    discrete actions `(action, probability)` or `(action, every action's probability)`.

    `epsilon` is the chance of a random action instead. `noise` is the deviation of Gaussian noise on continuous
    actions, as a share of half their range. After Ctrl-C or an error, what was collected is kept.
    """
    out, steps, seed = Path(out), whole_number("steps", steps), whole_number("seed", seed, 0)
    if not (0 <= epsilon <= 1 and 0 <= noise < math.inf):
        raise OffrlError(f"epsilon must be between 0 and 1 and noise at least 0, not {epsilon} and {noise}.")
    check_destination(out, append=append, overwrite=overwrite)
    # The same seed must not log the same episodes twice into one store.
    stream = derive_seed(seed, "collect", len(Dataset(out)) if append and out.exists() else 0)

    with Envs(env, env_args) as envs, deferred_interrupts() as interrupted:
        stepper = _stepper(envs, num_envs, stream)
        behave, name = _behaviour(policy, checkpoint, stepper, envs, epsilon, noise, derive_seed(stream, "actions"))
        actions, propensity = behave(stepper.state)
        if propensity is None and isinstance(stepper.schema.action_space, Discrete):
            notify(
                "The policy gives no probability for its action, so no propensities are recorded. "
                "To record them, return (action, probability), with 1.0 if it always takes that action."
            )
        schema = replace(stepper.schema, has_propensity=propensity is not None)
        source = {"made_by": "collect", "policy": name, "epsilon": float(epsilon), "noise": float(noise), "seed": seed}
        options: dict[str, Any] = {"env": envs.record, "compress": compress, "append": append, "overwrite": overwrite}
        with (
            Writer(out, schema, source=source, expected_rows=steps, **options) as writer,
            show_progress("collect", steps, progress) as report,
        ):
            recorder, left = Recorder(writer, stepper.lanes), steps
            try:
                for turn in itertools.count(1):
                    step = stepper.step(actions)
                    left -= limit_to_budget(step, left)
                    if propensity is not None:
                        step["propensity"] = propensity
                    recorder.add(step)
                    if turn % 64 == 0 or not left:
                        report(steps - left, "")
                    if not left or interrupted.is_set():
                        break
                    stepper.restart()
                    actions, propensity = behave(stepper.state)
            finally:
                recorder.finish()
    if left:
        raise KeyboardInterrupt(f"{out} keeps the {steps - left:,} transitions collected. Add to it with --append.")
    return Dataset(out)


def _stepper(envs: Envs, num_envs: int | None, seed: int) -> Stepper:
    count = 1 if num_envs is None else whole_number("num_envs", num_envs)
    if envs.vector and num_envs not in (None, envs.vector.num_envs):
        raise OffrlError(
            f"num_envs is {num_envs}, but the vector environment has {envs.vector.num_envs}. Leave it out."
        )
    vector = envs.vector or (envs.native_vector(count) if count > 1 else None)
    return VectorStepper(vector, seed) if vector else SerialStepper(envs.take(count), seed)


def _behaviour(
    policy: Any, checkpoint: str | int, stepper: Stepper, envs: Envs, epsilon: float, noise: float, seed: int
) -> tuple[Behaviour, str]:
    """The logging policy, and a name for the store's provenance."""
    if isinstance(policy, str) and policy == "random":
        return RandomBehaviour(stepper.schema, stepper.lanes, seed), policy
    name = getattr(policy, "__name__", type(policy).__name__)
    if isinstance(policy, str) and re.fullmatch(r"([\w.]+|.+\.py):\w+", policy) and not Path(policy).exists():
        name, (module, attribute) = policy, policy.rsplit(":", 1)
        if not callable(policy := getattr(import_named(module), attribute, None)):
            raise OffrlError(f'{module} has no function "{attribute}". Check the name after the colon.')
    if callable(policy):
        behave = function_behaviour(policy, stepper.schema)
    else:
        behave, name = _trained_behaviour(policy, checkpoint, stepper, envs)
    return exploring(behave, stepper.schema, stepper.lanes, epsilon, noise, seed), name


def _trained_behaviour(policy: Any, checkpoint: str | int, stepper: Stepper, envs: Envs) -> tuple[Behaviour, str]:
    from offrl.training.actor import Actor
    from offrl.training.matching import check_match
    from offrl.training.policy import Policy, load_policy, model_of

    if isinstance(policy, str) and not Path(policy).exists():
        raise OffrlError(f'Unknown policy "{policy}". Use random, a run folder or module:function.')
    model = model_of(policy if isinstance(policy, Policy) else load_policy(policy, checkpoint))
    check_match(model.schema, "The policy", stepper.schema, envs.name, model.inferred)
    actor, space = Actor(model, stepper.lanes), stepper.schema.action_space
    ids = np.arange(space.n) + space.start if isinstance(space, Discrete) else None

    def behave(state: Columns) -> tuple[Columns, np.ndarray | None]:
        action = actor.greedy(state, stepper.fresh)
        return {"action": action}, None if ids is None else (action[:, None] == ids).astype(float)

    return behave, model.algorithm.name
