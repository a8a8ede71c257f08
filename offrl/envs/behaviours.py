"""Logging policies. Each gives actions for a stepper's lanes, and their probabilities where known."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import BadValueError, as_numbers, checked
from offrl.errors import OffrlError
from offrl.nets.exploration import draw, uniform

Behaviour: TypeAlias = Callable[[Columns], tuple[Columns, np.ndarray | None]]
"""From a stepper's state to action columns and, for the logged actions, propensities.

For discrete actions the latter may instead have a column for every action.
"""


class RandomBehaviour:
    def __init__(self, schema: Schema, lanes: int, seed: int) -> None:
        self._schema, self._lanes, self._rng = schema, lanes, np.random.default_rng(seed)
        leaves = schema.actions()
        # Sampling a Gymnasium space is slow for one value and fast for many.
        self._ahead = max(1, 4096 // (lanes * max(math.prod(spaces.shape_of(leaf)) for leaf in leaves.values())))
        self._spaces = {name: batch_space(leaf, self._ahead * lanes) for name, leaf in leaves.items()}
        for space in self._spaces.values():
            space.seed(int(self._rng.integers(1 << 62)))
        self._drawn: Columns = {}
        self._used = self._ahead
        ranges = [(leaf, spaces.id_range(leaf)) for leaf in leaves.values()]
        sizes = [np.broadcast_to(ids[1] - ids[0] + 1.0, spaces.shape_of(leaf)).prod() for leaf, ids in ranges if ids]
        is_known = len(sizes) == len(ranges) and math.isfinite(math.prod(sizes))
        self._propensity = np.full(lanes, 1 / math.prod(sizes)) if is_known else None

    def __call__(self, state: Columns) -> tuple[Columns, np.ndarray | None]:
        if isinstance(space := self._schema.action_space, Discrete) and self._schema.has_mask:
            action, propensity = draw(uniform(state["action_mask"]), self._rng)
            return {"action": action + space.start}, propensity
        if self._used == self._ahead:
            self._drawn, self._used = {name: space.sample() for name, space in self._spaces.items()}, 0
        start, self._used = self._used * self._lanes, self._used + 1
        return {name: drawn[start : start + self._lanes] for name, drawn in self._drawn.items()}, self._propensity


def function_behaviour(function: Callable[..., Any], schema: Schema) -> Behaviour:
    """Call the user's function for each lane. See `collect` for what it takes and returns."""
    try:
        takes_mask = schema.has_mask and "action_mask" in inspect.signature(function).parameters
    except ValueError:  # a built-in function has no signature
        takes_mask = False
    space, types = schema.action_space, schema.row_types()

    def behave(state: Columns) -> tuple[Columns, np.ndarray | None]:
        answers, chances = [], {}
        for lane in range(len(next(iter(state.values())))):
            seen = {name: part[lane].copy() for name, part in state.items()}
            obs = spaces.unflatten(schema.observation_space, seen, "obs")
            answer = function(obs, action_mask=seen["action_mask"]) if takes_mask else function(obs)
            if isinstance(space, Discrete) and isinstance(answer, tuple) and len(answer) == 2:
                answer, chances[lane] = answer
            answers.append(spaces.flatten(space, answer, "action"))
        try:
            actions = {name: as_numbers(name, [answer[name] for answer in answers]) for name in answers[0]}
            for name, part in actions.items():
                if part[0].size == 1 == math.prod(types[name][1]):
                    actions[name] = part.reshape(len(part), *types[name][1])
            actions = checked(schema, actions, np.arange(len(answers)))
        except OffrlError as error:
            cause = f'"{error.column}" {error.problem}.' if isinstance(error, BadValueError) else error
            raise OffrlError(f"The policy returned an action that does not fit: {cause}") from error
        if chances and isinstance(space, Discrete):
            return actions, _probabilities(chances, actions["action"] - space.start, int(space.n))
        return actions, None

    return behave


def _probabilities(chances: dict[int, Any], action: np.ndarray, count: int) -> np.ndarray:
    """From what the policy said in each lane to a column for each action, with NaN where it did not say."""
    table = np.full((len(action), count), np.nan)
    for lane, chance in chances.items():
        given = np.asarray(chance)
        in_range = given.dtype.kind in "iuf" and ((given >= 0) & (given <= 1)).all()
        if in_range and given.shape == (count,) and abs(given.sum() - 1) < 0.01:  # allows for rounding
            table[lane] = given
        elif in_range and given.ndim == 0:
            table[lane] = 0 if given == 1 else np.nan
            table[lane, action[lane]] = given
        if chance is not None and not table[lane, action[lane]] > 0:
            raise OffrlError(
                f"The policy returned {chance!r} beside its action. Return that action's probability, "
                f"above 0 and at most 1, or all {count} actions' probabilities, which sum to 1."
            )
    return table


def exploring(behaviour: Behaviour, schema: Schema, lanes: int, epsilon: float, noise: float, seed: int) -> Behaviour:
    """`behaviour` with Gaussian noise, and a random action instead with probability `epsilon`.

    Its propensities are those of the action that is logged in the end.
    """
    rng, space = np.random.default_rng(seed), schema.action_space
    random = RandomBehaviour(schema, lanes, int(rng.integers(1 << 62)))
    if noise and not (isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)):
        raise OffrlError(f"--noise is for continuous actions, not {spaces.describe(space)}. Use --epsilon.")

    def behave(state: Columns) -> tuple[Columns, np.ndarray | None]:
        actions, chances = behaviour(state)
        if noise and isinstance(space, Box):
            radius = np.where(space.bounded_below & space.bounded_above, space.high / 2 - space.low / 2, 1)
            noisy = actions["action"] + noise * radius * rng.standard_normal(actions["action"].shape)
            actions = {"action": noisy.clip(space.low, space.high).astype(space.dtype)}
        if epsilon:
            (others, at_random), replaced = random(state), rng.random(lanes) < epsilon
            actions = {name: np.where(replaced, others[name].T, part.T).T for name, part in actions.items()}
            if epsilon == 1:
                return actions, at_random
        if chances is None or not isinstance(space, Discrete):
            return actions, None
        mixed = (1 - epsilon) * chances + epsilon * uniform(state.get("action_mask", np.ones(chances.shape)))
        return actions, np.minimum(mixed[np.arange(lanes), actions["action"] - space.start], 1.0)

    return behave
