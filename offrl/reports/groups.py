"""Groups runs that differ only in their seed, and finds short names that tell the groups apart."""

from collections.abc import Sequence
from dataclasses import dataclass

from offrl.reports.history import History, Trait, data_name, env_name

LONGEST_LABEL = 48  # characters


@dataclass(frozen=True)
class Group:
    """Holds runs that differ only in their seed, and the traits that they share."""

    label: str
    traits: dict[str, Trait]
    runs: list[History]


def groups_by_task(runs: Sequence[History]) -> dict[str, list[Group]]:
    """Group the runs, and sort the groups by the name of their task. Only returns on one task compare."""
    alike: dict[frozenset[tuple[str, Trait]], list[History]] = {}
    for run in runs:
        alike.setdefault(frozenset(run.traits().items()), []).append(run)
    tasks: dict[Trait, list[list[History]]] = {}
    for members in alike.values():
        tasks.setdefault(_task(members[0]), []).append(members)
    return {task.text: _labelled(groups) for task, groups in tasks.items()}


def _task(run: History) -> Trait:
    """Return the run's environment, or without one its dataset, or without either its spaces."""
    name = env_name(run.record)
    if name:
        return Trait(name, name)
    with_data = run.with_data
    if with_data and with_data.record.data:
        data = with_data.record.data
        return Trait(data_name(data), data["fingerprint"])
    schema = run.record.schema
    return Trait("an unnamed environment", repr((schema.observation_space, schema.action_space)))


def _algo_name(run: History) -> str:
    return f"{run.record.algo} after {run.source.record.algo}" if run.source else run.record.algo


def _labelled(groups: list[list[History]]) -> list[Group]:
    """Name each group by its algorithm, and by the traits that tell it from other groups of that algorithm."""
    all_traits = [members[0].traits() for members in groups]
    algos = [_algo_name(members[0]) for members in groups]
    labelled: list[Group] = []
    for algo, traits, members in zip(algos, all_traits, groups, strict=True):
        names = _distinguishing([other for other, name in zip(all_traits, algos, strict=True) if name == algo])
        settings = [f"{name}={traits[name].text}" for name in names if name in traits]
        label = _shortened([algo, *settings])
        namesakes = sum(group.label.partition(" #")[0] == label for group in labelled)
        labelled.append(Group(f"{label} #{namesakes + 1}" if namesakes else label, traits, members))
    return labelled


def _shortened(parts: list[str]) -> str:
    """Join as much as fits in a legend. The table of settings has the rest."""
    label = ", ".join(parts)
    return label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL - 1].rstrip(', ')}…"


def _distinguishing(all_traits: list[dict[str, Trait]]) -> list[str]:
    """Return enough names of traits to tell all apart. One is taken only if it splits what those before it did not."""
    names: list[str] = []
    kinds = 1
    for name in dict.fromkeys(name for traits in all_traits for name in traits):
        kinds_with_it = len({tuple(map(traits.get, [*names, name])) for traits in all_traits})
        if kinds_with_it > kinds:
            names.append(name)
            kinds = kinds_with_it
    return names
