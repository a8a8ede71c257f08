"""What a caller asks of a new run, and the checks and choices that make it the run's record."""

import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from offrl.data.dataset import Dataset
from offrl.data.edit import in_terms_of
from offrl.data.open import as_dataset, find_location, is_store
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.data.store.reader import Store
from offrl.data.store.writer import check_destination
from offrl.engines.choose import checked_device
from offrl.envs.choice import EnvChoice
from offrl.envs.make import Envs, facts_about
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike
from offrl.models.matching import check_match
from offrl.models.model import check_action_space
from offrl.models.settings import ReplaySettings, RolloutSettings, Settings
from offrl.models.threads import default_threads
from offrl.runs.creating import check_out
from offrl.runs.data import describe_data
from offrl.runs.record import Record, SavedDataRecord, SourceRecord
from offrl.training.build import Resources
from offrl.training.trackers import require_tensorboard

FEWEST_TO_HOLD_OUT = 50  # episodes; a smaller log needs all that it has
HOLDOUT = 0.1
HOLDOUT_TO_ESTIMATE = 0.3  # a value is fitted to these episodes alone
OFFLINE_FRACTION = 0.5


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `train` or `finetune`, once the data and the environment are open. None asks for a default."""

    out: Path
    overwrite: bool
    mode: str
    updates: int = 0
    steps: int
    seed: int
    settings: Settings
    preset: Mapping[str, Any] | None = None  # the values that come from a preset, if one applies
    schema: Schema
    inferred: Sequence[str]
    env: EnvRecord | None
    source: SourceRecord | None = None
    fraction_seed: int | None = None  # of `data_fraction`, if not `seed`
    offline_fraction: float | None
    save_data: PathLike | None
    device: str | torch.device
    engine: str
    threads: int | None


def make_record(request: Request, resources: Resources) -> Record:
    """Check a request, and make the choices that it leaves open. The device and the engine may still be "auto"."""
    data = resources.data
    check_action_space(resources.algorithm, request.schema.action_space)
    if data is not None:
        _check_data(data, request.out)
    check_out(request.out, request.overwrite, request.save_data)
    device = checked_device(request.device, request.engine)
    offline_fraction = _offline_fraction(request, data)
    settings = _final_settings(request, resources)
    threads = default_threads(request.schema, settings.learner) if request.threads is None else request.threads

    record = Record(
        algo=resources.algorithm.name,
        algo_import=resources.algorithm.import_name,
        mode=request.mode,
        updates=request.updates,
        steps=request.steps,
        seed=whole_number("seed", request.seed, 0),
        settings=settings.flat(),
        preset=request.preset is not None,
        parts=resources.algorithm.own_code(resources.parts),
        schema=request.schema,
        inferred=request.inferred,
        env=request.env,
        data=None if data is None else describe_data(data, request.out),
        holdout_seed=settings.loop.holdout_seed,
        data_fraction=settings.loop.data_fraction,
        fraction_seed=request.fraction_seed,
        offline_fraction=offline_fraction,
        source=request.source,
        save_data=_saved_data(request, data),
        device=device,
        engine=request.engine,
        requested_engine=request.engine,
        threads=whole_number("threads", threads),
    )
    feed = settings.feed
    if record.mode == "online" and isinstance(feed, ReplaySettings) and record.steps <= feed.warmup:
        notify(f"All {record.steps:,} steps fall within warmup={feed.warmup}, so nothing will be learned.")
    return record


def _check_data(data: Store, out: Path) -> None:
    path = data.origin.path
    if data.header.rows == 0:
        raise OffrlError(f"{path} has no transitions. Add some with `offrl collect --append`.")
    if _is_within(path, out):
        raise OffrlError(f"Writing to {out} would destroy {path}, which this run reads. Choose another --out.")


def _offline_fraction(request: Request, data: Store | None) -> float:
    fraction = request.offline_fraction
    can_mix = data is not None and request.steps > 0
    if fraction is None:
        return OFFLINE_FRACTION if can_mix else 0.0
    if not 0 <= fraction <= 1:
        raise OffrlError(f"offline_fraction must be between 0 and 1, not {fraction}.")
    if fraction and not can_mix:
        raise OffrlError("--offline-fraction mixes a dataset into online training. Pass --data and --steps.")
    return float(fraction)


def _final_settings(request: Request, resources: Resources) -> Settings:
    """Return the settings, with those filled in that follow from the data and the environment."""
    settings = request.settings
    if settings.loop.tensorboard:
        require_tensorboard()
    if settings.loop.data_fraction == 0:
        raise OffrlError("data_fraction must be above 0. For a policy that has learned nothing, pass --updates 0.")
    if settings.loop.data_fraction < 1 and request.steps:
        raise OffrlError(
            "data_fraction is for offline training. Leave out --steps, or cut the data with `offrl split`."
        )
    if resources.envs and resources.envs.vector and isinstance(settings.feed, RolloutSettings):
        settings = replace(settings, feed=replace(settings.feed, num_envs=resources.envs.vector.num_envs))
    return replace(settings, loop=replace(settings.loop, holdout=_holdout(request, resources)))


def _holdout(request: Request, resources: Resources) -> float:
    loop = request.settings.loop
    episodes = 0 if resources.data is None else resources.data.header.episodes
    by_estimate = loop.best_by == "estimate"
    if (loop.holdout or by_estimate) and (request.steps or episodes < 4):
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
        return HOLDOUT_TO_ESTIMATE
    if resources.envs is None and loop.eval_every != 0 and episodes >= FEWEST_TO_HOLD_OUT:
        return HOLDOUT
    return 0.0


def _saved_data(request: Request, data: Store | None) -> SavedDataRecord | None:
    if request.save_data is None:
        return None
    path = Path(request.save_data)
    if not request.steps:
        raise OffrlError("--save-data keeps what is experienced online. Pass --steps.")
    if data is not None and _is_within(data.origin.path, path):
        raise OffrlError(f"--save-data would replace {data.origin.path}, which this run reads. Choose another name.")
    if _is_within(request.out, path):
        raise OffrlError(f"--save-data would replace the run folder {request.out}. Choose another name.")
    check_destination(path, overwrite=request.overwrite)
    return {"path": str(path.resolve()), "overwrite": request.overwrite, "run": uuid.uuid4().hex}


def _is_within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def open_data(data: Dataset | PathLike, choice: EnvChoice) -> Dataset:
    """Open data to train on. A file that is not a store is read with the environment's spaces and time limit."""
    if isinstance(data, Dataset):
        return data
    location = find_location(data)
    if choice.env is None or is_store(location.path):
        return as_dataset(location)
    return as_dataset(location, facts_about(choice))


