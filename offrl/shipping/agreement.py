"""Checks an exported policy against the one that it was made from."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from offrl.data.schema import spaces
from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.models.acting.given_actions import given_actions
from offrl.models.acting.policy import Policy, users_actions
from offrl.models.gaps import Gaps
from offrl.models.model import STATE, Model
from offrl.nets.actions import Amounts
from offrl.shipping.draws import Draw, GivenDraws
from offrl.shipping.formats import Runner
from offrl.shipping.graph import Graph

EXAMPLE_ROWS = 3  # torch.export would take a batch size of 0 or 1 for a constant
BATCH_SIZES = (1, 2, 7, 64)
GAP_SHARE = 0.1  # of the made-up values, for a policy from a log
TOLERANCE = 1e-4  # as a share of an output's size; float32 sums in another order differ by about 1e-6


def random_state(model: Model, rows: int, draws: Mapping[str, Draw] = {}) -> spaces.Columns:
    """Draw a batch of raw inputs for the model's graph. The same number of rows gives the same batch."""
    rng = np.random.default_rng(rows)
    state = model.example_state((rows,), rng) | model.example_acting_state((rows,), rng)
    gaps = Gaps(model.schema)
    for name, leaf in model.schema.observed().items():
        if isinstance(leaf, Box) and state[name].dtype.kind in "iu":  # pixels would otherwise all be nearly black
            low, high = (np.clip(bound.astype(float), -255, 255).astype(int) for bound in (leaf.low, leaf.high))
            state[name] = rng.integers(low, high + 1, state[name].shape).astype(state[name].dtype)
        if gaps.marker(name) is not None:
            state[name][rng.random(state[name].shape) < GAP_SHARE] = gaps.marker(name)
    for name, origin in model.preprocess.origins().items():
        state[name] = state[name] + (origin if state[name].dtype.kind == "f" else origin.astype(np.int64))
    return state | {name: draw.sample(rows, rng) for name, draw in draws.items()}


def check(exported: Runner, model: Model, path: PathLike) -> dict[str, Any]:
    """Raise an error that names `path` unless the exported policy agrees with the model on random inputs.

    Return the rows tried, the near-ties among them, and the largest relative error.
    """
    graph = Graph(model)
    graph.lift_draws()
    codec = model.actions
    near_ties = 0
    largest_error = 0.0
    for rows in BATCH_SIZES:
        state = random_state(model, rows, graph.draws)
        found = dict(zip(graph.outputs, exported([state[name] for name in graph.inputs]), strict=True))
        expected = graph.answer(state)
        for name, values in found.items():
            if values.shape != expected[name].shape:
                raise disagreement(path, name, rows, f"has the shape {values.shape}, not {expected[name].shape}")

        acted, scores = _acted(graph, state)
        if codec.ids:
            near_ties += _count_near_ties(found, acted, scores, model, path)
        expected[f"next_{STATE}last_action"] = codec.to_learner(found)  # of whichever side of a tie it took
        errors = {name: _relative_error(found[name], expected[name]) for name in found if name not in codec.parts}
        if codec.amounts:
            columns = spaces.flatten(model.schema.action_space, acted, "action")
            chosen = codec.by_column(codec.greedy(scores))
            for name, part in codec.amounts.items():
                errors[name] = _action_error(found[name], columns[name], chosen[name], part)

        for name in filter(errors.__contains__, graph.outputs):
            if not errors[name] <= TOLERANCE:  # NaN fails too
                raise disagreement(path, name, rows, f"is off by {errors[name]:.2g} of its size")
            largest_error = max(largest_error, errors[name])
    return {"rows": sum(BATCH_SIZES), "near_ties": near_ties, "largest_error": largest_error}


def _acted(graph: Graph, inputs: spaces.Columns) -> tuple[Any, np.ndarray]:
    """Return the policy's actions for a batch of the graph's inputs, and the scores that they come from."""
    model = graph.model
    state = {name: part for name, part in inputs.items() if name not in graph.draws}
    draws = [torch.from_numpy(inputs[name]) for name in graph.draws]
    with GivenDraws(draws) if draws else nullcontext():
        scores = model.scores(model.state_of(state))
    if model.keeps_state or draws:
        return users_actions(model, model.actions.greedy(scores)), scores
    obs = spaces.unflatten(model.schema.observation_space, state, "obs")
    return Policy(model).act(obs, state.get("action_mask")), scores


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))


def _action_error(found: np.ndarray, acted: np.ndarray, chosen: np.ndarray, part: Amounts) -> float:
    """Return the error in halves of each dimension's range, beyond the rounding of the action's own type.

    `acted` is the policy's action, and `chosen` the same as its learner gave it.
    """
    exact = part.unrounded(chosen).reshape(acted.shape) if part.is_whole else acted
    rounding = 0.5 if part.is_whole else np.spacing(np.abs(acted))
    difference = found.astype(np.float64) - exact
    beyond = np.sign(difference) * np.maximum(np.abs(difference) - rounding, 0)
    return _relative_error(part.to_learner(exact + beyond), part.to_learner(exact))


def _count_near_ties(found: spaces.Columns, acted: Any, scores: np.ndarray, model: Model, path: PathLike) -> int:
    """Count the rows whose ids differ from the policy's, and raise unless each of them scores nearly as well."""
    codec = model.actions
    rows = len(scores)
    for name, part in codec.ids.items():
        if not part.holds(found[name]):
            raise disagreement(path, name, rows, "is outside the action space")

    def ids_and_scores(actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the id of each part of a learner's actions, and its score."""
        levels = codec.choices.levels or (codec.size,)
        ids = actions.reshape(rows, -1)[:, : len(levels)].astype(np.int64)
        return ids, np.take_along_axis(scores, ids + np.cumsum([0, *levels[:-1]]), axis=1)

    found_ids, chosen = ids_and_scores(codec.to_learner(found))
    acted_ids, best = ids_and_scores(given_actions(model.schema, codec, acted)[0])
    is_wrong = (np.abs(best - chosen) > TOLERANCE * np.maximum(np.abs(best), 1)).any(axis=1)
    if is_wrong.any():
        raise disagreement(path, "action", rows, f"is another in {is_wrong.sum()} of the rows")
    return int((found_ids != acted_ids).any(axis=1).sum())


def disagreement(path: PathLike, output: str, rows: int, problem: str) -> OffrlError:
    return OffrlError(
        f'{path} was not written, as it disagrees with the policy: in a batch of {rows}, "{output}" {problem}. '
        "Try the other format, and check that modules of your own draw only by torch, and keep state by keep_state."
    )
