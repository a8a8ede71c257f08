"""Finishing a run that was stopped."""

from contextlib import ExitStack
from typing import Any

from offrl.data.dataset import Dataset
from offrl.envs.make import EnvLike, Envs
from offrl.errors import OffrlError, notify
from offrl.files import PathLike, check_writable
from offrl.models.matching import check_match
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.run import Run, algorithm_of, as_run, check_parts, parts_for, plan_of, run_address
from offrl.training.build import Materials, launch
from offrl.training.distributed.rendezvous import meet
from offrl.training.request import find_data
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
    with meet(run), ExitStack() as stack:
        run = as_run(run)
        plan, algorithm = plan_of(run), algorithm_of(run, parts)
        check_parts(algorithm, parts)
        if plan.mode == "agent":
            raise OffrlError(
                f"{run.path} was saved by an Agent, which has no loop to resume. Use Agent.load or finetune."
            )
        if Checkpoints(run.path).index().get("finished"):
            notify(f"{run_address(run)} is finished already. To train it further, use `offrl finetune`.")
            return run
        check_writable(run.path)
        dataset = None
        if plan.data is not None:
            dataset = find_data(run.path, plan.data, "Pass --data.", data)
            if dataset.fingerprint != plan.data["fingerprint"]:
                raise OffrlError(f"{dataset.path} is not the data that {run.path} began with. Pass that with --data.")
        own = parts_for(run, parts, algorithm.learner.PARTS)
        envs = None
        if plan.steps or plan.evaluates:
            envs = stack.enter_context(Envs.chosen(env, None, plan.env, run.path))
            check_match(plan.schema, run.path, envs.schema(), envs.name, plan.inferred)
        launch(plan, run.path, Materials(algorithm, own, dataset, envs, callback, progress), resumes=True)
    return Run(run.path, own | {"algo": algorithm.learner})
