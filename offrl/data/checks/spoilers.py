"""Looks for what spoils a log as evidence about other policies, though every value in it may be right."""

from collections.abc import Iterator
from itertools import chain, islice, product

import numpy as np

from offrl.data.checks.findings import Finding, episodes_of, finding
from offrl.data.checks.sample import Sample, sample_rows
from offrl.data.checks.trees import Binned, group_means
from offrl.data.checks.variables import MOST_VALUES
from offrl.data.schema.encoding import size_of
from offrl.data.store.reader import Store
from offrl.errors import Caution

UNSEEN = (
    "No check can rule out that something unlogged swayed both decisions and outcomes, that a feature was filled in "
    "after the decision, or that the world has changed since."
)
FEWEST_ROWS = 1000
FEWEST_EPISODES = 20
SURE = 5  # standard errors
FIXED_CHANCE = 0.97  # of the likeliest action
MOST_FIXED_ROWS = 0.8
LEAST_FREE_VARIANCE = 0.02  # of a continuous action, given the features
MOST_IMPLIED = 1.15  # times the number of rows, that the propensities of one action imply
LEAST_IMPLIED = 0.75
LEAK_SHARE = 0.25  # of what all else leaves unexplained, that one feature alone does
COPY_CORRELATION = 0.999
LEAK_MARGIN = 0.1  # of the outcome's variance, which all else must leave unexplained in any case
LEAST_ACTION_SHARE = 0.05  # of what the features leave unexplained
NEXT_TO_NOTHING = 1e-3  # of the outcome's variance
LEAST_DRIFT = 0.2  # standard deviations of an outcome
LEAST_FREE_PROPENSITY = 0.05  # of its variance, given the features and the action
LEAST_LINK_TO_PROPENSITY = 0.04  # a correlation
LEAST_LINK_TO_PAST = 0.1


def is_log(store: Store) -> bool:
    """Say whether the data came from a table, or from anything else but a known environment, and has rewards."""
    header = store.header
    return header.schema.has_reward and (header.schema.encoding is not None or not header.env)


def _is_checkable(store: Store) -> bool:
    return sample_rows(store) >= FEWEST_ROWS and store.header.episodes >= FEWEST_EPISODES


def not_checked(store: Store) -> list[Caution]:
    """Say what `find_spoilers` leaves out of this log."""
    if not _is_checkable(store):
        message = "The data is too small, or its rows too wide, to be checked for leaks, drift and the like."
    elif size_of(store.header.schema.observation_space) > MOST_VALUES:
        message = f"Only the first {MOST_VALUES} features, and no images, are checked for leaks, drift and the like."
    else:
        return []
    return [Caution(code="not_checked", message=message, remedy="Make sure that each feature was known beforehand.")]


def find_spoilers(store: Store) -> list[Finding]:
    """List the warnings about a log."""
    if not is_log(store) or not _is_checkable(store):
        return []
    sample = Sample(store)
    if not sample.variables or sample.episode[-1] < FEWEST_EPISODES:
        return []
    wrong = list(_wrong_propensities(sample))
    return [
        *_poor_overlap(sample),
        *wrong,
        *islice(chain(_copies(sample), _leaks(sample)), 1),
        *_drift(sample, store),
        *_unlogged_influence(sample, trusts_propensities=not wrong),
    ]


def _poor_overlap(sample: Sample) -> Iterator[Finding]:
    if sample.is_one_choice:
        chances = (sample.actions - sample.action_errors)[sample.tested & sample.has_listed_action].max(axis=1)
        fixed = np.sum(chances > FIXED_CHANCE) / (len(chances) or 1)
        if fixed < MOST_FIXED_ROWS:
            return
        cause = f"In {fixed:.0%} of the rows, the features all but fix the action"
    else:
        free = np.square(sample.action_errors[sample.tested]).mean()
        if free > LEAST_FREE_VARIANCE:
            return
        cause = f"The features explain {1 - free:.0%} of how the action varies"
    message = f"{cause}, so the log does not show what another would bring."
    yield finding("poor_overlap", message, "Choose at random for a share of the decisions, and log those.")


