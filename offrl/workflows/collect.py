"""Collecting a dataset from an environment."""

import itertools
import math
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.buckets.urls import parse
from offrl.data.dataset import Dataset
from offrl.data.schema.spaces import Columns
from offrl.data.store.writer import Writer, check_destination
from offrl.envs.behaviours import Behaviour, RandomBehaviour, exploring, function_behaviour
from offrl.envs.make import EnvLike, Envs, import_named
from offrl.envs.recorder import Recorder
from offrl.envs.steppers import SerialStepper, Stepper, VectorStepper, limit_to_budget
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike, is_url
from offrl.interrupts import deferred_interrupts
from offrl.progress import show_progress
from offrl.seeds import derive_seed
from offrl.workers.pool import gather_crew, plain, received, sendable
from offrl.workers.process import Job, Result
from offrl.workflows.collect_parallel import collect_spread

if TYPE_CHECKING:
    from offrl.models.policy import Policy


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
    workers: int | None = None,
    ray: str | None = None,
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

    `workers` processes share the steps, each with `num_envs` environments: here, or on the Ray cluster at the address
    `ray`, where the default is one for each CPU. They take `env` and `policy` by name only.
    """
    out, steps, seed = Path(out), whole_number("steps", steps), whole_number("seed", seed, 0)
    if not (0 <= epsilon <= 1 and 0 <= noise < math.inf):
        raise OffrlError(f"epsilon must be between 0 and 1 and noise at least 0, not {epsilon} and {noise}.")
    check_destination(out, append=append, overwrite=overwrite)
    # The same seed must not log the same episodes twice into one store.
    stream = derive_seed(seed, "collect", len(Dataset(out)) if append and out.exists() else 0)

    request: dict[str, Any] = {
        "env": env,
        "env_args": dict(env_args or {}),
        "steps": steps,
        "num_envs": num_envs,
        "seed": seed,
    }
    request |= {"policy": policy, "checkpoint": checkpoint, "epsilon": float(epsilon), "noise": float(noise)}
    storing = {"compress": compress, "append": append, "overwrite": overwrite}

    if ray is None and (workers is None or whole_number("workers", workers) == 1):
        rows = _collect_here(out, request, stream, storing, progress)
    else:
        request = _for_workers(request, out if append and out.exists() else None)
        with gather_crew(workers, ray) as crew:
            rows = collect_spread(crew, out, request, stream, storing, progress)
    if rows < steps:
        kept = f"{out} keeps the {rows:,} transitions collected. Add to it with --append."
        raise KeyboardInterrupt(kept if rows else "Nothing was collected yet.")
    return Dataset(out)


def fill_part(job: Job) -> Result:
    """A worker's job. It adds what a lost worker had not committed, which `append` does with new seeds."""
    part, env_args = Path(job.pop("path")), received(job.pop("env_args"))
    done = len(Dataset(part)) if part.exists() else 0
    random.seed(seed := derive_seed(job["seed"], "shared generators", done))  # for the user's policy
    np.random.seed(seed % 2**32)
    if left := job.pop("steps") - done:
        collect(out=part, steps=left, env_args=env_args, append=True, progress=False, **job)
    return {}


def _for_workers(request: dict[str, Any], appended_to: Path | None) -> dict[str, Any]:
    sent = {name: sendable(value) if name == "env_args" else plain(name, value) for name, value in request.items()}
    if is_url(policy := sent["policy"]):
        sent["policy"] = str(parse(policy))  # which refuses one that holds a secret
    elif isinstance(policy, str) and policy != "random" and Path(policy).exists():
        sent["policy"] = str(Path(policy).absolute())
    if appended_to:  # a store that will not take the episodes must say so before they are collected
        with (
            Envs(request["env"], request["env_args"]) as envs,
            Writer(appended_to, envs.schema(), source={}, expected_rows=1, env=envs.record, append=True),
        ):
            pass
    return sent


def _collect_here(out: Path, request: dict[str, Any], stream: int, storing: dict[str, Any], progress: bool) -> int:
    """Returns how many rows `out` gained."""
    steps = request["steps"]
    with Envs(request["env"], request["env_args"]) as envs, deferred_interrupts() as interrupted:
        stepper = _stepper(envs, request["num_envs"], stream)
        behave, name = _behaviour(request, stepper, envs, derive_seed(stream, "actions"))
        actions, propensity = behave(stepper.state)
        if propensity is None and isinstance(stepper.schema.action_space, Discrete):
            notify(
                "The policy gives no probability for its action, so no propensities are recorded. "
                "To record them, return (action, probability), with 1.0 if it always takes that action."
            )
        schema = replace(stepper.schema, has_propensity=propensity is not None)
        source = {"made_by": "collect", "policy": name} | {key: request[key] for key in ("epsilon", "noise", "seed")}
        with (
            Writer(out, schema, source=source, expected_rows=steps, env=envs.record, **storing) as writer,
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
    return steps - left


def _stepper(envs: Envs, num_envs: int | None, seed: int) -> Stepper:
    count = 1 if num_envs is None else whole_number("num_envs", num_envs)
    if envs.vector and num_envs not in (None, envs.vector.num_envs):
        raise OffrlError(
            f"num_envs is {num_envs}, but the vector environment has {envs.vector.num_envs}. Leave it out."
        )
    vector = envs.vector or (envs.native_vector(count) if count > 1 else None)
    return VectorStepper(vector, seed) if vector else SerialStepper(envs.take(count), seed)


def _behaviour(request: dict[str, Any], stepper: Stepper, envs: Envs, seed: int) -> tuple[Behaviour, str]:
    """The logging policy, and a name for the store's provenance."""
    policy = request["policy"]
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
        behave, name = _trained_behaviour(policy, request["checkpoint"], stepper, envs)
    return exploring(behave, stepper.schema, stepper.lanes, request["epsilon"], request["noise"], seed), name


def _trained_behaviour(policy: Any, checkpoint: str | int, stepper: Stepper, envs: Envs) -> tuple[Behaviour, str]:
    from offrl.models.actor import Actor
    from offrl.models.matching import check_match
    from offrl.models.policy import Policy, load_policy, model_of

    if isinstance(policy, str) and not (is_url(policy) or Path(policy).exists()):
        raise OffrlError(f'Unknown policy "{policy}". Use random, a run folder or module:function.')
    model = model_of(policy if isinstance(policy, Policy) else load_policy(policy, checkpoint))
    check_match(model.schema, "The policy", stepper.schema, envs.name, model.inferred)
    actor, space = Actor(model, stepper.lanes), stepper.schema.action_space
    ids = np.arange(space.n) + space.start if isinstance(space, Discrete) else None

    def behave(state: Columns) -> tuple[Columns, np.ndarray | None]:
        action = actor.greedy(state, stepper.fresh)
        return {"action": action}, None if ids is None else (action[:, None] == ids).astype(float)

    return behave, model.algorithm.name
