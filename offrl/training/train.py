"""`train` and `finetune`: checking what the caller asks for, and turning it into a plan."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from offrl.data import spaces
from offrl.data.dataset import Dataset, as_dataset, store_of
from offrl.data.header import Schema
from offrl.data.writer import check_destination
from offrl.envs.make import EnvLike, Envs
from offrl.errors import OffrlError, notify, unknown, whole_number
from offrl.files import PathLike
from offrl.learners.registry import Algorithm, find_algorithm
from offrl.nets.devices import resolve_device
from offrl.settings import declared
from offrl.training.checkpoints import Checkpoints
from offrl.training.launch import check_out, launch
from offrl.training.matching import check_match
from offrl.training.model import check_action_space
from offrl.training.plan import Plan
from offrl.training.run import Run, as_run, parts_for, plan_of
from offrl.training.settings import LoopSettings, known_settings, parse, read_config, resolve, split_parts

MODES = ("online", "offline", "offline-online")
DEFAULT_UPDATES = 20_000


def train(
    algo: str,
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
    seed: int = 0,
    device: str | torch.device = "cpu",
    engine: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train offline on `data`, online in `env` for `steps`, or one and then the other, into the folder `out`.

    The offline budget is `updates` or `epochs`. Without `steps`, an environment serves only for evaluation;
    it defaults to the one that `data` came from. `save_data` names a store for all that is experienced online.

    Other keyword arguments are settings, which override those in the TOML file `config`, or your own parts:
    `network`, `encoder`, `optimizer`, `loss`. Modules are copied, so yours stay as they are.
    """
    algorithm = find_algorithm(algo)
    given, parts = split_parts(algorithm, read_config(config) | settings)
    mode = _mode(mode, data is not None, updates, epochs, steps)
    usual = dict(algorithm.learner.WARM_START) if mode == "offline-online" else {}
    resolved = resolve(algorithm, usual | ({"sampler": "shuffle"} if epochs or mode == "offline" else {}), given)
    dataset = None if data is None else as_dataset(data)
    if dataset is not None and epochs is not None:
        updates = max(math.ceil(round(epochs * len(dataset) / resolved.learner.batch_size, 6)), 1)  # 1.1 * 100 > 110
    updates = 0 if dataset is None else whole_number("updates", DEFAULT_UPDATES if updates is None else updates)
    steps = 0 if steps is None else whole_number("steps", steps)
    if mode == "online" and steps <= resolved.replay.warmup:
        notify(f"All {steps:,} steps fall within warmup={resolved.replay.warmup}, so nothing will be learned.")

    with ExitStack() as stack:
        recorded = None if dataset is None else store_of(dataset).header.env
        owner = None if dataset is None else dataset.path
        envs = None
        if env is not None or steps:
            envs = stack.enter_context(Envs.chosen(env, env_args, recorded, owner))
        elif recorded and resolved.loop.eval_every != 0:
            try:
                envs = stack.enter_context(Envs.chosen(None, env_args, recorded, owner))
            except OffrlError as error:
                notify(f"Training without evaluation. {error}")
        schema = _schema(dataset, envs)
        check_action_space(algorithm, schema.action_space)
        plan = Plan(
            algo=algorithm.name,
            mode=mode,
            updates=updates,
            steps=steps,
            settings=resolved.flat(),
            parts=sorted(parts),
            schema=schema,
            env=envs.record if envs else recorded,
            inferred=list(store_of(dataset).header.inferred) if dataset is not None and not envs else [],
            source=None,
            **_common(
                Path(out), schema, dataset, steps, offline_fraction, save_data, seed, device, engine, threads, overwrite
            ),
        )
        launch(
            plan, Path(out), parts=parts, data=dataset, envs=envs, weights=None, overwrite=overwrite, progress=progress
        )
    return Run(out, parts)