def _propensities(sample: Sample) -> np.ndarray | None:
    known = sample.columns.get("propensity")
    return known if sample.is_one_choice and known is not None and (known > 0).all() else None


def _wrong_propensities(sample: Sample) -> Iterator[Finding]:
    """Test that rows with one action, each counted 1 / propensity times, are as many as all rows.

    They may be fewer where that action was not on offer, but the likeliest of all actions always was, unless masked.
    """
    propensity = _propensities(sample)
    if propensity is None:
        return
    likeliest = (sample.actions - sample.action_errors).argmax(axis=1)
    took_likeliest = sample.actions[np.arange(len(likeliest)), likeliest]
    implied = [sample.mean_and_error(took / propensity) for took in (took_likeliest, *sample.actions.T)]
    odd = [mean for mean, error in implied if mean - SURE * error > MOST_IMPLIED]
    if sample.has_listed_action.all() and not sample.schema.has_mask:
        odd += [mean for mean, error in implied[:1] if mean + SURE * error < LEAST_IMPLIED]
    if odd:
        yield finding(
            "wrong_propensities",
            f"The propensities do not fit the log: an action is taken {odd[0]:.2g} times as often as they say.",
            "Each must be the chance of the action in its own row. Correct them, or convert with --propensity none.",
        )


def _leak(name: str, sign: str) -> Finding:
    return finding(
        "possible_leak",
        f'"{name}" {sign}. If it was recorded after the decision, a policy would lean on what it cannot know.',
        "Check when it is known. If that is later, leave it out with --ignore, or log its earlier value.",
        features=[name],
    )


def _copies(sample: Sample) -> Iterator[Finding]:
    """Find a feature that is an outcome in other units, however well the others foretell that."""
    for (outcome, values), (variable, feature) in product(
        sample.outcomes.items(), zip(sample.variables, sample.features.T, strict=True)
    ):
        is_known = ~np.isnan(feature)
        if is_known.mean() < 0.5:
            continue
        pair = np.stack([feature[is_known], values[is_known, 0]])
        if np.ptp(pair, axis=1).all() and abs(np.corrcoef(pair)[0, 1]) > COPY_CORRELATION:
            yield _leak(variable.name, f"moves exactly with {outcome}")


def _leaks(sample: Sample) -> Iterator[Finding]:
    """Find a feature that alone foretells an outcome far better than all else that was known, the row before too."""
    bins = sample.feature_bins
    before = np.roll(bins, 1, axis=0) * sample.follows[:, None]
    context = [sample.action_bins, Binned.of(sample.step[:, None].astype(float)).bins]
    for outcome, values in sample.outcomes.items():
        alone = [sample.unexplained(values - group_means(one, values, ~sample.tested), values) for one in bins.T]
        best = int(np.argmin(alone))
        if alone[best] > LEAK_SHARE:
            continue
        name = sample.variables[best].name
        others = bins[:, [variable.name != name for variable in sample.variables]]
        without_it = sample.unexplained(sample.errors(values, others, before, *context), values)
        stands_out = alone[best] < LEAK_SHARE * (without_it - LEAK_MARGIN)
        if stands_out and not _action_still_matters(sample, outcome):
            yield _leak(name, f"alone explains {1 - alone[best]:.0%} of {outcome}, and nothing else comes near")


def _action_still_matters(sample: Sample, outcome: str) -> bool:
    """Say whether the action adds to what the features tell. One that has the outcome in it leaves nothing to add."""
    values = sample.outcomes[outcome]
    without_action = sample.unexplained(sample.errors(values, sample.feature_bins), values)
    with_action = sample.unexplained(sample.outcome_errors[outcome][:, None], values)
    return without_action > NEXT_TO_NOTHING and with_action < (1 - LEAST_ACTION_SHARE) * without_action


