"""Writes the page of `improve`, for the person who decides."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offrl.reports.charts import COLOURS, GREY
from offrl.reports.estimates import METHODS
from offrl.reports.intervals import IntervalRow, interval_rows
from offrl.reports.markup import Html, Section, folded, join, note, number, table, tag
from offrl.reports.page import page

FEW_EXAMPLES = 200  # rows
THINNEST_SHOWN = 3


@dataclass(frozen=True)
class Segment:
    """Some of a log's rows, and what is done in them."""

    who: str
    share: float  # of all rows
    today: str
    new: str
    changed: float  # the share of its rows in which the policy acts otherwise than was logged
    examples: int  # its other rows


def decision_page(result: dict[str, Any], segments: Sequence[Segment]) -> str:
    """Return the HTML file about a result of `improve`."""
    sections = [
        Section("The verdict", _verdict(result)),
        Section("What it does differently, and for whom", _differences(segments)),
        Section("Where the data is thin", _thin_data(result, segments)),
        Section("What was assumed", _assumptions(result)),
        Section("How to confirm it", _test(result)),
        Section("How this was worked out", _method(result)),
    ]
    return page(result["summary"], sections)


def _verdict(result: dict[str, Any]) -> Html:
    if result["horizon"]:
        measure = f"its total reward over its first {result['horizon']:,} decisions"
    else:
        measure = f"its total reward, where each step counts {result['gamma']:g} times as much as the one before"
    parts = [tag("p", f"An episode is one run of decisions, such as a customer's. Its value is {measure}.")]
    if result["verdict"] != "cannot-tell":
        figures = {"Today": number(result["logged"]), "New policy": number(result["value"])}
        figures["Lift"] = f"{'+' * (result['lift'] > 0)}{number(result['lift'])}"
        parts.append(tag("div.tiles", *(tag("div", name, tag("b", figure)) for name, figure in figures.items())))
        row = IntervalRow("Lift", "with a 95% interval; the dashed line is no change", COLOURS[0], *_lift(result))
        parts += [tag("p"), interval_rows([row], reference=0)]
    if result["played"]:
        played = result["played"]
        parts.append(tag("p", f"Played in the environment, its mean return was {number(played['return_mean'])}."))
    parts += [tag("p.caution", caution["message"], " ", tag("b", caution["remedy"])) for caution in result["warnings"]]
    return join(parts)


def _lift(figure: dict[str, Any]) -> tuple[float | None, float | None, float | None]:
    return figure.get("lift"), figure.get("lift_low"), figure.get("lift_high")


def _differences(segments: Sequence[Segment]) -> Html:
    changed = sum(segment.share * segment.changed for segment in segments)
    rows = [(each.who, f"{each.share:.0%}", each.today, each.new, f"{each.changed:.0%}") for each in segments]
    return join(
        [
            tag("p", f"The new policy would have acted otherwise in {changed:.0%} of the logged decisions."),
            table(["Where", "Decisions", "Today", "New policy", "Changed"], rows),
            note("This is a summary: the policy uses every feature."),
        ]
    )


def _thin_data(result: dict[str, Any], segments: Sequence[Segment]) -> Html:
    thinnest = sorted(segments, key=lambda segment: segment.examples)[:THINNEST_SHOWN]
    rows = [(each.who, f"{each.examples:,}", "thin" if each.examples < FEW_EXAMPLES else "") for each in thinnest]
    return join(
        [
            tag(
                "p",
                "The verdict rests on the logged decisions that happened to be what the new policy would do. "
                f"The log has such a decision in or near {1 - result['unsupported']:.0%} of its situations. "
                "Among the episodes that were judged, these groups have the fewest:",
            ),
            table(["Where", "Decisions like the new policy's", ""], rows),
        ]
    )


def _assumptions(result: dict[str, Any]) -> Html:
    items = [
        "Whatever swayed both a decision and its outcome is among the features, or in the logged propensities.",
        "Every feature was known when its decision was made, and will be logged in the same way in future.",
        "The world will respond as it did in the log, and one episode's decisions do not affect another's.",
        "The reward is all that matters. The policy gives up anything else to raise it.",
    ]
    if result["beyond_log"] >= 0.01:
        items.append(
            f"{result['beyond_log']:.0%} of the time that is valued lies after the log stops. For both policies, "
            "episodes are taken to go on as similar ones in the log did."
        )
    return join([tag("ul", *(tag("li", item) for item in items)), tag("p", result["unseen"])])


def _test(result: dict[str, Any]) -> Html:
    sizes = result["ab_test"]
    if result["verdict"] == "cannot-tell":
        return tag("p", "Mend what the warnings name first. Until then, there is no lift to size a test by.")
    if sizes["episodes"] is None:
        return tag("p", "No gain is expected, so there is nothing for a test to confirm.")
    sentences = [
        f"Give {sizes['episodes']:,} episodes to each policy, at random, and follow each for {sizes['steps']:,} "
        "decisions or until it ends. If the lift is as estimated, such an A/B test finds it four times in five."
    ]
    if sizes["episodes_at_low"]:
        sentences.append(f"To find a lift at the low end of the interval, each needs {sizes['episodes_at_low']:,}.")
    return join([tag("p", " ".join(sentences)), note("This is for a two-sided test at 5%, if returns vary as logged.")])


def _standing(is_headline: bool, is_trusted: bool) -> str:
    if is_headline:
        return "used for the verdict"
    return "" if is_trusted else "ignore it: it rests on too few rows"


def _method(result: dict[str, Any]) -> Html:
    counts = result["episodes"]
    estimators = [
        IntervalRow(
            METHODS.get(name, name),
            _standing(name == result["estimator"], found["trusted"]),
            COLOURS[0] if name == result["estimator"] else GREY,
            *_lift(found),
            is_trusted=found["trusted"],
        )
        for name, found in result["estimators"].items()
    ]
    candidates = [
        IntervalRow(Path(found["run"]).name, "picked" * (found["run"] == result["run"]), GREY, *_lift(found))
        for found in result["candidates"]
    ]
    return join(
        [
            tag(
                "p",
                f"{len(candidates)} candidates learned from {counts['training']:,} episodes. One was picked on "
                f"{counts['picking']:,} others, and judged on a further {counts['judging']:,}. Where candidates "
                "cannot be told apart, the pick is the kind that usually does best, and not the highest figure.",
            ),
            folded("The lift by each estimator", interval_rows(estimators, reference=0)),
            folded("The candidates, on the episodes for picking", interval_rows(candidates, reference=0)),
            folded("The commands", tag("pre", "\n".join(result["commands"]))),
        ]
    )
