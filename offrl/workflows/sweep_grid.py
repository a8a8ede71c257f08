"""The points of a sweep's grid: each is a combination of a learner, a dataset and values of settings."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from offrl.errors import OffrlError
from offrl.learners.registry import Algorithm, find_algorithm
from offrl.models.settings import form_taking, known_settings, parse

AXES = ("algo", "data")  # what a point may have that is no setting


def find_learners(algo: str | Sequence[str]) -> dict[str, Algorithm]:
    """Return a sweep's algorithms, by the names that its workers get."""
    names = list(algo) if isinstance(algo, list | tuple) else [algo]
    if not names:
        raise OffrlError("A sweep needs a learner. Name at least one.")
    if not all(isinstance(name, str) for name in names):
        raise OffrlError('A sweep\'s workers cannot be sent code. Name your learner as "module:Class".')
    return {str(name): find_algorithm(str(name)) for name in names}


def check_grid(grid: Mapping[str, Any]) -> None:
    for name, values in grid.items():
        if name == "seed":
            raise OffrlError("Seeds are not part of the grid. Pass --seeds N, to use 0 to N - 1.")
        if name == "algo":
            raise OffrlError("Learners are not part of --grid. Name them all, as in `offrl sweep cql iql`.")
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise OffrlError(f"The grid's {name} must be a list of values, not {values!r}.")


def settings_by_learner(learners: Mapping[str, Algorithm], given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Give each learner those of the `given` settings that it has, parsed. Refuse one that none has."""
    learners = {name: form_taking(algorithm, given) for name, algorithm in learners.items()}
    known = {name: known_settings(algorithm) for name, algorithm in learners.items()}
    stray = {setting for setting in given if not any(setting in own for own in known.values())}
    result = {}
    for name, algorithm in learners.items():
        own = {setting: value for setting, value in given.items() if setting in known[name] or setting in stray}
        result[name] = parse(algorithm, own)
    return result


def grid_points(
    learners: Mapping[str, Algorithm], grid: Mapping[str, Sequence[Any]], *, names_learner: bool
) -> list[dict[str, Any]]:
    """Return each combination of a learner and the grid's values, parsed. Those that come to the same come once.

    With `names_learner`, a point has an `algo`, and lacks the settings that have no effect on that.
    """
    points = {}
    for values in itertools.product(*grid.values()):
        given = dict(zip(grid, values, strict=True))
        data = {"data": given.pop("data")} if "data" in given else {}
        for name, settings in settings_by_learner(learners, given).items():
            point = data | settings
            if names_learner:
                unused = learners[name].unused
                point = {"algo": name} | {key: value for key, value in point.items() if key not in unused}
            points[repr(point)] = point
    return list(points.values())


def settings_of(point: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in point.items() if name not in AXES}
