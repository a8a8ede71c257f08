"""Going on online from a trained run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.data.store.reader import Store
from offrl.envs.choice import EnvChoice, EnvLike, Names
from offrl.envs.make import Envs
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike
from offrl.learners.registry import AlgoLike
from offrl.models.matching import check_match
from offrl.runs.data import find_data
from offrl.runs.folder import RunFolder
from offrl.runs.run import Run, open_folder
from offrl.settings import read_config
from offrl.training.build import Resources
from offrl.training.distributed.launcher import launcher_for
from offrl.training.request import Request, open_data, schema_for
from offrl.training.trackers import Tracker
from offrl.training.warm_start import warm_start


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
    wrappers: Names | None = None,
    obs_keys: Names | None = None,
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
    The run's `wrappers` must be named again.
    """
    files.check_writable(out, save_data)
    choice = EnvChoice.of(env, env_args, wrappers, obs_keys)
    folder = open_folder(run)
    before = folder.record
    source = folder.as_source(checkpoint)
    algorithm, resolved, parts = warm_start(folder, source["checkpoint"], algo, read_config(config) | settings)
    for option, path in [("--out", out), ("--save-data", save_data)]:
        if path is not None and files.overlap(path, folder.path):
            raise OffrlError(f"{path} overlaps {folder.path}, which fine-tuning leaves alone. Choose another {option}.")
    if algorithm.is_on_policy and (data is not None or offline_fraction):
        raise OffrlError(f"{algorithm.name} learns only from its own actions. Leave out --data and --offline-fraction.")

    store = None
    if data is not None:
        recorded_keys = before.env.obs_keys if before.env else ()
        store = store_of(open_data(data, replace(choice, recorded_keys=recorded_keys)))
    elif not algorithm.is_on_policy and offline_fraction != 0:
        store = _own_data(folder)
    if store:
        _check_actions_fit(folder, store)

    with (
        launcher_for(Path(out), progress, callback) as launcher,
        Envs.chosen(choice, before.env, folder.path) as envs,
    ):
        check_match(before.schema, folder.path, envs.schema, envs.name, before.inferred)
        request = Request(
            out=Path(out),
            overwrite=overwrite,
            mode="offline-online",
            steps=whole_number("steps", steps),
            seed=before.seed if seed is None else seed,
            settings=resolved,
            schema=replace(before.schema, has_mask=schema_for(store, envs).has_mask),
            inferred=before.inferred,
            env=envs.record,
            source=source,
            offline_fraction=offline_fraction,
            save_data=save_data,
            device=device,
            engine=engine,
            threads=threads,
        )
        launcher.start(request, Resources(algorithm=algorithm, parts=parts, data=store, envs=envs))
    return Run(out, parts | {"algo": algorithm.learner})


def _own_data(run: RunFolder) -> Store | None:
    """Open the dataset that a run was trained on, as it is now."""
    if run.record.data is None:
        return None
    store = find_data(run.path, run.record.data, "Pass --data, or --offline-fraction 0.")
    if store.header.fingerprint() != run.record.data["fingerprint"]:
        notify(f"{store.address} has changed since {run.address} was trained on it. Using it as it is now.")
    return store


def _check_actions_fit(run: RunFolder, data: Store) -> None:
    """Check the data against the run too, whose network may know fewer actions than the environment has."""
    schema = run.record.schema
    stored = data.header.schema
    actions_only = replace(schema, action_space=stored.action_space, encoding=stored.encoding)
    check_match(actions_only, data.origin.path, schema, run.path, data.header.inferred)
