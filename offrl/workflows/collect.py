"""Collects a dataset from an environment, in this process or on workers."""

import itertools
import math
import random
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.buckets.urls import parse
from offrl.data.dataset import Dataset
from offrl.data.schema.spaces import Columns
from offrl.data.store.reader import Store
from offrl.data.store.writer import Writer, check_destination
from offrl.envs.behaviours import Behaviour, RandomBehaviour, exploring, function_behaviour
from offrl.envs.choice import EnvChoice, EnvLike, Names
from offrl.envs.make import Envs
from offrl.envs.recorder import Recorder
from offrl.envs.steppers import SerialStepper, Stepper, VectorStepper, limit_to_budget
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike, is_url
from offrl.importing import import_named
from offrl.interrupts import deferred_interrupts
from offrl.progress import Report, show_progress
from offrl.seeds import derive_seed
from offrl.workers.jobs import Job, Result, decode_env_args, encode_env_args, to_plain
from offrl.workers.pool import open_pool
from offrl.workflows.collect_parallel import collect_in_parts

if TYPE_CHECKING:
    from offrl.learners.registry import AlgoLike
    from offrl.models.acting.policy import Policy

TURNS_BETWEEN_REPORTS = 64  # a turn steps every environment once
_FUNCTION_NAME = re.compile(r"([\w.]+|.+\.py):\w+")  # module:function; file.py:function too, to be told the remedy


@dataclass(frozen=True)
class _Request:
    """Holds the arguments of `collect` that say what to collect, and not where to."""

    env: EnvChoice
    steps: int
    num_envs: int | None
    seed: int
    policy: Any
    algo: Any
    checkpoint: str | int
    epsilon: float
    noise: float


