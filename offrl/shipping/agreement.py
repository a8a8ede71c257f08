"""Checks an exported policy against the one that it was made from."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from offrl.data.schema import spaces
from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.models.gaps import Gaps
from offrl.models.model import Model
from offrl.models.policy import Policy, users_actions
from offrl.shipping.formats import Runner
from offrl.shipping.graph import Graph

BATCH_SIZES = (1, 2, 7, 64)
GAP_SHARE = 0.1  # of the made-up values, for a policy from a log
TOLERANCE = 1e-4  # as a share of an output's size; float32 sums in another order differ by about 1e-6


def random_state(model: Model, rows: int) -> spaces.Columns:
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
    return state


def check(exported: Runner, model: Model, path: PathLike) -> dict[str, Any]:
    """Raise an error that names `path` unless the exported policy agrees with the model on random inputs.

    Return the rows tried, the near-ties among them, and the largest relative error.
    """
    graph = Graph(model)
    near_ties = 0
    largest_error = 0.0
    for rows in BATCH_SIZES:
        state = random_state(model, rows)
        found = dict(zip(graph.outputs, exported([state[name] for name in graph.inputs]), strict=True))
        expected = graph.answer(state)
        acted = _acted(model, state)

        for name, values in found.items():
            if values.shape != expected[name].shape:
                raise _disagreement(path, name, rows, f"has the shape {values.shape}, not {expected[name].shape}")
            if name == "action" and model.learner.task.discrete:
                near_ties += _count_near_ties(values, acted, model, state, path)
                continue
            error = _action_error(values, acted, model) if name == "action" else _relative_error(values, expected[name])
            if not error <= TOLERANCE:  # NaN fails too
                raise _disagreement(path, name, rows, f"is off by {error:.2g} of its size")
            largest_error = max(largest_error, error)
    return {"rows": sum(BATCH_SIZES), "near_ties": near_ties, "largest_error": largest_error}


def _acted(model: Model, state: spaces.Columns) -> Any:
    """Return the policy's actions for a batch of raw inputs."""
    if model.keeps_state:
        return users_actions(model, model.greedy(model.state_of(state)))
    obs = spaces.unflatten(model.schema.observation_space, state, "obs")
    return Policy(model).act(obs, state.get("action_mask"))


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))


def _action_error(found: np.ndarray, acted: np.ndarray, model: Model) -> float:
    """Return the error in halves of each dimension's range, beyond the rounding of the action's own type."""
    difference = found.astype(np.float64) - acted
    beyond = np.sign(difference) * np.maximum(np.abs(difference) - np.spacing(np.abs(acted)), 0)
    return _relative_error(*(model.actions.to_learner({"action": action}) for action in (acted + beyond, acted)))


def _count_near_ties(found: np.ndarray, acted: np.ndarray, model: Model, state: spaces.Columns, path: PathLike) -> int:
    """Count the discrete actions that differ from the policy's, and raise unless each scores nearly as well."""
    rows = len(found)
    indices = model.actions.to_learner({"action": found})
    if ((indices < 0) | (indices >= model.actions.size)).any():
        raise _disagreement(path, "action", rows, "is outside the action space")

    encoding = model.schema.encoding
    labelled = encoding.logged_actions(found) if encoding else found
    differs = (labelled != acted).reshape(rows, -1).any(axis=1)

    scores = model.scores(model.state_of(state))
    best = scores.max(axis=1)
    chosen = scores[np.arange(rows), indices]
    is_near_best = best - chosen <= TOLERANCE * np.maximum(np.abs(best), 1)
    is_wrong = differs & ~is_near_best
    if is_wrong.any():
        raise _disagreement(path, "action", rows, f"is another in {is_wrong.sum()} of the rows")
    return int(differs.sum())


def _disagreement(path: PathLike, output: str, rows: int, problem: str) -> OffrlError:
    return OffrlError(
        f'{path} was not written, as it disagrees with the policy: in a batch of {rows}, "{output}" {problem}. '
        "Try the other format, and check that modules of your own use no randomness, and keep state only by keep_state."
    )
