"""The checks and choices that starting a run and fine-tuning one have in common."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from offrl.data import cache
from offrl.data.dataset import Dataset, store_of
from offrl.data.ingest.incoming import EnvFacts
from offrl.data.open import as_dataset, find_location, is_store
from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.store import maps
from offrl.data.store.writer import check_destination
from offrl.engines.choose import check_runs_on
from offrl.envs.make import EnvLike, Envs, facts_about
from offrl.errors import OffrlError, whole_number
from offrl.files import PathLike, is_url
from offrl.learners.learner import LearnerSettings
from offrl.learners.registry import Algorithm
from offrl.models.matching import check_match
from offrl.models.model import check_action_space
from offrl.models.settings import LoopSettings, RolloutSettings, Settings
from offrl.nets.devices import resolve_device
from offrl.runs.folder import check_out
from offrl.runs.record import Plan
from offrl.training.build import Materials
from offrl.training.trackers import require_tensorboard

FEWEST_TO_HOLD_OUT = 50  # episodes; a smaller log needs all that it has


@dataclass(frozen=True)
class Request:
    """The caller's own words on where and how to run."""

    out: Path
    offline_fraction: float | None
    save_data: PathLike | None
    seed: int
    device: str | torch.device
    engine: str
    threads: int | None
    overwrite: bool


def is_within(path: PathLike, folder: PathLike) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def check_goes_online(algorithm: Algorithm) -> None:
    if not algorithm.can_explore and not algorithm.is_built_in:
        raise OffrlError(f"{algorithm.name} cannot train online. Define its explore(), or leave out steps.")
    if not algorithm.can_explore:
        raise OffrlError(
            f"{algorithm.name} learns from data only. Train it without --steps, "
            "then go online with `offrl finetune RUN --algo ppo`."
        )


def check_engine(name: str, device: str | torch.device) -> None:
    check_runs_on(name, resolve_device("cpu" if device == "auto" and name != "cuda-graph" else device))


def schema_for(dataset: Dataset | None, envs: Envs | None) -> Schema:
    """The spaces to build a model for: the environment's if there is one, as a dataset's may be guessed."""
    if dataset is None:
        assert envs is not None
        return envs.schema()
    header = store_of(dataset).header
    if envs is None:
        return replace(header.schema, has_propensity=False)
    schema = envs.schema()
    check_match(header.schema, dataset.path, schema, envs.name, header.inferred)
    return replace(schema, has_mask=schema.has_mask or header.schema.has_mask, encoding=header.schema.encoding)


def default_threads(schema: Schema, settings: LearnerSettings) -> int:
    """Every core for convolutions, and a second one for large matrix products."""
    if any(map(spaces.is_image, schema.observed().values())):
        return torch.get_num_threads()
    largest = max((inputs * outputs for inputs, outputs in pairwise(settings.hidden)), default=0) * settings.batch_size
    return min(2, torch.get_num_threads()) if largest >= 1 << 23 else 1


def make_plan(request: Request, using: Materials, settings: Settings, schema: Schema, steps: int, **rest: Any) -> Plan:
    """`rest` are the fields of the plan that depend on how the run begins."""
    dataset, out, fraction = using.data, request.out, request.offline_fraction
    check_action_space(using.algorithm, schema.action_space)
    if dataset is not None and len(dataset) == 0:
        raise OffrlError(f"{dataset.path} has no transitions. Add some with `offrl collect --append`.")
    if dataset is not None and is_within(dataset.path, out):
        raise OffrlError(f"Writing to {out} would destroy {dataset.path}, which this run reads. Choose another --out.")
    check_out(out, request.overwrite, request.save_data)
    check_engine(request.engine, request.device)
    if fraction is not None and not 0 <= fraction <= 1:
        raise OffrlError(f"offline_fraction must be between 0 and 1, not {fraction}.")
    if fraction and (dataset is None or not steps):
        raise OffrlError("--offline-fraction mixes a dataset into online training. Pass --data and --steps.")
    if settings.loop.tensorboard:
        require_tensorboard()
    if using.envs and using.envs.vector and isinstance(settings.feed, RolloutSettings):
        settings = replace(settings, feed=replace(settings.feed, num_envs=using.envs.vector.num_envs))
    settings = replace(settings, loop=replace(settings.loop, holdout=_holdout(settings.loop, using, steps)))
    return Plan(
        algo=using.algorithm.name,
        steps=steps,
        seed=whole_number("seed", request.seed, 0),
        settings=settings.flat(),
        parts=using.algorithm.own_code(using.parts),
        schema=schema,
        data=None if dataset is None else _data_record(dataset, out),
        offline_fraction=float((0.5 if dataset is not None and steps else 0) if fraction is None else fraction),
        save_data=_save_record(request, dataset, steps),
        device="auto" if request.device == "auto" else str(resolve_device(request.device)),
        engine=request.engine,
        threads=default_threads(schema, settings.learner)
        if request.threads is None
        else whole_number("threads", request.threads),
        **rest,
    )


