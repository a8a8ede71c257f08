"""Trains and scores one run of a sweep. This is what a sweep's workers do."""

import json
from pathlib import Path

from offrl import files
from offrl.data.dataset import Dataset
from offrl.envs.choice import EnvChoice
from offrl.errors import OffrlError
from offrl.models.loading import load_model
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.data import find_data
from offrl.runs.record import DataRecord
from offrl.runs.run import Run, open_folder
from offrl.training.request import open_data
from offrl.training.resume import resume
from offrl.training.train import train
from offrl.workers.jobs import Job, Result, decode_env_args


def finish_run(job: Job) -> Result:
    """Start the job's run, resume it or leave it as it is; then score its last checkpoint."""
    path = Path(job["path"])
    _train_what_is_missing(path, job)

    run = Run(path)
    folder = open_folder(run)
    folder.checkpoints.weights(folder.checkpoints.find("last"))  # a run that is damaged must not win
    data_record = folder.record.data
    if data_record:
        _check_data(data_record["fingerprint"], job)

    if job["by"] != "estimate":
        eval_return = run.summary()["eval_return"]
        if eval_return is not None:
            return {"by": "return", "score": eval_return}
    if job["by"] == "return" or data_record is None:
        return {"by": "return", "score": None}
    if "algo" in folder.record.parts and load_model(folder, "last", {"algo": job["algo"]}).keeps_state:
        cause = "A policy that keeps state has no estimate. Pass --env to score it by playing."
        return {"by": "estimate", "score": None, "warnings": [cause]}
    return {"by": "estimate"} | _cached_estimate(run, data_record, job)


def _train_what_is_missing(path: Path, job: Job) -> None:
    options = job["options"] | {"env_args": decode_env_args(job["env_args"])}
    env_options = {name: options.get(name) for name in ("env", "wrappers", "obs_keys")}
    if not (path / "run.json").exists():
        if "data" in options:
            options["data"] = open_data(options["data"], EnvChoice.of(env_args=options["env_args"], **env_options))
            _check_data(options["data"].fingerprint, job)
        train(job["algo"], out=path, progress=False, **options)
    elif not Checkpoints(path).index().get("finished"):
        resume(path, algo=job["algo"], progress=False, **env_options)


def _cached_estimate(run: Run, data_record: DataRecord, job: Job) -> Result:
    """Estimate the run's value once, and keep it in the sweep's folder. The run's own estimates may be anyone's."""
    path = run.path.parent / "scores" / f"{run.path.name},at={job['gamma']}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        files.write_json(path, _estimate(run, data_record, job))
    cached = json.loads(path.read_bytes())
    return cached if isinstance(cached, dict) else {"score": cached}  # a bare score is valid too


def _estimate(run: Run, data_record: DataRecord, job: Job) -> Result:
    from offrl.evaluation.estimate import estimate  # other sweeps start sooner without it

    store = find_data(run.path, data_record, "Put it back.")
    data = Dataset(store.location, store.origin)
    _check_data(data.fingerprint, job)
    held_out = bool(run.settings.get("holdout"))
    result = estimate(
        run, data, algo=job["algo"], gamma=job["gamma"], checkpoint="last", held_out=held_out, progress=False
    )

    (of_run,) = result["estimates"]
    return {
        "score": of_run["value"] if of_run["usable"] else None,
        "logged": result["logged"]["value"],
        "warnings": of_run["warnings"],
    }


def _check_data(fingerprint: str, job: Job) -> None:
    """Refuse other data than the sweep's. It may have been replaced meanwhile, or a node may have an old copy."""
    if fingerprint != job["fingerprint"]:
        raise OffrlError(
            f"This run found other data at {job['options']['data']} than the sweep began with. Restore it."
        )
