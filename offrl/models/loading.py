"""From a run folder to the model that it holds."""

import shlex
from collections.abc import Mapping
from typing import Any

from offrl.errors import OffrlError, notify, unknown
from offrl.learners.registry import Algorithm, built_in_algorithm, find_algorithm
from offrl.models.model import Model
from offrl.models.ranges import recall_means
from offrl.models.settings import recorded_settings, resolve
from offrl.runs.folder import RunFolder
from offrl.runs.record import Record

TRAINING_ONLY_PARTS = ("optimizer", "loss", "init", "critic")


def algorithm_of(run: RunFolder, given: Mapping[str, Any]) -> Algorithm:
    """Return a run's algorithm. A user's own learner must be among the parts `given`, as `algo`.

    That is a class or `module:Class`, or a list of those from which the run takes its own, if it needs any.
    A class that is passed itself may have any name, and must only fit the weights.
    """
    record = run.record
    algo = given.get("algo")
    if "algo" not in record.parts:
        if isinstance(algo, str) and algo != record.algo:
            raise OffrlError(f"{run.address} was trained with {record.algo}, not {algo}. Leave out --algo.")
        return built_in_algorithm(record.algo).for_actions(record.schema.action_space)

    algo = algo or run.parts.get("algo")
    if not algo:
        raise OffrlError(
            f"{run.address} was trained with your own {record.algo}, which is imported only if you name it. "
            f"Pass {shlex.join(algo_options(record))}, or from Python algo={record.algo}."
        )
    if isinstance(algo, type) and algo.__name__ != record.algo:
        if record.algo not in (base.__name__ for base in algo.__mro__):
            notify(f"{run.address} was trained with {record.algo}. Taking {algo.__name__} to be the same.")
        return find_algorithm(algo)
    offered = [find_algorithm(each) for each in (algo if isinstance(algo, list | tuple) else [algo])]
    return _choose_own(run, offered)


def algo_options(record: Record) -> list[str]:
    """Return the words that a command needs in order to load a run's learner. A built-in one needs none."""
    if "algo" not in record.parts:
        return []
    return ["--algo", record.algo_import or f"MODULE:{record.algo}"]


def _choose_own(run: RunFolder, offered: list[Algorithm]) -> Algorithm:
    """Return the run's class, which is known by its name, because modules move."""
    record = run.record
    namesakes = [each for each in offered if each.name == record.algo]
    if not namesakes:
        names = " or ".join(each.name for each in offered)
        raise OffrlError(
            f"{run.address} was trained with {record.algo}, not {names}. Pass {shlex.join(algo_options(record))}."
        )

    for algorithm in namesakes:
        if _may_be_same_module(record.algo_import, algorithm):
            return algorithm
    notify(f"{run.address} was trained with {record.algo_import}. Taking {namesakes[0].import_name} to be the same.")
    return namesakes[0]


def _may_be_same_module(recorded: str | None, algorithm: Algorithm) -> bool:
    """Say whether the algorithm's module has the last word of the recorded one in its name, or either is unknown."""
    if recorded is None or algorithm.import_name in (None, recorded):
        return True
    module = recorded.rpartition(":")[0].removesuffix(".py").replace("/", ".")
    return module.rpartition(".")[2] in algorithm.learner.__module__.split(".")


def check_parts(algorithm: Algorithm, given: Mapping[str, Any]) -> None:
    for name in given:
        if name != "algo" and name not in algorithm.learner.PARTS:
            raise unknown("argument", name, algorithm.learner.PARTS)


def load_model(run: RunFolder, checkpoint: str | int, given: Mapping[str, Any]) -> Model:
    """Load the model at a checkpoint, for acting. `given` are the user's own parts, of which it needs the policy's."""
    algorithm = algorithm_of(run, given)
    check_parts(algorithm, given)
    wanted = set(algorithm.learner.PARTS) - set(TRAINING_ONLY_PARTS)
    if "critic" in given or "critic" in run.parts:  # acting needs none, but discrete iql's q_values do
        wanted.add("critic")

    record = run.record
    settings = resolve(algorithm, recorded_settings(algorithm, record.settings))
    model = Model(algorithm, record.schema, settings.learner, run.own_parts(given, wanted), record.seed)
    model.load(run.checkpoints.weights(run.checkpoints.find(checkpoint)), run.path)
    recall_means(run.path, model)
    model.inferred = record.inferred
    model.acts_eagerly = bool(record.parts) and record.engine == "eager"
    return model
