"""Runs that differ only in their seed, and short names that tell such groups apart."""

from collections.abc import Sequence
from dataclasses import dataclass

from offrl.reports.history import History, Trait, data_name, env_name


@dataclass(frozen=True)
class Group:
    label: str
    traits: dict[str, Trait]
    runs: list[History]


def grouped(runs: Sequence[History]) -> dict[str, list[Group]]:
    """The groups by their task: an environment, or without one a dataset. Only returns on one task compare."""
    alike: dict[frozenset[tuple[str, Trait]], list[History]] = {}
    for run in runs:
        alike.setdefault(frozenset(run.traits().items()), []).append(run)
    tasks: dict[Trait, list[list[History]]] = {}
    for members in alike.values():
        tasks.setdefault(_task(members[0]), []).append(members)
    return {task.text: _labelled(groups) for task, groups in tasks.items()}


def _task(run: History) -> Trait:
    if name := env_name(run.plan):
        return Trait(name, name)
    if (learner := run.with_data) and (data := learner.plan.data):
        return Trait(data_name(data), data["fingerprint"])
    return Trait("an unnamed environment", repr((run.plan.schema.observation_space, run.plan.schema.action_space)))


def _labelled(groups: list[list[History]]) -> list[Group]:
    traits = [members[0].traits() for members in groups]
    labelled = []
    for own, members in zip(traits, groups, strict=True):
        telling = _telling([other for other in traits if other["algo"] == own["algo"]])
        algo, source = own["algo"].text, members[0].source
        algo += f" after {source.plan.algo}" if source else ""
        label = ", ".join([algo, *(f"{name}={own[name].text}" for name in telling if name in own)])
        labelled.append(Group(label, own, members))
    return labelled


def _telling(traits: list[dict[str, Trait]]) -> list[str]:
    """Enough names to tell all apart: one is taken only if it splits what those before it did not."""
    names: list[str] = []
    kinds = 1
    for name in dict.fromkeys(name for own in traits for name in own):
        if (split := len({tuple(map(own.get, [*names, name])) for own in traits})) > kinds:
            names, kinds = [*names, name], split
    return names
