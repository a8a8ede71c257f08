"""Shows a sweep's table, and the runs of it that failed."""

from pathlib import Path

import pandas as pd

from offrl.errors import OffrlError
from offrl.reports.markup import Section, cautions, join, note, number, table, tag


def sweep_section(folder: Path) -> Section:
    title = f"Sweep {folder}"
    path = folder / "results.csv"
    if not path.exists():
        return Section(title, note("It has no table yet. One is written when all of its runs have ended."))
    try:
        points = pd.read_csv(path, dtype=str, keep_default_na=False)
        settings = list(points.columns[: list(points.columns).index("score")])
        rows = [[*point[settings], *_outcome(point)] for _, point in points.iterrows()]
        failures = [f"{point['runs']}. {point['failure']}" for _, point in points.iterrows() if point["failure"]]
        measures = " and ".join(filter(None, points["by"].unique())) or "return"
    except (KeyError, ValueError) as error:
        raise OffrlError(f"{path} is damaged ({error!r}). Repeat the sweep's command to write it again.") from error

    parts = [
        note(f"The score is the mean {measures} over the seeds, best first, with a 95% interval."),
        table([*settings, "Score", "Interval", "Seeds scored"], rows),
    ]
    if failures:
        parts += [tag("h3", "Failures"), cautions(failures)]
    return Section(title, join(parts))


def _outcome(point: pd.Series) -> list[str]:
    score, low, high = (number(float(point[name])) if point[name] else "" for name in ("score", "low", "high"))
    scored = int(point["scored"])
    return [score or "none", f"{low} to {high}" if low else "", f"{scored} of {scored + int(point['missing'])}"]
