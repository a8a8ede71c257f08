"""The sections about runs: one for each task, and one for estimates."""

from collections.abc import Sequence

from offrl.data.dataset import Dataset
from offrl.data.location import Location
from offrl.reports.charts import COLOURS
from offrl.reports.curves import learning_curves, training_curves
from offrl.reports.estimates import estimate_sections
from offrl.reports.groups import Group, grouped
from offrl.reports.history import History, read_history
from offrl.reports.markup import Html, Section, cautions, counted, folded, join, note, number, table, tag
from offrl.reports.returns import data_returns, final_returns


def run_sections(runs: Sequence[Location], datasets: Sequence[Dataset]) -> list[Section]:
    tasks = grouped([read_history(run) for run in runs])
    sections = [Section(f"Runs on {name}", _task(groups, datasets)) for name, groups in tasks.items()]
    return sections + estimate_sections(runs)


def _task(groups: list[Group], datasets: Sequence[Dataset]) -> Html:
    evaluated = [group for group in groups if any(len(run.own("eval_return")) for run in group.runs)]
    others = [group for group in groups if not any(group is each for each in evaluated)]
    runs = [(group, run) for group in groups for run in group.runs]
    parts = []
    if evaluated:
        returns, remarks = data_returns(evaluated, datasets)
        remarks += [
            f"The run that {run.folder.address} was fine-tuned from is gone, so its curve starts at the switch."
            for group in evaluated
            for run in group.runs
            if run.start and not run.source
        ]
        parts += [tag("h3", "Learning curves"), *(learning_curves(some, returns) for some in _by_chart(evaluated))]
        parts += [cautions(remarks), tag("h3", "Final return"), final_returns(evaluated)]
    if others:
        parts += [tag("h3", "Training curves"), note("These runs have no evaluation in an environment.")]
        parts += map(training_curves, _by_chart(others))
    names = list(dict.fromkeys(name for group in groups for name in group.traits))
    differing = [name for name in names if len({group.traits[name] for group in groups if name in group.traits}) > 1]
    if differing:
        parts += [tag("h3", "Settings that differ"), _settings(groups, differing)]
    if evaluated:
        parts.append(folded("Losses and other metrics", *map(training_curves, _by_chart(evaluated))))
    header = ["Run", "Group", "Seed", "State", "Updates", "Steps", "Last return", "Best return"]
    listing = table(header, (_row(group, run) for group, run in runs))
    unfinished = sum(not run.is_finished for _, run in runs)
    title = counted(len(runs), "run") + f", {unfinished} unfinished" * bool(unfinished)
    return join([*parts, folded("All settings", _settings(groups, names)), folded(title, listing)])


def _by_chart(groups: list[Group]) -> list[list[Group]]:
    return [groups[start : start + len(COLOURS)] for start in range(0, len(groups), len(COLOURS))]


def _settings(groups: list[Group], names: list[str]) -> Html:
    columns = [[group.label, *(group.traits[n].text if n in group.traits else "" for n in names)] for group in groups]
    lines = [["", *names], *columns]
    header, *rows = lines if len(groups) > len(names) else list(map(list, zip(*lines, strict=True)))
    return table(header, rows)


def _row(group: Group, run: History) -> list[str]:
    counts = [f"{run.own(name).max():,.0f}" if len(run.own(name)) else "0" for name in ("updates", "steps")]
    scores = run.own("eval_return")
    returns = [number(scores.iloc[-1]), number(scores.max())] if len(scores) else ["", ""]
    state = "saved by an Agent" if run.plan.mode == "agent" else "finished" if run.is_finished else "unfinished"
    return [run.folder.address, group.label, str(run.plan.seed), state, *counts, *returns]
