"""Fitting a new model's units to its data, before it learns anything."""

from dataclasses import replace

from offrl.data.schema import spaces
from offrl.errors import notify
from offrl.learners.learner import built_in_settings
from offrl.models.model import Model
from offrl.models.origins import origins_of
from offrl.models.ranges import fit_observer, ranges_of
from offrl.models.rewards import scaling_for_table, wild_rewards
from offrl.models.settings import ReplaySettings
from offrl.models.units import focus_actions, out_of_focus
from offrl.replay.scaling import RewardScaling
from offrl.replay.table import Table

PARTS_THAT_MEET_ACTIONS = {"actor", "critic", "network"}
MOST_SCALE_CHANGE = 10


def fit_observations(model: Model, table: Table) -> None:
    """Fit the normalisers, and what stands in for gaps."""
    prepare_normalizers(model, table)
    for name, observer in model.preprocess.observers():
        fit_observer(observer, table, name, model.preprocess.origins().get(name))


def prepare_normalizers(model: Model, table: Table) -> None:
    """Tell the normalisers what they must know before they observe any rows: origins, and which values are wild."""
    preprocess = model.preprocess
    if not any(preprocess.normalizers()):
        return
    preprocess.set_origins(origins_of(table))
    ranges = ranges_of(table)
    if ranges is None:
        return
    lows, highs = (ranges.by_leaf(table.schema, side) for side in ranges.usual_where_wild())
    for name, normalizer in preprocess.normalizers():
        if name in lows:
            origin = preprocess.origins().get(name, 0)
            normalizer.tame_outside(lows[name] - origin, highs[name] - origin)


def fit_actions(model: Model, table: Table) -> None:
    """Fit the codec to the logged actions, unless the user's own code was made for the bounds as they are."""
    if not model.algorithm.is_scaled_to_data or model.learner.task.parts.keys() & PARTS_THAT_MEET_ACTIONS:
        return
    for name in focus_actions(model.actions, table):
        notify(
            f'The bounds of "{name}" are far wider than the logged actions, so the policy keeps to about the range of '
            "those, online too. For a wider range, give the data or the environment the bounds that you mean."
        )


def warn_if_out_of_reach(model: Model, table: Table) -> None:
    """Warn if a trained model is given data with actions that it cannot take."""
    for name in out_of_focus(model.actions, table):
        notify(
            f'The data has values of "{name}" outside the range that the policy was fitted to at first, and keeps to. '
            "To use them, train anew on this data."
        )


def warn_of_wild_rewards(model: Model, table: Table) -> None:
    """Warn of rewards that may be glitches. They are learned from as they are, since a disaster looks the same."""
    wild = wild_rewards(table) if model.learner.NEEDS_REWARD else []
    if wild:
        notify(
            f"The reward is far from all others in {len(wild):,} of the rows, as {wild[0]:.4g} is, and may outweigh "
            "them. `offrl check` names the rows. If they are errors, mend them with offrl.relabel."
        )


def warn_of_unseen_images(model: Model) -> None:
    """Warn where the user probably means observations as images, and the model does not take them so."""
    leaves = spaces.leaves(model.schema.observation_space, "obs")
    for name, leaf in leaves.items():
        if spaces.is_stack_of_images(leaf) and not model.learner.task.parts:
            notify(
                f'"{name}" has four axes, so it gets no CNN. If it is a stack of frames, give single ones and set '
                "frame_stack."
            )
    if built_in_settings(model.settings).random_shift and not any(map(spaces.is_image, leaves.values())):
        notify("random_shift has no effect, as no observation is an image: a uint8 or bool Box of two or three axes.")


def centre_for_new_gamma(model: Model, table: Table | None) -> None:
    """Centre values again, after gamma has changed. A critic would take very long to move them all by itself."""
    old = model.units.rewards
    if not old.centre:
        return
    if table is None:
        notify("With another gamma and no dataset, values must first leave their old level, which can take long.")
        return
    new = scaling_for_table(table, model.settings.gamma, old.shift, is_discrete=model.learner.task.discrete)
    model.units.rewards = replace(new, scale=old.scale)  # the critics' weights were learned at that scale
    if old.scale > MOST_SCALE_CHANGE * new.scale:
        notify(f"At gamma={model.settings.gamma:g}, values are far larger than this run can learn well. Train anew.")


def fit_rewards(model: Model, table: Table | None, replay: ReplaySettings) -> None:
    """Set the scaling of rewards, unless it came with the weights. With no data, `auto` waits for online steps."""
    units = model.units
    if not model.learner.NEEDS_REWARD or units.has_reward_units:
        return
    if replay.reward_scale is None and table is not None:
        is_discrete = model.learner.task.discrete
        units.rewards = scaling_for_table(table, model.settings.gamma, replay.reward_shift, is_discrete=is_discrete)
        units.has_reward_units = True
    else:
        units.rewards = RewardScaling(replay.reward_shift, replay.reward_scale or 1.0)
        units.has_reward_units = replay.reward_scale not in (None, 1)
