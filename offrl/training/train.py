"""Starting a run."""

import math
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from offrl.data.dataset import Dataset, store_of
from offrl.envs.make import EnvLike, Envs
from offrl.errors import OffrlError, notify, unknown, whole_number
from offrl.files import PathLike, check_writable
from offrl.learners.registry import AlgoLike, Algorithm, find_algorithm
from offrl.models.settings import ReplaySettings, find_preset, parse, resolve, split_parts
from offrl.runs.run import Run
from offrl.settings import read_config
from offrl.training.build import Materials, launch
from offrl.training.distributed.rendezvous import meet
from offrl.training.distributed.updater import own_device
from offrl.training.request import Request, check_goes_online, make_plan, open_data, schema_for
from offrl.training.trackers import Tracker

MODES = ("online", "offline", "offline-online")
DEFAULT_UPDATES = 20_000


def train(
    algo: AlgoLike,
    *,
    out: PathLike,
    data: Dataset | PathLike | None = None,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    updates: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    mode: str | None = None,
    offline_fraction: float | None = None,
    save_data: PathLike | None = None,
    config: PathLike | None = None,
    preset: bool = True,
    seed: int = 0,
    device: str | torch.device = "cpu",
    engine: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    callback: Tracker | None = None,
    **settings: Any,
) -> Run:
    """Train offline on `data`, online in `env` for `steps`, or one and then the other, into the folder `out`.

    `algo` is a name or your own `Learner` class. The offline budget is `updates` or `epochs`. Without `steps`, an
    environment serves only for evaluation; it defaults to the one that `data` came from. `save_data` names a store
    for all that is experienced online. `callback` gets each row of metrics as a dict.

    Other keyword arguments are settings, which override the TOML file `config` and then any preset for the
    environment, or your own parts: `network`, `actor`, `critic`, `encoder`, `init`, `optimizer`, `loss`.

    Under torchrun, ranks that pass the same `out` share each batch of an offline run, and each gets the run back.
    """
    check_writable(out, save_data)
    with meet(out) as ranks, ExitStack() as stack:
        device, progress = own_device(device, ranks), progress and ranks.leads
        algorithm = find_algorithm(algo)
        given, parts = split_parts(algorithm, read_config(config) | settings)
        if env is not None and all(value is None for value in (data, steps, updates, epochs, mode)):
            raise OffrlError("--steps is missing. Say for how many steps to train in the environment, or pass --data.")
        mode = _mode(algorithm, mode, data is not None, updates, epochs, steps)
        usual = dict(algorithm.learner.WARM_START) if mode == "offline-online" else {}
        usual |= {"sampler": "shuffle"} if epochs or mode == "offline" else {}
        resolved = resolve(algorithm, usual, given)
        dataset = None if data is None else open_data(data, env, env_args)
        if dataset is not None and epochs is not None:
            # It is rounded first because 1.1 * 100 > 110.
            updates = max(math.ceil(round(epochs * len(dataset) / resolved.learner.batch_size, 6)), 1)
        updates = 0 if dataset is None else whole_number("updates", DEFAULT_UPDATES if updates is None else updates)
        steps = 0 if steps is None else whole_number("steps", steps)

        header, envs = None if dataset is None else store_of(dataset).header, None
        recorded, owner = header.env if header else None, None if dataset is None else dataset.path
        if env is not None or steps:
            envs = stack.enter_context(Envs.chosen(env, env_args, recorded, owner))
        elif recorded and resolved.loop.eval_every != 0:
            try:
                envs = stack.enter_context(Envs.chosen(None, env_args, recorded, owner))
            except OffrlError as error:
                notify(f"Training without evaluation. {error}")
        tuned = find_preset(algorithm, envs.name) if preset and envs and mode == "online" else {}
        resolved = resolve(algorithm, usual, tuned, given)

        using = Materials(algorithm, parts, dataset, envs, callback, progress)
        plan = make_plan(
            Request(Path(out), offline_fraction, save_data, seed, device, engine, threads, overwrite),
            using,
            resolved,
            schema_for(dataset, envs),
            steps,
            mode=mode,
            updates=updates,
            env=envs.record if envs else recorded,
            inferred=list(header.inferred) if header and not envs else [],
            preset=bool(tuned),
        )
        overridden = given.keys() | algorithm.learner.implied(parse(algorithm, given)).keys()
        if envs and progress and (used := [f"{name}={tuned[name]}" for name in tuned if name not in overridden]):
            print(f"Using the preset for {envs.name} (--no-preset turns it off): {' '.join(used)}", file=sys.stderr)
        if mode == "online" and isinstance(resolved.feed, ReplaySettings) and steps <= resolved.feed.warmup:
            notify(f"All {steps:,} steps fall within warmup={resolved.feed.warmup}, so nothing will be learned.")
        launch(plan, Path(out), using, overwrite=overwrite)
    return Run(out, parts | {"algo": algo})


def _mode(
    algorithm: Algorithm, asked: str | None, has_data: bool, updates: object, epochs: float | None, steps: object
) -> str:
    if asked is not None and asked not in MODES:
        raise unknown("mode", asked, MODES)
    if algorithm.is_on_policy and (has_data or asked in MODES[1:]):
        raise OffrlError(
            f"{algorithm.name} learns only from its own actions, so it cannot train on a dataset. "
            f"Train bc on the data, then run `offrl finetune RUN --algo {algorithm.name}`."
        )
    if updates is not None and epochs is not None:
        raise OffrlError("--updates and --epochs both set the offline budget. Pass only one.")
    if epochs is not None and not 0 < epochs < math.inf:
        raise OffrlError(f"epochs must be above 0, not {epochs}.")
    if not has_data and (updates is not None or epochs is not None):
        raise OffrlError("--updates and --epochs count offline training. Pass --data, or use --steps to train online.")
    if not has_data and steps is None and asked is None:
        raise OffrlError("There is nothing to train on. Pass --data, or --env and --steps, or all three.")
    mode = "online" if not has_data else "offline" if steps is None else "offline-online"
    if asked is not None and (asked != mode or not (has_data or steps)):
        needs = {"online": "--steps and no --data", "offline": "--data and no --steps"}
        raise OffrlError(f"--mode {asked} takes {needs.get(asked, '--data and --steps')}.")
    if steps is not None:
        check_goes_online(algorithm)
    return mode
