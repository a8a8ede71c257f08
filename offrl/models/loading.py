"""From a run folder to the model that it holds."""

from collections.abc import Mapping
from typing import Any

from offrl.errors import unknown
from offrl.learners.registry import Algorithm, find_algorithm
from offrl.models.model import Model
from offrl.models.ranges import recall_means
from offrl.models.settings import recorded_settings, resolve
from offrl.runs.folder import RunFolder

TRAINING_ONLY_PARTS = ("optimizer", "loss", "init", "critic")


def algorithm_of(run: RunFolder, given: Mapping[str, Any]) -> Algorithm:
    """Return a run's algorithm. A user's own learner class must be among the parts `given`, as `algo`."""
    own = run.own_parts(given, ["algo"])
    return find_algorithm(own.get("algo", run.record.algo))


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
    return model
