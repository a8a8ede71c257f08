"""Makes the section about a dataset."""

from typing import Any

from offrl.data.dataset import summary
from offrl.data.ingest.importing import describe_rows
from offrl.data.store.reader import Store
from offrl.reports.distributions import distribution, distributions
from offrl.reports.markup import Html, Section, cautions, facts, join, note, number, tag

MOST_NAMES = 60


def dataset_section(store: Store, warnings: list[str], knows_endings: bool) -> Section:
    """Describe a store, with the `warnings` that `check` had about it."""
    info = summary(store)
    parts = [
        _summary(info, knows_endings),
        tag("h3", "Checks"),
        cautions(warnings) or note("Every checksum holds, and nothing looks suspicious."),
    ]
    if store.header.rows:
        returns = distribution("Return", store.episodes["return"]) if info["has_reward"] else None
        lengths = distribution("Length", store.episodes["length"])
        parts += [tag("h3", "Episodes"), tag("div.cards", returns, lengths)]
        parts += [tag("h3", "Actions"), distributions(store, "action")]
        parts += [tag("h3", "Features"), distributions(store, "obs")]
    if info["reading"]:
        parts += [tag("h3", "How it was converted"), _conversion(info["reading"], knows_endings)]
    return Section(f"Dataset {store.origin.path.resolve().name}", join(parts))


def _summary(info: dict[str, Any], knows_endings: bool) -> Html:
    """Show the main figures as tiles, and the other facts below them."""
    figures = {"transitions": f"{info['transitions']:,}", "episodes": f"{info['episodes']:,}"}
    returns = None if info["has_reward"] else "None: the data has no reward."
    if info["return_mean"] is not None:
        figures["mean return"] = number(info["return_mean"])
        returns = ", ".join(f"{name} {number(info[f'return_{name}'])}" for name in ("std", "min", "median", "max"))
    if info["episodes"]:
        figures["mean length"] = number(info["transitions"] / info["episodes"])
    tiles = [tag("div", tag("b", value), name) for name, value in figures.items()]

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
    return join([tag("div.tiles", *tiles), facts(details)])


def _conversion(reading: dict[str, Any], knows_endings: bool) -> Html:
    """Show which of the source's columns got which role, and what was remarked while it was read."""
    roles = {role: value for role, value in reading["mapping"].items() if value != "none"}
    if not knows_endings:
        roles.pop("episode_end", None)  # it was only assumed in order to look at the data
    roles["not used"] = reading["unused"]

    details = [("Source", f"{reading['source']} ({reading['format']})")]
    details += [(role, _listed(value)) for role, value in roles.items()]
    remarks = [*reading["notes"], *map(describe_rows, reading["rows"])]
    return join([facts(details), cautions(remarks)])


def _listed(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    shown = ", ".join(map(str, value[:MOST_NAMES]))
    if len(value) > MOST_NAMES:
        return f"{shown} and {len(value) - MOST_NAMES:,} more"
    return shown
