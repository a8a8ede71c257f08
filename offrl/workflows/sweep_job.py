"""One run of a sweep, as a worker makes it."""

import json
from pathlib import Path

from offrl import files
from offrl.data.dataset import Dataset
from offrl.errors import OffrlError
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.data import find_data
from offrl.runs.record import DataRecord
from offrl.runs.run import Run, open_folder
from offrl.training.request import open_data
from offrl.training.resume import resume
from offrl.training.train import train
from offrl.workers.pool import received
from offrl.workers.process import Job, Result


def finish_run(job: Job) -> Result:
    """Start it, resume it or leave it as it is; then score its last checkpoint."""
    path, options = Path(job["path"]), job["options"] | {"env_args": received(job["env_args"])}
    if not (path / "run.json").exists():
        if "data" in options:
            options["data"] = open_data(options["data"], options.get("env"), options["env_args"])
            _check_data(options["data"].fingerprint, job)
        train(job["algo"], out=path, progress=False, **options)
    elif not Checkpoints(path).index().get("finished"):
        resume(path, env=options.get("env"), progress=False)
    run, checkpoints = Run(path), Checkpoints(path)
    checkpoints.weights(checkpoints.find("last"))  # a run that is damaged must not win
    if record := open_folder(run).record.data:
        _check_data(record["fingerprint"], job)
    if job["by"] != "estimate" and (played := run.summary()["eval_return"]) is not None:
        return {"by": "return", "score": played}
    if job["by"] == "return" or record is None:
        return {"by": "return", "score": None}
    kept = path.parent / "scores" / f"{path.name},at={job['gamma']}.json"  # the run's own estimates may be anyone's
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        files.write_json(kept, _estimated(run, record, job))
    found = json.loads(kept.read_bytes())
    return {"by": "estimate"} | (found if isinstance(found, dict) else {"score": found})  # a bare score is valid too


def _estimated(run: Run, record: DataRecord, job: Job) -> Result:
    from offrl.evaluation.estimate import estimate  # other sweeps start sooner without it

    store = find_data(run.path, record, "Put it back.")
    data = Dataset(store.location, store.origin)
    held_out = bool(run.settings.get("holdout"))
    _check_data(data.fingerprint, job)
    result = estimate(run, data, gamma=job["gamma"], checkpoint="last", held_out=held_out, progress=False)
    (found,), behaviour = result["estimates"], result["behaviour"]
    score, logged = found["value"] if found["usable"] else None, (behaviour["continued"] or behaviour)["value"]
    return {"score": score, "logged": logged, "warnings": found["warnings"]}


def _check_data(fingerprint: str, job: Job) -> None:
    """It may have been replaced meanwhile, or a node may have an old copy."""
    if fingerprint != job["fingerprint"]:
        raise OffrlError(
            f"This run found other data at {job['options']['data']} than the sweep began with. Restore it."
        )
