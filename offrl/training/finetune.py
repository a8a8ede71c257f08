"""Going on from a trained run: offline, online, or one and then the other."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.data.schema.schema import Schema
from offrl.data.store.reader import Store
from offrl.envs.choice import EnvChoice, EnvLike, Names
from offrl.envs.make import Envs
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike
from offrl.learners.registry import AlgoLike, Algorithm
from offrl.models.matching import check_match
from offrl.models.settings import Settings
from offrl.runs.data import find_data
from offrl.runs.folder import RunFolder
from offrl.runs.record import Record
from offrl.runs.run import Run, open_folder
from offrl.settings import read_config
from offrl.training.build import Resources
from offrl.training.distributed.launcher import launcher_for
from offrl.training.request import Request, open_data, open_envs, schema_for, translate_labels
from offrl.training.trackers import Tracker
from offrl.training.warm_start import warm_start


def finetune(
    run: Run | PathLike,
    *,
    out: PathLike,
    steps: int | None = None,
    updates: int | None = None,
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
    """Go on from a run's weights, targets and normalisers, into a new folder. `run` is left alone.

    It makes `updates` offline on `data`, then takes `steps` online; pass either or both. Online, a share
    `offline_fraction` of each batch (half, by default) comes from the dataset. The algorithm, settings, dataset,
    environment and seed are the run's unless given. With `steps`, a `bc` run goes on as `ppo`, which uses no dataset.
    The run's `wrappers`, and your own learner as `algo`, must be named again.
    """
    files.check_writable(out, save_data)
    if steps is None and updates is None:
        raise OffrlError("Say how to go on: --updates N offline, --steps N online, or both.")
    steps = 0 if steps is None else whole_number("steps", steps)
    is_offline_first = updates is not None
    updates = whole_number("updates", updates, 0) if is_offline_first else 0
    choice = EnvChoice.of(env, env_args, wrappers, obs_keys)
    folder = open_folder(run)
    before = folder.record
    source = folder.as_source(checkpoint)
    given = read_config(config) | settings
    algorithm, resolved, parts = warm_start(folder, source["checkpoint"], algo, given, online=steps > 0)
    for option, path in [("--out", out), ("--save-data", save_data)]:
        if path is not None and files.overlap(path, folder.path):
            raise OffrlError(f"{path} overlaps {folder.path}, which fine-tuning leaves alone. Choose another {option}.")
    _check_learns_from_data(algorithm, is_offline_first, data is not None or bool(offline_fraction))

    store = None
    if data is not None:
        recorded_keys = before.env.obs_keys if before.env else ()
        store = store_of(open_data(data, replace(choice, recorded_keys=recorded_keys)))
    elif is_offline_first:
        store = _own_data(folder, "Pass --data.")
    elif not algorithm.is_on_policy and offline_fraction != 0:
        store = _own_data(folder, "Pass --data, or --offline-fraction 0.")
    if is_offline_first and store is None:
        raise OffrlError(f"--updates counts offline training, and {folder.address} has no dataset. Pass --data.")

    translated = None
    fraction_seed = None
    if store:
        translated = translate_labels(store, before.schema)
        _check_actions_fit(folder, translated or store)
        _warn_of_new_labels(folder, store)
        if not steps and before.data and before.data["fingerprint"] == store.header.fingerprint():
            resolved = _on_same_episodes(before, resolved, given)
            fraction_seed = before.or_seed(before.fraction_seed)

    recorded_env = before.env
    env_owner = folder.path
    if recorded_env is None and store and not steps:
        recorded_env = store.header.env
        env_owner = store.origin.path
    with launcher_for(Path(out), progress, callback) as launcher, ExitStack() as stack:
        envs = open_envs(choice, recorded_env, env_owner, steps, resolved)
        if envs:
            stack.enter_context(envs)
        request = Request(
            out=Path(out),
            overwrite=overwrite,
            mode="offline-online" if steps else "offline",
            updates=updates,
            steps=steps,
            seed=before.seed if seed is None else seed,
            settings=resolved,
            schema=_matched_schema(folder, translated or store, envs),
            inferred=before.inferred,
            env=envs.record if envs else recorded_env,
            source=source,
            fraction_seed=fraction_seed,
            offline_fraction=offline_fraction,
            save_data=save_data,
            device=device,
            engine=engine,
            threads=threads,
        )
        resources = Resources(algorithm=algorithm, parts=parts, data=store, translated=translated, envs=envs)
        launcher.start(request, resources)
    return Run(out, parts | {"algo": algorithm.learner})


def _check_learns_from_data(algorithm: Algorithm, is_offline_first: bool, mixes_data: bool) -> None:
    if not algorithm.is_on_policy:
        return
    cause = f"{algorithm.name} learns only from its own actions."
    if is_offline_first:
        raise OffrlError(f"{cause} Leave out --updates, or name another learner with --algo.")
    if mixes_data:
        raise OffrlError(f"{cause} Leave out --data and --offline-fraction.")


def _own_data(run: RunFolder, remedy: str) -> Store | None:
    """Open the dataset that a run was trained on, as it is now. `remedy` is the advice if that is gone."""
    if run.record.data is None:
        return None
    store = find_data(run.path, run.record.data, remedy)
    if store.header.fingerprint() != run.record.data["fingerprint"]:
        notify(f"{store.address} has changed since {run.address} was trained on it. Using it as it is now.")
    return store


def _on_same_episodes(record: Record, settings: Settings, given: Mapping[str, Any]) -> Settings:
    """Keep a run's choice among its own data's episodes, so that none that it learned from is held out."""
    choice: dict[str, Any] = {
        "holdout": record.settings.get("holdout", settings.loop.holdout),
        "holdout_seed": record.or_seed(record.holdout_seed),
        "data_fraction": record.data_fraction,
    }
    kept = {name: value for name, value in choice.items() if name not in given}
    return replace(settings, loop=replace(settings.loop, **kept))


def _matched_schema(run: RunFolder, data: Store | None, envs: Envs | None) -> Schema:
    """Check that the run, the data and the environment belong together, and return the new run's schema."""
    schema = run.record.schema
    if envs:
        check_match(schema, run.path, envs.schema, envs.name, run.record.inferred)
        return replace(schema, has_mask=schema_for(data, envs).has_mask)
    assert data is not None
    check_match(data.header.schema, data.origin.path, schema, run.path, data.header.inferred)
    return replace(schema, has_mask=schema.has_mask or data.header.schema.has_mask)


def _warn_of_new_labels(run: RunFolder, data: Store) -> None:
    """Warn of each feature in which the data lists labels that the run's network has no input for."""
    known = run.record.schema.encoding
    found = data.header.schema.encoding
    if known is None or found is None:
        return
    for known_field, field in zip(known.texts, found.texts, strict=True):
        new = sorted(set(field.labels or ()) - set(known_field.labels or ()))
        if new:
            notify(
                f'{data.address}: "{field.name}" has labels that {run.address} has no input for, such as "{new[0]}". '
                "They count as missing. To learn about them, merge the logs and train anew."
            )


def _check_actions_fit(run: RunFolder, data: Store) -> None:
    """Check the data against the run too, whose network may know fewer actions than the environment has."""
    schema = run.record.schema
    stored = data.header.schema
    actions_only = replace(schema, action_space=stored.action_space, encoding=stored.encoding)
    check_match(actions_only, data.origin.path, schema, run.path, data.header.inferred)