def collect(
    env: EnvLike,
    out: PathLike,
    steps: int,
    *,
    policy: "PathLike | Policy | Callable[..., Any]" = "random",
    algo: "AlgoLike | None" = None,
    checkpoint: str | int = "last",
    epsilon: float = 0.0,
    noise: float = 0.0,
    num_envs: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Names | None = None,
    obs_keys: Names | None = None,
    seed: int = 0,
    compress: bool | None = None,
    append: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Dataset:
    """Write exactly `steps` transitions to the store `out`. Episodes still open at the end count as truncated.

    `policy` is `"random"`, a run (at `checkpoint`) or `Policy`, a function, or `"module:function"`. A function
    takes one observation, and the mask too if it has a parameter `action_mask`. It returns an action, or for
    discrete actions `(action, probability)` or `(action, every action's probability)`. A run of your own learner
    needs that again, as `algo`.

    `epsilon` is the chance of a random action instead. `noise` is the deviation of Gaussian noise on continuous
    actions, as a share of half their range. After Ctrl-C or an error, what was collected is kept.

    `wrappers` names classes or functions as `"module:Name"`, innermost first, and each is called with the environment.
    `obs_keys` then keeps only those parts of a Dict observation. The store records both.

    `workers` processes share the steps, each with `num_envs` environments: here, or on the Ray cluster at the address
    `ray`, where the default is one for each CPU. They take `env` and `policy` by name only.
    """
    out = Path(out)
    steps = whole_number("steps", steps)
    seed = whole_number("seed", seed, 0)
    if not (0 <= epsilon <= 1 and 0 <= noise < math.inf):
        raise OffrlError(f"epsilon must be between 0 and 1 and noise at least 0, not {epsilon} and {noise}.")
    check_destination(out, append=append, overwrite=overwrite)

    # The same seed must not log the same episodes twice into one store.
    extends_store = append and out.exists()
    rows_before = len(Dataset(out)) if extends_store else 0
    root_seed = derive_seed(seed, "collect", rows_before)
    request = _Request(
        env=EnvChoice.of(env, env_args, wrappers, obs_keys),
        steps=steps,
        num_envs=num_envs,
        seed=seed,
        policy=policy,
        algo=algo,
        checkpoint=checkpoint,
        epsilon=float(epsilon),
        noise=float(noise),
    )
    writer_options = {"compress": compress, "append": append, "overwrite": overwrite}

    if ray is None and (workers is None or whole_number("workers", workers) == 1):
        rows = _collect_here(out, request, root_seed, writer_options, progress)
    else:
        plain_request = _to_plain_request(request)
        if extends_store:
            _check_appendable(out, request)
        with open_pool(workers, ray) as pool:
            rows = collect_in_parts(pool, fill_part, out, plain_request, root_seed, writer_options, progress)

    if rows == 0:
        raise KeyboardInterrupt("Nothing was collected yet.")
    if rows < steps:
        raise KeyboardInterrupt(f"{out} keeps the {rows:,} transitions collected. Add to it with --append.")
    return Dataset(out)


def fill_part(job: Job) -> Result:
    """Collect one worker's share of the steps into its own store. This runs in the worker.

    After a worker was lost, it adds only what that one had not committed, which `append` does with new seeds.
    """
    part = Path(job.pop("path"))
    env_args = decode_env_args(job.pop("env_args"))
    done = Store(part).header.rows if part.exists() else 0
    left = job.pop("steps") - done

    seed = derive_seed(job["seed"], "shared generators", done)  # for the user's policy
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if left:
        collect(out=part, steps=left, env_args=env_args, append=True, progress=False, **job)
    return {}


def _to_plain_request(request: _Request) -> dict[str, Any]:
    """Return the request as workers get it, and refuse what cannot be sent."""
    choice = request.env
    arguments = vars(request) | {"env": choice.env, "wrappers": choice.wrappers, "obs_keys": choice.obs_keys}
    plain = {name: to_plain(name, value) for name, value in arguments.items()}
    plain["env_args"] = encode_env_args(choice.args)
    if request.algo is None:  # so that it equals the request of parts that an earlier release left
        del plain["algo"]
    policy = plain["policy"]
    if is_url(policy):
        plain["policy"] = str(parse(policy))  # which refuses one that holds a secret
    elif isinstance(policy, str) and policy != "random" and Path(policy).exists():
        plain["policy"] = str(Path(policy).absolute())
    return plain


def _check_appendable(out: Path, request: _Request) -> None:
    """Open the store as if to append. One that will not take the episodes must say so before they are collected."""
    with (
        Envs(request.env) as envs,
        Writer(out, envs.schema, source={}, expected_rows=1, env=envs.record, append=True),
    ):
        pass


def _collect_here(out: Path, request: _Request, root_seed: int, writer_options: dict[str, Any], progress: bool) -> int:
    """Collect in this process, and return how many rows `out` gained."""
    steps = request.steps
    with Envs(request.env) as envs, deferred_interrupts() as interrupted:
        stepper = _make_stepper(envs, request.num_envs, root_seed)
        behave, policy_name = _make_behaviour(request, stepper, envs, derive_seed(root_seed, "actions"))

        # The first actions show whether the store needs a column for propensities.
        actions, propensity = behave(stepper.state)
        if propensity is None and isinstance(stepper.schema.action_space, Discrete):
            notify(
                "The policy gives no probability for its action, so no propensities are recorded. "
                "To record them, return (action, probability), with 1.0 if it always takes that action."
            )
        schema = replace(stepper.schema, has_propensity=propensity is not None)
        source = {
            "made_by": "collect",
            "policy": policy_name,
            "epsilon": request.epsilon,
            "noise": request.noise,
            "seed": request.seed,
        }

        with (
            Writer(out, schema, source=source, expected_rows=steps, env=envs.record, **writer_options) as writer,
            show_progress("collect", steps, progress) as report,
        ):
            recorder = Recorder(writer, stepper.lanes)
            try:
                return _record_steps(stepper, behave, (actions, propensity), recorder, steps, report, interrupted)
            finally:
                recorder.finish()


def _record_steps(
    stepper: Stepper,
    behave: Behaviour,
    first_choice: tuple[Columns, np.ndarray | None],
    recorder: Recorder,
    steps: int,
    report: Report,
    interrupted: threading.Event,
) -> int:
    """Act and record until there are `steps` rows or it is interrupted, and return how many there are."""
    actions, propensity = first_choice
    left = steps
    for turn in itertools.count(1):
        step = stepper.step(actions)
        left -= limit_to_budget(step, left)
        if propensity is not None:
            step["propensity"] = propensity
        recorder.add(step)

        if turn % TURNS_BETWEEN_REPORTS == 0 or not left:
            report(steps - left, "")
        if not left or interrupted.is_set():
            break
        stepper.restart()
        actions, propensity = behave(stepper.state)
    return steps - left


def _make_stepper(envs: Envs, num_envs: int | None, seed: int) -> Stepper:
    """Step a vector environment if one was given or the environment has its own, and else each copy in turn."""
    count = 1 if num_envs is None else whole_number("num_envs", num_envs)
    vector = envs.vector
    if vector and num_envs not in (None, vector.num_envs):
        raise OffrlError(f"num_envs is {num_envs}, but the vector environment has {vector.num_envs}. Leave it out.")
    if not vector and count > 1:
        vector = envs.native_vector(count)
    return VectorStepper(vector, seed) if vector else SerialStepper(envs.take(count), seed)


def _make_behaviour(request: _Request, stepper: Stepper, envs: Envs, seed: int) -> tuple[Behaviour, str]:
    """Return the logging policy, and a name for it in the store's provenance."""
    policy = request.policy
    if isinstance(policy, str) and policy == "random":
        if request.algo is not None:
            raise OffrlError("--algo names the learner of a run. Pass that run as --policy.")
        return RandomBehaviour(stepper.schema, stepper.lanes, seed), policy

    if isinstance(policy, str) and _FUNCTION_NAME.fullmatch(policy) and not Path(policy).exists():
        behave = function_behaviour(_import_function(policy), stepper.schema)
        name = policy
    elif callable(policy):
        behave = function_behaviour(policy, stepper.schema)
        name = getattr(policy, "__name__", type(policy).__name__)
    else:
        behave, name = _trained_behaviour(request, stepper, envs, derive_seed(seed, "draws"))
    return exploring(behave, stepper.schema, stepper.lanes, request.epsilon, request.noise, seed), name


def _import_function(name: str) -> Callable[..., Any]:
    module, attribute = name.rsplit(":", 1)
    function = getattr(import_named(module), attribute, None)
    if not callable(function):
        raise OffrlError(f'{module} has no function "{attribute}". Check the name after the colon.')
    return function


def _trained_behaviour(request: _Request, stepper: Stepper, envs: Envs, seed: int) -> tuple[Behaviour, str]:
    """Return the greedy behaviour of a run or a `Policy`, and the name of its algorithm."""
    from offrl.models.acting.actor import Actor  # imports torch, which other policies do not need
    from offrl.models.acting.policy import Policy, load_policy, model_of
    from offrl.models.matching import check_match

    policy = request.policy
    if isinstance(policy, str) and not (is_url(policy) or Path(policy).exists()):
        raise OffrlError(f'Unknown policy "{policy}". Use random, a run folder or module:function.')
    if not isinstance(policy, Policy):
        policy = load_policy(policy, request.checkpoint, algo=request.algo)
    model = model_of(policy)
    check_match(model.schema, "The policy", stepper.schema, envs.name, model.inferred)

    actor = Actor(model, stepper.lanes, seed=seed)
    space = stepper.schema.action_space
    is_certain = not model.acts_at_random  # or else its propensities are unknown
    all_actions = np.arange(space.n) + space.start if is_certain and isinstance(space, Discrete) else None

    def behave(state: Columns) -> tuple[Columns, np.ndarray | None]:
        actions = actor.greedy(state, stepper.fresh, stepper.last_step)
        if all_actions is None:
            return actions, None
        return actions, (actions["action"][:, None] == all_actions).astype(float)  # (environments, actions)

    return behave, model.algorithm.name
