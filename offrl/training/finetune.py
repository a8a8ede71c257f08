"""Going on online from a trained run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.envs.make import EnvLike, Envs
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike
from offrl.learners.iql import IQL
from offrl.learners.registry import ALGORITHMS, AlgoLike, Algorithm, find_algorithm
from offrl.learners.td3 import TD3
from offrl.models.matching import check_match
from offrl.models.model import action_kind, check_action_space
from offrl.models.settings import Settings, known_settings, parse, resolve, split_parts
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.run import Run, algorithm_of, as_run, origin_record, parts_for, plan_of, run_address
from offrl.settings import read_config
from offrl.training.build import Materials, launch
from offrl.training.request import Request, check_goes_online, find_data, make_plan, open_data, schema_for
from offrl.training.trackers import Tracker

NOT_INHERITED = ("eval_every", "checkpoint_every", "log_every", "stop_return", "actor_warmup", "holdout", "best_by")


def finetune(
    run: Run | PathLike,
    *,
    out: PathLike,
    steps: int,
    algo: AlgoLike | None = None,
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
    callback: Tracker | None = None,
    **settings: Any,
) -> Run:
    """Go on online from a run's weights, targets and normalisers, into a new folder. `run` is left alone.

    A share `offline_fraction` of each batch (half, by default) comes from the run's dataset. The algorithm, settings,
    dataset, environment and seed are the run's unless given. A `bc` run goes on as `ppo`, which uses no dataset.
    """
    files.check_writable(out, save_data)
    run = as_run(run)
    before, number = plan_of(run), Checkpoints(run.path).find(checkpoint)
    algorithm, resolved, parts = warm_start(run, algo, read_config(config) | settings)
    for option, path in [("--out", out), ("--save-data", save_data)]:
        if path is not None and files.overlap(path, run):
            raise OffrlError(f"{path} overlaps {run.path}, which fine-tuning leaves alone. Choose another {option}.")
    if algorithm.is_on_policy and (data is not None or offline_fraction):
        raise OffrlError(f"{algorithm.name} learns only from its own actions. Leave out --data and --offline-fraction.")
    data = None if data is None else open_data(data, env, env_args)
    dataset = None if algorithm.is_on_policy or (data is None and offline_fraction == 0) else _dataset(run, data)

    with Envs.chosen(env, env_args, before.env, run.path) as envs:
        check_match(before.schema, run.path, envs.schema(), envs.name, before.inferred)
        using = Materials(algorithm, parts, dataset, envs, callback, progress)
        seed = before.seed if seed is None else seed
        plan = make_plan(
            Request(Path(out), offline_fraction, save_data, seed, device, engine, threads, overwrite),
            using,
            resolved,
            replace(before.schema, has_mask=schema_for(dataset, envs).has_mask),
            whole_number("steps", steps),
            mode="offline-online",
            env=envs.record,
            inferred=before.inferred,
            source=origin_record(run, number),
        )
        launch(plan, Path(out), using, overwrite=overwrite)
    return Run(out, parts | ({} if algorithm.is_built_in else {"algo": algorithm.learner}))


def warm_start(
    run: Run, algo: AlgoLike | None, arguments: Mapping[str, Any], *defaults: Mapping[str, Any]
) -> tuple[Algorithm, Settings, dict[str, Any]]:
    """The algorithm, settings and user's parts with which a run goes on online."""
    before = plan_of(run)
    source = algorithm_of(run, {"algo": algo} if isinstance(algo, type) and "algo" in before.parts else {})
    algorithm = find_algorithm(algo) if algo else ALGORITHMS["ppo"] if source is ALGORITHMS["bc"] else source
    check_goes_online(algorithm)
    check_action_space(algorithm, before.schema.action_space)
    if not _can_follow(source, algorithm):
        kind = action_kind(before.schema.action_space)
        able = [
            name for name, other in ALGORITHMS.items() if _can_follow(source, other) and kind in other.learner.ACTIONS
        ]
        raise OffrlError(
            f"{algorithm.name} cannot act with the networks of {source.name}. Use one of: {', '.join(able)}."
        )
    if algorithm.learner.POLICY != source.learner.POLICY:
        notify(f"{algorithm.name} acts with only a part of the {source.name} policy, so it may not start as well.")

    given, parts = split_parts(algorithm, arguments)
    # A critic is another kind of module in another learner, so only what the policy is made of has to carry over.
    kept = algorithm.learner.PARTS if algorithm.learner is source.learner else ("network", "actor", "encoder")
    kept = tuple(name for name in kept if name in algorithm.learner.PARTS and name not in given)
    parts = parts_for(run, parts, kept) | parts
    inherited = _inherited(source, before.settings, algorithm, given)
    if algorithm.learner is TD3 and source.learner not in (TD3, IQL):  # new critics would lead the actor astray
        inherited["actor_warmup"] = 2000
    return algorithm, resolve(algorithm, algorithm.learner.WARM_START, inherited, *defaults, given), parts


def _can_follow(source: Algorithm, algorithm: Algorithm) -> bool:
    policy = set(algorithm.learner.POLICY)
    is_part = algorithm.learner is source.learner or (bool(policy) and policy <= set(source.learner.POLICY))
    return is_part and algorithm.can_explore


def _inherited(
    source: Algorithm, settings: Mapping[str, Any], algorithm: Algorithm, given: Mapping[str, Any]
) -> dict[str, Any]:
    known, old, source_defaults = known_settings(algorithm), parse(source, settings), resolve(source).flat()
    for name, value in parse(algorithm, given).items():
        if known[name].structural and old.get(name, value) != value:
            raise OffrlError(f"{name} is {old[name]} in the source run and shapes its weights, so it cannot change.")
    untouched = {name for name in old if old[name] == source_defaults[name]}
    renewed = {*NOT_INHERITED, *(untouched & algorithm.learner.WARM_START.keys())}
    if algorithm != source:
        renewed |= {*source.defining, *algorithm.defining}
    if algorithm.learner is not source.learner:  # one learner's defaults may not suit another
        renewed |= untouched
    return {name: old[name] for name in old if name in known and (known[name].structural or name not in renewed)}


def _dataset(run: Run, data: Dataset | None) -> Dataset | None:
    before = plan_of(run)
    if data is not None:
        dataset = data
    elif before.data is None:
        return None
    else:
        dataset = find_data(run.path, before.data, "Pass --data, or --offline-fraction 0.")
        if dataset.fingerprint != before.data["fingerprint"]:
            changed = f"{store_of(dataset).address} has changed since {run_address(run)} was trained on it"
            notify(f"{changed}. Using it as it is now.")
    header = store_of(dataset).header  # the network may know fewer actions than the environment has
    actions_only = replace(before.schema, action_space=header.schema.action_space, encoding=header.schema.encoding)
    check_match(actions_only, dataset.path, before.schema, run.path, header.inferred)
    return dataset
