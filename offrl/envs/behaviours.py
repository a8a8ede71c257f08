"""The behaviour policies that data is collected with.

Each gives actions for a stepper's lanes and, where they are known, their *propensities*: the probabilities that the
policy had of taking those actions.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns, Leaf
from offrl.data.schema.values import BadValueError, as_numbers, checked
from offrl.errors import OffrlError
from offrl.nets.exploration import draw, uniform

Behaviour: TypeAlias = Callable[[Columns], tuple[Columns, np.ndarray | None]]
"""Takes a stepper's state, and returns action columns and those actions' propensities.

For discrete actions the latter may instead have a column for every action.
"""

VALUES_AT_ONCE = 4096  # sampling a Gymnasium space is slow for one value and fast for many
SEED_LIMIT = 1 << 62
SUM_TOLERANCE = 0.01  # for rounding in the probabilities that a user's policy gives


class RandomBehaviour:
    """Samples each action from the action space, or from those that the mask allows."""

    def __init__(self, schema: Schema, lanes: int, seed: int) -> None:
        self._schema = schema
        self._lanes = lanes
        self._rng = np.random.default_rng(seed)

        leaves = schema.actions()
        largest_leaf = max(math.prod(spaces.shape_of(leaf)) for leaf in leaves.values())
        self._steps_at_once = max(1, VALUES_AT_ONCE // (lanes * largest_leaf))
        self._spaces = {name: batch_space(leaf, self._steps_at_once * lanes) for name, leaf in leaves.items()}
        for space in self._spaces.values():
            space.seed(int(self._rng.integers(SEED_LIMIT)))
        self._drawn: Columns = {}
        self._steps_used = self._steps_at_once

        count = _count_actions(leaves.values())
        self._propensity = np.full(lanes, 1 / count) if math.isfinite(count) else None

    def __call__(self, state: Columns) -> tuple[Columns, np.ndarray | None]:
        space = self._schema.action_space
        if isinstance(space, Discrete) and self._schema.has_mask:
            action, propensity = draw(uniform(state["action_mask"]), self._rng)
            return {"action": action + space.start}, propensity

        if self._steps_used == self._steps_at_once:
            self._drawn = {name: batched.sample() for name, batched in self._spaces.items()}
            self._steps_used = 0
        start = self._steps_used * self._lanes
        self._steps_used += 1
        return {name: drawn[start : start + self._lanes] for name, drawn in self._drawn.items()}, self._propensity


def _count_actions(leaves: Iterable[Leaf]) -> float:
    """Return how many different actions there are, which is infinity if any part is a Box."""
    counts = []
    for leaf in leaves:
        ids = spaces.id_range(leaf)
        if ids is None:
            return math.inf
        lowest, highest = ids
        counts.append(np.broadcast_to(highest - lowest + 1.0, spaces.shape_of(leaf)).prod())
    return math.prod(counts)


def function_behaviour(function: Callable[..., Any], schema: Schema) -> Behaviour:
    """Make a behaviour that calls the user's function for each lane. See `collect` for what that takes and returns."""
    takes_mask = schema.has_mask and _takes_mask(function)
    space = schema.action_space
    shapes = {name: shape for name, (_, shape) in schema.row_types().items()}

    def behave(state: Columns) -> tuple[Columns, np.ndarray | None]:
        lanes = len(next(iter(state.values())))
        answers = []
        probabilities = {}  # by lane
        for lane in range(lanes):
            seen = {name: part[lane].copy() for name, part in state.items()}
            obs = spaces.unflatten(schema.observation_space, seen, "obs")
            answer = function(obs, action_mask=seen["action_mask"]) if takes_mask else function(obs)
            if isinstance(space, Discrete) and isinstance(answer, tuple) and len(answer) == 2:
                answer, probabilities[lane] = answer
            answers.append(spaces.flatten(space, answer, "action"))

        try:
            actions = {name: as_numbers(name, [answer[name] for answer in answers]) for name in answers[0]}
            for name, part in actions.items():
                if part[0].size == 1 == math.prod(shapes[name]):  # a single number may come in any shape
                    actions[name] = part.reshape(lanes, *shapes[name])
            actions = checked(schema, actions, np.arange(lanes))
        except OffrlError as error:
            cause = f'"{error.column}" {error.problem}.' if isinstance(error, BadValueError) else error
            raise OffrlError(f"The policy returned an action that does not fit: {cause}") from error

        if probabilities and isinstance(space, Discrete):
            return actions, _probability_table(probabilities, actions["action"] - space.start, int(space.n))
        return actions, None

    return behave


def _takes_mask(function: Callable[..., Any]) -> bool:
    try:
        return "action_mask" in inspect.signature(function).parameters
    except ValueError:  # a built-in function has no signature
        return False


def _probability_table(probabilities: dict[int, Any], action: np.ndarray, count: int) -> np.ndarray:
    """Turn what the policy said in each lane into a column for each action, with NaN where it did not say."""
    table = np.full((len(action), count), np.nan)
    for lane, said in probabilities.items():
        given = np.asarray(said)
        in_range = given.dtype.kind in "iuf" and ((given >= 0) & (given <= 1)).all()
        if in_range and given.shape == (count,) and abs(given.sum() - 1) < SUM_TOLERANCE:
            table[lane] = given
        elif in_range and given.ndim == 0:
            table[lane] = 0 if given == 1 else np.nan  # a certain action leaves nothing for the others
            table[lane, action[lane]] = given
        if said is not None and not table[lane, action[lane]] > 0:
            raise OffrlError(
                f"The policy returned {said!r} beside its action. Return that action's probability, "
                f"above 0 and at most 1, or all {count} actions' probabilities, which sum to 1."
            )
    return table


def exploring(behaviour: Behaviour, schema: Schema, lanes: int, epsilon: float, noise: float, seed: int) -> Behaviour:
    """Add Gaussian noise to `behaviour`, and take a random action instead with probability `epsilon`.

    The propensities are those of the action that is logged in the end.
    """
    rng = np.random.default_rng(seed)
    space = schema.action_space
    random = RandomBehaviour(schema, lanes, int(rng.integers(SEED_LIMIT)))
    if noise and not (isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)):
        raise OffrlError(f"--noise is for continuous actions, not {spaces.describe(space)}. Use --epsilon.")

    def behave(state: Columns) -> tuple[Columns, np.ndarray | None]:
        actions, probabilities = behaviour(state)
        if noise and isinstance(space, Box):
            radius = np.where(space.bounded_below & space.bounded_above, space.high / 2 - space.low / 2, 1)
            noisy = actions["action"] + noise * radius * rng.standard_normal(actions["action"].shape)
            actions = {"action": noisy.clip(space.low, space.high).astype(space.dtype)}

        if epsilon:
            random_actions, random_propensity = random(state)
            replaced = rng.random(lanes) < epsilon
            # Transposing puts the lanes last, where `replaced` broadcasts.
            actions = {name: np.where(replaced, random_actions[name].T, part.T).T for name, part in actions.items()}
            if epsilon == 1:
                return actions, random_propensity

        if probabilities is None or not isinstance(space, Discrete):
            return actions, None
        allowed = state.get("action_mask", np.ones(probabilities.shape))
        mixed = (1 - epsilon) * probabilities + epsilon * uniform(allowed)
        propensity = mixed[np.arange(lanes), actions["action"] - space.start]
        return actions, np.minimum(propensity, 1.0)

    return behave
