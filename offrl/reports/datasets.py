"""The section about a dataset."""

from typing import Any

from offrl.data.checks.check import check
from offrl.data.dataset import Dataset, store_of, summary
from offrl.data.ingest.importing import describe_rows
from offrl.reports.distributions import distribution, distributions
from offrl.reports.markup import Html, Section, cautions, facts, join, note, number, tag

MOST_NAMES = 60


def dataset_section(data: Dataset, knows_endings: bool) -> Section:
    info, store, episodes = summary(data), store_of(data), store_of(data).episodes
    warnings = [warning["message"] for warning in check(data)["warnings"]]
    parts = [
        _summary(info, knows_endings),
        tag("h3", "Checks"),
        cautions(warnings) or note("Every checksum holds, and nothing looks suspicious."),
    ]
    if len(data):
        spreads = distribution("Return", episodes["return"]), distribution("Length", episodes["length"])
        parts += [tag("h3", "Episodes"), tag("div.cards", *spreads)]
        parts += [tag("h3", "Actions"), distributions(store, "action")]
        parts += [tag("h3", "Features"), distributions(store, "obs")]
    if info["reading"]:
        parts += [tag("h3", "How it was converted"), _conversion(info["reading"], knows_endings)]
    return Section(f"Dataset {data.path.resolve().name}", join(parts))


def _summary(info: dict[str, Any], knows_endings: bool) -> Html:
    figures = {"transitions": f"{info['transitions']:,}", "episodes": f"{info['episodes']:,}"}
    returns = None
    if info["episodes"]:
        figures["mean return"] = number(info["return_mean"])
        figures["mean length"] = number(info["transitions"] / info["episodes"])
        returns = ", ".join(f"{name} {number(info[f'return_{name}'])}" for name in ("std", "min", "median", "max"))
    endings = f"{info['terminated']:,} terminated, {info['truncated']:,} truncated"
    extras = [name for name, key in [("propensities", "has_propensity"), ("action masks", "has_mask")] if info[key]]
    details = [
        ("Path", f"{info['path']} ({info['format']}, {number(info['bytes'] / 1e6)} MB)"),
        ("Environment", info["env"]),
        ("Observations", info["observation_space"]),
        ("Actions", info["action_space"]),
        ("Also holds", ", ".join(extras)),
        ("Endings", endings if knows_endings else "The source does not say how its episodes end."),
        ("Return", returns),
        ("Fingerprint", info["fingerprint"]),
    ]
    tiles = (tag("div", tag("b", value), name) for name, value in figures.items())
    return join([tag("div.tiles", *tiles), facts(details)])


def _conversion(reading: dict[str, Any], knows_endings: bool) -> Html:
    # Where the endings are unknown, episode_end was only assumed in order to look at the data.
    hidden = () if knows_endings else ("episode_end",)
    mapping = {role: value for role, value in reading["mapping"].items() if value != "none" and role not in hidden}
    roles = [(role, _listed(value)) for role, value in (mapping | {"not used": reading["unused"]}).items()]
    remarks = [*reading["notes"], *map(describe_rows, reading["rows"])]
    return join([facts([("Source", f"{reading['source']} ({reading['format']})"), *roles]), cautions(remarks)])


def _listed(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    return ", ".join(map(str, value[:MOST_NAMES])) + f" and {len(value) - MOST_NAMES:,} more" * (
        len(value) > MOST_NAMES
    )