def open_envs(
    choice: EnvChoice, recorded: EnvRecord | None, owner: Path | None, steps: int, settings: Settings
) -> Envs | None:
    """Open the caller's environment, or else the one that `owner` records. One only for evaluation may be missing."""
    if choice.is_explicit or steps:
        return Envs.chosen(choice, recorded, owner)
    if recorded is None or settings.loop.eval_every == 0:
        return None
    try:
        return Envs.chosen(choice, recorded, owner)
    except OffrlError as error:
        notify(f"Training without evaluation. {error}")
        return None


def translate_labels(data: Store, schema: Schema) -> Store | None:
    """Make a temporary copy of a log with the ids that a run's `schema` has for labels. Return None if it has those."""
    if data.header.schema.labels() == schema.labels():
        return None
    with tempfile.TemporaryDirectory() as scratch:  # a copy stays readable while it is open
        return in_terms_of(data, schema, Path(scratch) / "data.h5")


def schema_for(data: Store | None, envs: Envs | None) -> Schema:
    """Return the spaces to build a model for: the environment's if there is one, as a dataset's may be guessed."""
    if data is None:
        assert envs is not None
        return envs.schema
    stored = data.header.schema
    if envs is None:
        return replace(stored, has_propensity=False)
    schema = envs.schema
    check_match(stored, data.origin.path, schema, envs.name, data.header.inferred)
    return replace(schema, has_mask=schema.has_mask or stored.has_mask, encoding=stored.encoding)
