"""Finishing a run that was stopped."""

import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from offrl.data.dataset import Dataset
from offrl.data.store.reader import Store
from offrl.engines.choose import checked_device
from offrl.envs.choice import EnvChoice, EnvLike, Names, wrapper_options
from offrl.envs.make import Envs
from offrl.errors import OffrlError, notify
from offrl.files import PathLike, check_writable
from offrl.models.loading import algorithm_of, check_parts
from offrl.models.matching import check_match
from offrl.runs.data import find_data
from offrl.runs.folder import RunFolder
from offrl.runs.record import Record
from offrl.runs.run import Run, check_names_a_run, open_folder, open_run
from offrl.training.build import Resources
from offrl.training.distributed.launcher import launcher_for
from offrl.training.request import translate_labels
from offrl.training.trackers import Tracker


def resume(
    run: Run | PathLike,
    *,
    env: EnvLike | None = None,
    wrappers: Names | None = None,
    obs_keys: Names | None = None,
    data: Dataset | PathLike | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    callback: Tracker | None = None,
    **parts: Any,
) -> Run:
    """Finish a run from its last checkpoint, with the weights and metrics that it would have had if never stopped.

    `env`, `obs_keys` and `data` are needed only if the run cannot find its own. `wrappers`, your own modules as
    `parts`, and your own learner as `algo` must be as they were passed to `train`.

    `device` moves the run, as from a GPU to the CPU. Its engine is then chosen again, and rounding differs.
    """
    check_names_a_run(run)
    with launcher_for(Path(run), progress, callback) as launcher, ExitStack() as stack:
        run = open_run(run)
        folder = open_folder(run)
        record = folder.record
        algorithm = algorithm_of(folder, parts)
        check_parts(algorithm, parts)
        if record.mode == "agent":
            raise OffrlError(
                f"{folder.path} was saved by an Agent, which has no loop to resume. Use Agent.load or finetune."
            )
        if folder.checkpoints.index().get("finished"):
            notify(f"{folder.address} is finished already. To train it further, use `offrl finetune`.")
            return run

        check_writable(folder.path)
        if device is not None:
            record = _on_device(record, device)
        store = _same_data(folder, data)
        translated = translate_labels(store, record.schema) if store else None
        own_parts = folder.own_parts(parts, algorithm.learner.PARTS)
        envs = None
        if record.steps or record.evaluates:
            choice = EnvChoice.of(env, None, wrappers, obs_keys)
            _check_same_wrappers(folder, choice)
            envs = stack.enter_context(Envs.chosen(choice, record.env, folder.path))
            check_match(record.schema, folder.path, envs.schema, envs.name, record.inferred)
        resources = Resources(algorithm=algorithm, parts=own_parts, data=store, translated=translated, envs=envs)
        launcher.resume(record, resources, moves=record.device != folder.record.device)
    return Run(folder.path, own_parts | {"algo": algorithm.learner})


def _on_device(record: Record, device: str | torch.device) -> Record:
    """Return the record for going on with this device. Eager stays if it was asked for, as a trace may be wrong."""
    name = checked_device(device, "auto")
    if name == record.device:
        return record
    needs_eager = (record.requested_engine or record.engine) == "eager"
    return replace(record, device=name, engine="eager" if needs_eager else "auto")


def _check_same_wrappers(run: RunFolder, choice: EnvChoice) -> None:
    """Refuse other wrappers than the run began with, as its record would no longer be true."""
    recorded = run.record.env
    if recorded and choice.wrappers not in (None, recorded.wrappers):
        remedy = (
            f"Pass {shlex.join(wrapper_options(recorded.wrappers))}" if recorded.wrappers else "Leave out --wrapper"
        )
        raise OffrlError(f"{run.path} did not begin with these wrappers. {remedy}.")


def _same_data(run: RunFolder, given: Dataset | PathLike | None) -> Store | None:
    """Return the very data that the run began with, if it had any."""
    if run.record.data is None:
        return None
    store = find_data(run.path, run.record.data, "Pass --data.", given)
    if store.header.fingerprint() != run.record.data["fingerprint"]:
        raise OffrlError(f"{store.origin.path} is not the data that {run.path} began with. Pass that with --data.")
    return store
