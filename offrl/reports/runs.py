"""Makes the sections about runs: one for each task, and one for estimates."""

from collections.abc import Sequence

from offrl.data.location import Location
from offrl.data.store.reader import Store
from offrl.reports.curves import by_chart, learning_curves, training_curves
from offrl.reports.estimates import estimate_sections
from offrl.reports.groups import Group, groups_by_task
from offrl.reports.history import History, read_history
from offrl.reports.markup import Html, Section, cautions, counted, folded, join, note, number, table, tag
from offrl.reports.returns import data_returns, final_returns


def run_sections(runs: Sequence[Location], stores: Sequence[Store]) -> list[Section]:
    """Describe the runs. `stores` are the report's datasets, which may be those that the runs learned from."""
    tasks = groups_by_task([read_history(run) for run in runs])
    sections = [Section(f"Runs on {name}", _task_body(groups, stores)) for name, groups in tasks.items()]
    return sections + estimate_sections(runs)


def _task_body(groups: list[Group], stores: Sequence[Store]) -> Html:
    evaluated = [group for group in groups if _is_evaluated(group)]
    others = [group for group in groups if not _is_evaluated(group)]
    names = list(dict.fromkeys(name for group in groups for name in group.traits))
    differing = [name for name in names if len({group.traits[name] for group in groups if name in group.traits}) > 1]

    parts = []
    if evaluated:
        parts += _evaluations(evaluated, stores)
    if others:
        parts += [tag("h3", "Training curves"), note("These runs have no evaluation in an environment.")]
        parts += map(training_curves, by_chart(others))
    if differing:
        parts += [tag("h3", "Settings that differ"), _settings_table(groups, differing)]
    if evaluated:
        parts.append(folded("Losses and other metrics", *map(training_curves, by_chart(evaluated))))
    parts.append(folded("All settings", _settings_table(groups, names)))
    parts.append(_run_list(groups))
    return join(parts)


def _is_evaluated(group: Group) -> bool:
    return any(len(run.metric("eval_return")) for run in group.runs)


def _evaluations(groups: list[Group], stores: Sequence[Store]) -> list[Html]:
    """Return the learning curves and the final returns."""
    returns, remarks = data_returns(groups, stores)
    remarks += [
        f"The run that {run.folder.address} was fine-tuned from is gone, so its curve starts at the switch."
        for group in groups
        for run in group.runs
        if run.start and not run.source
    ]
    curves = [learning_curves(some, returns) for some in by_chart(groups)]
    return [tag("h3", "Learning curves"), *curves, cautions(remarks), tag("h3", "Final return"), final_returns(groups)]


def _settings_table(groups: list[Group], names: list[str]) -> Html:
    """Tabulate the groups' traits, with whichever of groups and names are more as the rows."""
    lines = [["", *names]]
    for group in groups:
        texts = [group.traits[name].text if name in group.traits else "" for name in names]
        lines.append([group.label, *texts])
    if len(groups) <= len(names):
        lines = [list(column) for column in zip(*lines, strict=True)]
    header, *rows = lines
    return table(header, rows)


def _run_list(groups: list[Group]) -> Html:
    runs = [run for group in groups for run in group.runs]
    title = counted(len(runs), "run")
    unfinished = sum(not run.is_finished for run in runs)
    if unfinished:
        title += f", {unfinished} unfinished"
    header = ["Run", "Group", "Seed", "State", "Updates", "Steps", "Last return", "Best return"]
    header += ["Last length", "Last success"]
    return folded(title, table(header, [_run_row(group, run) for group in groups for run in group.runs]))


def _run_row(group: Group, run: History) -> list[str]:
    counts = [f"{values.max():,.0f}" if len(values) else "0" for values in map(run.metric, ("updates", "steps"))]
    scores = run.metric("eval_return")
    returns = [number(scores.iloc[-1]), number(scores.max())] if len(scores) else ["", ""]
    lengths = run.metric("eval_length")
    length = number(lengths.iloc[-1]) if len(lengths) else ""
    successes = run.metric("eval_success")
    success = f"{successes.iloc[-1]:.0%}" if len(successes) else ""
    return [run.folder.address, group.label, str(run.record.seed), _state(run), *counts, *returns, length, success]


def _state(run: History) -> str:
    if run.record.mode == "agent":
        return "saved by an Agent"
    return "finished" if run.is_finished else "unfinished"
