"""Finishing a run that was stopped."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from offrl.data.dataset import Dataset
from offrl.data.store.reader import Store
from offrl.envs.make import EnvLike, Envs
from offrl.errors import OffrlError, notify
from offrl.files import PathLike, check_writable
from offrl.models.loading import algorithm_of, check_parts
from offrl.models.matching import check_match
from offrl.runs.data import find_data
from offrl.runs.folder import RunFolder
from offrl.runs.run import Run, check_names_a_run, open_folder, open_run
from offrl.training.build import Resources
from offrl.training.distributed.launcher import launcher_for
from offrl.training.trackers import Tracker


def resume(
    run: Run | PathLike,
    *,
    env: EnvLike | None = None,
    data: Dataset | PathLike | None = None,
    progress: bool = True,
    callback: Tracker | None = None,
    **parts: Any,
) -> Run:
    """Finish a run from its last checkpoint, with the weights and metrics that it would have had if never stopped.

    `env` and `data` are needed only if the run cannot find its own. `parts` are your own modules, and `algo` your own
    learner class, as they were passed to `train`.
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
        store = _same_data(folder, data)
        own_parts = folder.own_parts(parts, algorithm.learner.PARTS)
        envs = None
        if record.steps or record.evaluates:
            envs = stack.enter_context(Envs.chosen(env, None, record.env, folder.path))
            check_match(record.schema, folder.path, envs.schema, envs.name, record.inferred)
        launcher.resume(record, Resources(algorithm=algorithm, parts=own_parts, data=store, envs=envs))
    return Run(folder.path, own_parts | {"algo": algorithm.learner})


def _same_data(run: RunFolder, given: Dataset | PathLike | None) -> Store | None:
    """Return the very data that the run began with, if it had any."""
    if run.record.data is None:
        return None
    store = find_data(run.path, run.record.data, "Pass --data.", given)
    if store.header.fingerprint() != run.record.data["fingerprint"]:
        raise OffrlError(f"{store.origin.path} is not the data that {run.path} began with. Pass that with --data.")
    return store