def _drift(sample: Sample, store: Store) -> Iterator[Finding]:
    """Compare the first and the last third of the log in its outcomes, and in the actions' effects on them."""
    time, meaning = _time(sample, store)
    early, late = np.quantile(time, [1 / 3, 2 / 3])
    contrasts = [np.ones(len(time)), *(part / (part.std() or 1) for part in sample.action_errors.T)]
    for outcome, errors in sample.outcome_errors.items():
        for contrast in contrasts:
            first, first_error = sample.mean_and_error(errors * contrast, time <= early)
            last, last_error = sample.mean_and_error(errors * contrast, time >= late)
            if abs(last - first) > max(LEAST_DRIFT, SURE * np.hypot(first_error, last_error)):
                yield finding(
                    "drift",
                    f"For the same features and action, {outcome} differs between the first and the last third of "
                    f"the log, {meaning}. What held then may not hold now.",
                    "Add a feature for what has changed, or use only the recent part.",
                )
                return


def _time(sample: Sample, store: Store) -> tuple[np.ndarray, str]:
    """Return something that rises with each row's time, and say what it is."""
    tags = [tag for tag in store.header.tags if tag.kind != "group"]
    episodes, starts, _ = episodes_of(store, sample.rows)
    for tag in sorted(tags, key=lambda tag: tag.kind != "time"):
        stretches = np.split(episodes, np.flatnonzero(np.diff(episodes) > 1) + 1)
        began = np.concatenate([store.read(tag.array, part[0], part[-1] + 1)[part - part[0]] for part in stretches])
        if np.ptp(np.quantile(began.astype(float), [1 / 3, 2 / 3], method="lower")) > 0:
            return began.astype(float), f'by "{tag.name}"'
        if tag.kind == "time" and sample.follows.any():  # all began together
            return sample.rows - starts, f'by "{tag.name}"'
    return sample.rows, "in the order of its episodes"


def _unlogged_influence(sample: Sample, trusts_propensities: bool) -> Iterator[Finding]:
    cause = next(_signs_of_influence(sample, trusts_propensities), None)
    if cause:
        yield finding(
            "unlogged_influence",
            f"Something that is not among the features seems to have swayed decisions and outcomes: {cause}.",
            "Find out what those who decided could see, and add it to the log.",
        )


def _signs_of_influence(sample: Sample, trusts_propensities: bool) -> Iterator[str]:
    """Yield links between decisions and outcomes that remain once the features are accounted for."""
    propensity = _propensities(sample) if trusts_propensities else None
    if propensity is not None:
        logarithm = np.log(propensity, dtype=np.float64)[:, None]
        errors = sample.errors(logarithm, sample.feature_bins, sample.action_bins)
        is_free = np.ptp(logarithm) > 0.01 and sample.unexplained(errors, logarithm) > LEAST_FREE_PROPENSITY
        # What makes one action likelier makes another rarer, so a link may show only in one action's rows.
        parts = [True, *(sample.actions.T > 0)]
        for (outcome, surprise), rows in product(sample.outcome_errors.items(), parts):
            if is_free and _are_linked(sample, errors[:, 0], surprise, rows, LEAST_LINK_TO_PROPENSITY):
                yield f"rows that look alike have different propensities, and those foretell {outcome}"

    if "the reward" in sample.outcome_errors:
        earlier = np.roll(sample.outcome_errors["the reward"], 1)
        if any(
            _are_linked(sample, part, earlier, sample.follows, LEAST_LINK_TO_PAST) for part in sample.action_errors.T
        ):
            yield "in rows that look alike, the action depends on how the step before turned out"


def _are_linked(sample: Sample, one: np.ndarray, other: np.ndarray, among: np.ndarray | bool, least: float) -> bool:
    """Say whether two errors have a sure correlation of at least `least`."""
    covariance, error = sample.mean_and_error(one * other, among)
    return bool(abs(covariance) > max(least * one.std() * other.std(), SURE * error))