def finetune(
    run: Run | PathLike,
    *,
    out: PathLike,
    steps: int,
    algo: str | None = None,
    checkpoint: str | int = "last",
    data: Dataset | PathLike | None = None,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    offline_fraction: float | None = None,
    save_data: PathLike | None = None,
    config: PathLike | None = None,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    engine: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Go on online from a run's weights, targets and normalisers, into a new folder. `run` is left alone.

    A share `offline_fraction` of each batch (half, by default) comes from the run's dataset. The algorithm,
    settings, dataset, environment and seed are the run's unless given.
    """
    run = as_run(run)
    before, checkpoints = plan_of(run), Checkpoints(run.path)
    algorithm, number = find_algorithm(algo or before.algo), checkpoints.find(checkpoint)
    check_action_space(algorithm, before.schema.action_space)
    given, parts = split_parts(algorithm, read_config(config) | settings)
    parts = {name: part for name, part in parts_for(run, parts, tuple(given)).items() if name not in given}
    resolved = resolve(algorithm, algorithm.learner.WARM_START, _inherited(before, algorithm, given), given)
    for option, path in [("--out", out), ("--save-data", save_data)]:
        if path is not None and (_is_within(path, run) or _is_within(run, path)):
            raise OffrlError(f"{path} overlaps {run.path}, which fine-tuning leaves alone. Choose another {option}.")
    dataset = as_dataset(data) if data is not None else None if offline_fraction == 0 else _dataset_of(run)
    if dataset is not None:  # the network may know fewer actions than the environment has
        header = store_of(dataset).header
        actions_only = replace(before.schema, action_space=header.schema.action_space)
        check_match(actions_only, dataset.path, before.schema, run.path, header.inferred)

    with ExitStack() as stack:
        envs = stack.enter_context(Envs.chosen(env, env_args, before.env, run.path))
        check_match(before.schema, run.path, envs.schema(), envs.name, before.inferred)
        steps, seed = whole_number("steps", steps), before.seed if seed is None else seed
        schema = replace(before.schema, has_mask=_schema(dataset, envs).has_mask)
        plan = replace(
            before,
            algo=algorithm.name,
            mode="offline-online",
            updates=0,
            steps=steps,
            settings=resolved.flat(),
            parts=sorted(parts),
            schema=schema,
            env=envs.record,
            source={"run": str(run.path.resolve()), "checkpoint": number},
            **_common(
                Path(out), schema, dataset, steps, offline_fraction, save_data, seed, device, engine, threads, overwrite
            ),
        )
        weights = checkpoints.weights(number)
        launch(
            plan,
            Path(out),
            parts=parts,
            data=dataset,
            envs=envs,
            weights=weights,
            overwrite=overwrite,
            progress=progress,
        )
    return Run(out, parts)


def _is_within(path: PathLike, folder: PathLike) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def _mode(asked: str | None, has_data: bool, updates: object, epochs: float | None, steps: object) -> str:
    if asked is not None and asked not in MODES:
        raise unknown("mode", asked, MODES)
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
    return mode


def _schema(dataset: Dataset | None, envs: Envs | None) -> Schema:
    """The spaces to build a model for: the environment's if there is one, as a dataset's may be guessed."""
    if dataset is None:
        assert envs is not None
        return envs.schema()
    header = store_of(dataset).header
    if envs is None:
        return replace(header.schema, has_propensity=False)
    schema = envs.schema()
    check_match(header.schema, dataset.path, schema, envs.name, header.inferred)
    return replace(schema, has_mask=schema.has_mask or header.schema.has_mask)


def _common(
    out: Path,
    schema: Schema,
    dataset: Dataset | None,
    steps: int,
    offline_fraction: float | None,
    save_data: PathLike | None,
    seed: int,
    device: str | torch.device,
    engine: str,
    threads: int | None,
    overwrite: bool,
) -> dict[str, Any]:
    """The fields of a plan that training and fine-tuning fill alike."""
    if dataset is not None and len(dataset) == 0:
        raise OffrlError(f"{dataset.path} has no transitions. Add some with `offrl collect --append`.")
    check_out(out, overwrite, dataset.path if dataset is not None else None)
    if offline_fraction is not None and not 0 <= offline_fraction <= 1:
        raise OffrlError(f"offline_fraction must be between 0 and 1, not {offline_fraction}.")
    if offline_fraction and (dataset is None or not steps):
        raise OffrlError("--offline-fraction mixes a dataset into online training. Pass --data and --steps.")
    if save_data is not None:
        if not steps:
            raise OffrlError("--save-data keeps what is experienced online. Pass --steps.")
        if dataset is not None and Path(save_data).resolve() == dataset.path.resolve():
            raise OffrlError(f"--save-data would replace {dataset.path}, which this run reads. Choose another name.")
        if _is_within(out, save_data):
            raise OffrlError(f"--save-data would replace the run folder {out}. Choose another name.")
        check_destination(Path(save_data), overwrite=overwrite)
    if threads is None:  # more threads only pay for convolutions
        has_images = any(spaces.is_image(leaf) for leaf in schema.observed().values())
        threads = torch.get_num_threads() if has_images else 1
    data = None
    if dataset is not None:
        path = dataset.path.resolve()
        data = {"path": str(path), "relative": os.path.relpath(path, out.resolve()), "fingerprint": dataset.fingerprint}
    return {
        "data": data,
        "offline_fraction": float((0.5 if data and steps else 0) if offline_fraction is None else offline_fraction),
        "save_data": None if save_data is None else str(Path(save_data).resolve()),
        "seed": whole_number("seed", seed, 0),
        "device": str(resolve_device(device)),
        "engine": engine,
        "threads": whole_number("threads", threads),
    }


def _inherited(before: Plan, algorithm: Algorithm, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a fine-tuning run takes over from its source."""
    known, source = known_settings(algorithm), find_algorithm(before.algo)
    old, source_defaults = parse(source, before.settings), resolve(source).flat()
    for name, value in parse(algorithm, given).items():
        if known[name].structural and old.get(name, value) != value:
            raise OffrlError(f"{name} is {old[name]} in the source run and shapes its weights, so it cannot change.")
    renewed = {*algorithm.learner.WARM_START, *(name for name in declared(LoopSettings) if name.endswith("_every"))}
    if algorithm != source:
        renewed |= {*source.defining, *algorithm.defining}
    if algorithm.learner is not source.learner:  # one learner's defaults may not suit another
        renewed |= {name for name in old if old[name] == source_defaults[name]}
    return {
        name: value for name, value in old.items() if name in known and (known[name].structural or name not in renewed)
    }


def _dataset_of(run: Run) -> Dataset | None:
    """The run's dataset, which may have been moved along with it."""
    if (record := plan_of(run).data) is None:
        return None
    paths = [Path(os.path.normpath(run.path.resolve() / record["relative"])), Path(record["path"])]
    found = [Dataset(path) for path in paths if path.exists()]
    if not found:
        raise OffrlError(
            f"{run.path} was trained on {record['path']}, which is gone. Pass --data, or --offline-fraction 0."
        )
    same = [dataset for dataset in found if dataset.fingerprint == record["fingerprint"]]
    if not same:
        notify(f"{found[0].path} has changed since {run.path} was trained on it. Using it as it is now.")
    return (same or found)[0]
