"""Checking an exported policy against the one that it was made from."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from offrl.data.schema import spaces
from offrl.errors import OffrlError
from offrl.models.model import Model
from offrl.models.policy import Policy
from offrl.shipping.formats import Runner
from offrl.shipping.graph import Graph

BATCH_SIZES = (1, 2, 7, 64)
TOLERANCE = 1e-4  # as a share of an output's size; float32 sums in another order differ by about 1e-6


def made_up(model: Model, rows: int) -> spaces.Columns:
    rng = np.random.default_rng(rows)
    state = model.example_state((rows,), rng)
    for name, leaf in model.schema.observed().items():
        if isinstance(leaf, Box) and state[name].dtype.kind in "iu":  # pixels would otherwise all be nearly black
            low, high = (np.clip(bound.astype(float), -255, 255).astype(int) for bound in (leaf.low, leaf.high))
            state[name] = rng.integers(low, high + 1, state[name].shape).astype(state[name].dtype)
    return state


def check(exported: Runner, model: Model, owner: object) -> dict[str, Any]:
    """Raises unless they agree. Returns the rows tried, the near-ties among them, and the largest relative error."""
    graph, ties, errors = Graph(model), 0, [0.0]
    for rows in BATCH_SIZES:
        state = made_up(model, rows)
        found = dict(zip(graph.outputs, exported([state[name] for name in graph.inputs]), strict=True))
        expected = graph.answer(state)
        acted = Policy(model).act(
            spaces.unflatten(model.schema.observation_space, state, "obs"), state.get("action_mask")
        )
        for name, values in found.items():
            if values.shape != expected[name].shape:
                raise _disagreement(owner, name, rows, f"has the shape {values.shape}, not {expected[name].shape}")
            if name == "action" and model.learner.task.discrete:
                ties += _near_ties(values, acted, model, state, owner)
                continue
            errors.append(_action_error(values, acted, model) if name == "action" else _error(values, expected[name]))
            if not errors[-1] <= TOLERANCE:
                raise _disagreement(owner, name, rows, f"is off by {errors[-1]:.2g} of its size")
    return {"rows": sum(BATCH_SIZES), "near_ties": ties, "largest_error": max(errors)}


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))


def _action_error(found: np.ndarray, acted: np.ndarray, model: Model) -> float:
    """In halves of each dimension's range, beyond the rounding of the action's own type."""
    difference = found.astype(np.float64) - acted
    beyond = np.sign(difference) * np.maximum(np.abs(difference) - np.spacing(np.abs(acted)), 0)
    return _error(model.actions.to_learner(acted + beyond), model.actions.to_learner(acted))


def _near_ties(found: np.ndarray, acted: np.ndarray, model: Model, state: spaces.Columns, owner: object) -> int:
    places, encoding = model.actions.to_learner(found), model.schema.encoding
    if ((places < 0) | (places >= model.actions.size)).any():
        raise _disagreement(owner, "action", len(found), "is outside the action space")
    differs = ((encoding.logged_actions(found) if encoding else found) != acted).reshape(len(found), -1).any(axis=1)
    with torch.no_grad():
        scores = model({name: torch.tensor(part) for name, part in state.items()}).numpy()
    best, chosen = scores.max(axis=1), scores[np.arange(len(found)), places]
    if (wrong := differs & ~(best - chosen <= TOLERANCE * np.maximum(np.abs(best), 1))).any():
        raise _disagreement(owner, "action", len(found), f"is another in {wrong.sum()} of the rows")
    return int(differs.sum())


def _disagreement(owner: object, output: str, rows: int, problem: str) -> OffrlError:
    return OffrlError(
        f'{owner} was not written, as it disagrees with the policy: in a batch of {rows}, "{output}" {problem}. '
        "Try the other format, and check that modules of your own use no randomness and keep no state."
    )
