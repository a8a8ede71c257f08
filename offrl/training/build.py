"""From a run's record to the objects that learn and act. `train` and `Agent` both come here. It writes no files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offrl.data.store.reader import Store
from offrl.engines.choose import choose_device
from offrl.envs.make import Envs
from offrl.errors import notify
from offrl.learners.registry import Algorithm
from offrl.models.fitting import (
    centre_for_new_gamma,
    fit_actions,
    fit_observations,
    fit_rewards,
    warn_if_out_of_reach,
    warn_of_unseen_images,
    warn_of_wild_rewards,
)
from offrl.models.matching import check_can_learn, check_takes_gaps
from offrl.models.model import Model
from offrl.models.ranges import recall_means
from offrl.models.settings import (
    PARTS_THAT_MEET_NO_OBS,
    ReplaySettings,
    RolloutSettings,
    Settings,
    recorded_settings,
    resolve,
)
from offrl.models.unseen import with_unseen_labels
from offrl.models.updater import Updater
from offrl.nets.labels import Labels
from offrl.replay.table import Table, map_store
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.record import Record
from offrl.training.experience import Experience, ReplayExperience, RolloutExperience
from offrl.training.explorer import Explorer


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The live objects that a record only names."""

    algorithm: Algorithm
    parts: Mapping[str, Any]
    data: Store | None = None
    translated: Store | None = None
    """A copy of `data` with the run's ids for labels, if those differ. It is read in its place."""
    envs: Envs | None = None


@dataclass(frozen=True, kw_only=True)
class Learning:
    """All that learns and acts in a run. One that takes no steps has no `explorer` or `experience`."""

    record: Record
    """With the device and the engine that were chosen."""
    settings: Settings
    table: Table | None
    model: Model
    updater: Updater
    explorer: Explorer | None = None
    experience: Experience | None = None


def build(
    record: Record,
    resources: Resources,
    *,
    resumed: tuple[Path, int] | None = None,
    make_updater: Callable[[Model, Settings, str, int], Updater] = Updater,
) -> Learning:
    """Build the model, its engine and its online experience. `resumed` is the run and checkpoint to go on from."""
    algorithm = resources.algorithm
    data = resources.translated or resources.data
    if data is not None:
        check_can_learn(algorithm, data.header.schema, data.origin.path)
        check_takes_gaps(record.schema, data.header.schema, data.origin.path)
    record = _one_hot_for_own_code(record)
    settings = resolve(algorithm, recorded_settings(algorithm, record.settings))
    table = None if data is None else map_store(data)
    if table is not None and not resumed:
        record = with_unseen_labels(record, table)
    model = Model(algorithm, record.schema, settings.learner, resources.parts, record.seed)
    if not (resumed or record.source):
        warn_of_unseen_images(model)
    if resumed:
        _load_weights(model, *resumed, exactly=True)
    elif record.source:
        source = Path(record.source["run"])
        _load_weights(model, source, record.source["checkpoint"], exactly=False)
        if Record.read(source).settings["gamma"] != settings.learner.gamma:
            centre_for_new_gamma(model, table)
        if table is not None:
            warn_if_out_of_reach(model, table)
    elif table is not None:
        fit_observations(model, table)
        fit_actions(model, table)
    if table is not None and not resumed:
        warn_of_wild_rewards(model, table)
    if isinstance(settings.feed, ReplaySettings):
        fit_rewards(model, table, settings.feed)

    device = choose_device(record.device, record.engine, model, settings.learner.batch_size)
    updater = make_updater(model.to(device), settings, record.engine, record.seed)
    record = replace(record, device=str(device), engine=updater.engine.name, format_version=_format_version(model))
    learning = Learning(record=record, settings=settings, table=table, model=model, updater=updater)
    if not record.steps:
        return learning
    experience = _experience(learning, resources.envs)
    explorer = Explorer(model, experience.lanes, record.engine, record.seed)
    return replace(learning, explorer=explorer, experience=experience)


def _one_hot_for_own_code(record: Record) -> Record:
    """Turn embeddings off, unless they were asked for, if the user's own code is to take a log's labels."""
    has_labels = record.schema.encoding is not None and record.schema.encoding.texts
    has_own_modules = not set(record.parts) <= PARTS_THAT_MEET_NO_OBS
    if has_labels and has_own_modules and not record.source and record.settings.get("embed_over") is None:
        return replace(record, settings=record.settings | {"embed_over": 0})
    return record


def _format_version(model: Model) -> int:
    """Return the format version that the model's data needs. What only a setting brings is refused by its name."""
    parts = [part for part in model.preprocess.parts.values() if isinstance(part, Labels)]
    has_fences = any(normalizer.fences is not None for _, normalizer in model.preprocess.normalizers())
    return 2 if model.preprocess.origins() or has_fences or any(part.embeds or part.seen for part in parts) else 1


def _load_weights(model: Model, run: Path, checkpoint: int, *, exactly: bool) -> None:
    model.load(Checkpoints(run).weights(checkpoint), run, exactly=exactly)
    recall_means(run, model)
    if model.untrained:
        notify(f"{run} has no weights for the {' and '.join(model.untrained)}: training starts them afresh.")


def _experience(learning: Learning, envs: Envs | None) -> Experience:
    """Make the experience. An agent gets its steps from one environment, and for as long as its user likes."""
    record = learning.record
    feed = learning.settings.feed
    if isinstance(feed, RolloutSettings):
        if record.mode == "agent":  # one lane has to gather what several would
            feed = replace(feed, num_envs=1, rollout_steps=feed.rollout_steps * feed.num_envs)
        return RolloutExperience(record, learning.updater, feed)
    if record.mode == "agent":
        return ReplayExperience(record, learning.updater, feed, record.schema)

    assert envs is not None
    feed = replace(feed, buffer_size=min(feed.buffer_size, record.steps))
    experience = ReplayExperience(record, learning.updater, feed, envs.schema, learning.table)
    if record.starts_trained and record.steps <= experience.wait:
        notify(f"{record.steps:,} steps do not fill a batch's {experience.wait} online rows, so none is learned from.")
    return experience