def _holdout(loop: LoopSettings, using: Materials, steps: int) -> float:
    episodes = 0 if using.data is None else store_of(using.data).header.episodes
    by_estimate = loop.best_by == "estimate"
    if (loop.holdout or by_estimate) and (steps or episodes < 4):
        raise OffrlError(
            "holdout and best_by=estimate are for offline training on 4 or more episodes, without --steps."
        )
    if by_estimate and 0 in (loop.holdout, loop.eval_every):
        raise OffrlError(
            "best_by=estimate needs held-out episodes and evaluations. Leave holdout and eval_every above 0."
        )
    if loop.holdout is not None:
        return loop.holdout
    if by_estimate:
        return 0.3  # a value is fitted to them alone
    return 0.1 if using.envs is None and loop.eval_every != 0 and episodes >= FEWEST_TO_HOLD_OUT else 0.0


def open_data(data: Dataset | PathLike, env: EnvLike | None, env_args: Mapping[str, Any] | None) -> Dataset:
    """A file that is not a store is read with the spaces and time limit of `env`."""
    if isinstance(data, Dataset):
        return data
    source = find_location(data)
    return as_dataset(source, None if env is None or is_store(source.path) else facts_about(env, env_args))


def _mean_return(dataset: Dataset) -> float:
    """That of a large store is kept in the cache, so that starting a run does not read all of its rewards."""
    if len(dataset) * store_of(dataset).header.columns["reward"].row_bytes < maps.FEWEST_BYTES_TO_REMEMBER:
        return store_of(dataset).mean_return()
    return cache.remembered(["mean return", dataset.fingerprint], dataset.path, lambda: store_of(dataset).mean_return())


def _data_record(dataset: Dataset, out: Path) -> dict[str, Any]:
    path, facts = dataset.path.resolve(), store_of(dataset).header.provenance[0].get("reading", {}).get("env")
    url = store_of(dataset).origin.url
    record: dict[str, Any] = {
        "path": url or str(path),
        "relative": url or os.path.relpath(path, out.resolve()),
        "fingerprint": dataset.fingerprint,
    }
    record["return_mean"] = _mean_return(dataset)  # for reports, once the data is gone
    record |= {"sources": sources} if (sources := store_of(dataset).header.source_fingerprints()) else {}
    return record | ({"read_with": facts} if facts and not is_store(path) else {})


def find_data(run: Path, record: dict[str, Any], remedy: str, given: Dataset | PathLike | None = None) -> Dataset:
    """A run's dataset, which may have been moved along with it. One that is unchanged comes first."""
    paths = [Path(os.path.normpath(run.resolve() / record["relative"])), Path(record["path"])]
    facts = EnvFacts.from_json(record["read_with"]) if "read_with" in record else None
    if given is not None:
        return as_dataset(given, facts)
    if is_url(record["path"]):
        try:
            return as_dataset(record["path"], facts)
        except OffrlError as error:
            raise OffrlError(f"{error}\n{run} was trained on that data. If it has moved: {remedy}") from None
    if not (found := [as_dataset(path, facts) for path in dict.fromkeys(paths) if path.exists()]):
        raise OffrlError(f"{run} was trained on {record['path']}, which is gone. {remedy}")
    return max(found, key=lambda dataset: dataset.fingerprint == record["fingerprint"])


def _save_record(request: Request, dataset: Dataset | None, steps: int) -> dict[str, Any] | None:
    if request.save_data is None:
        return None
    path = Path(request.save_data)
    if not steps:
        raise OffrlError("--save-data keeps what is experienced online. Pass --steps.")
    if dataset is not None and is_within(dataset.path, path):
        raise OffrlError(f"--save-data would replace {dataset.path}, which this run reads. Choose another name.")
    if is_within(request.out, path):
        raise OffrlError(f"--save-data would replace the run folder {request.out}. Choose another name.")
    check_destination(path, overwrite=request.overwrite)
    return {"path": str(path.resolve()), "overwrite": request.overwrite, "run": uuid.uuid4().hex}
