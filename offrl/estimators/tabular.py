"""Fitted Q evaluation where states and actions are ids. A table then fits exactly, and needs no gradient steps."""

from contextlib import suppress

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged

# Each action also counts this many rows of its state's average action. That fills in for one that was never tried,
# and keeps one whose few rows all stayed in their state from looking like a trap.
PRIOR_ROWS = 0.1
MOST_DENSE_STATES = 1500


def _solve(
    moves: sparse.csr_array, reward: np.ndarray, unseen: np.ndarray, usual: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The values that equal `reward + moves @ values`, where an `unseen` state has the mean of the `usual` ones."""
    if len(reward) <= MOST_DENSE_STATES:
        matrix = np.eye(len(reward)) - moves.toarray()
        matrix[unseen] -= usual
        with suppress(np.linalg.LinAlgError):  # with gamma 1, an episode that may never end
            return np.linalg.solve(matrix, reward), True
    bellman = linalg.LinearOperator(moves.shape, lambda v: v - moves @ v - unseen * (usual @ v), dtype=float)
    value, has_failed = linalg.gmres(bellman, reward, rtol=1e-6, restart=100, maxiter=5)
    return value, not has_failed


class TableFit:
    REFITS = 200

    def __init__(self, logged: Logged) -> None:
        assert logged.choices
        self._logged, self._choices, rows = logged, logged.choices, np.arange(len(logged))
        seen = [state["obs"] for following in (False, True) for _, state in logged.states(rows, 1, following)]
        ids, numbered = np.unique(np.concatenate(seen), return_inverse=True)
        self._states, (self._state, self._next) = len(ids), numbered.reshape(2, -1)
        self._discount = logged.gamma * ~logged.terminated
        self._decisions: Decisions | None = None

    def _policy_of(self, decisions: Decisions) -> np.ndarray:
        """States by actions: the chances, as a mean over the state's visits."""
        logged, total = self._logged, np.zeros((self._states, self._choices))
        for rows, following in [
            (np.arange(len(logged)), False),
            (logged.cut[: 0 if decisions.stops_at_cuts else None], True),
        ]:
            for part, state in logged.states(rows, 1, following):
                chances = decisions.chances(part, state.get("action_mask"), self._choices, following)
                np.add.at(total, (self._next if following else self._state)[part], chances)
        return total / np.maximum(total.sum(axis=1, keepdims=True), 1)

    def fit(self, decisions: Decisions, counts: np.ndarray, seed: int) -> bool:
        """To each episode taken `counts` times. Returns whether the values settled."""
        if decisions is not self._decisions:
            self._decisions, self._policy = decisions, self._policy_of(decisions)
        logged, state, shape = self._logged, self._state, (self._states, self._choices)
        weight, pair = counts[logged.episode], state * self._choices + logged.action
        tried = np.bincount(pair, weight, shape[0] * shape[1]).reshape(shape)
        visits = tried.sum(axis=1)
        per_row = self._policy / (tried + PRIOR_ROWS)
        share = weight * (per_row.ravel()[pair] + (PRIOR_ROWS * per_row.sum(axis=1) / np.maximum(visits, 1))[state])
        used = np.flatnonzero(share)
        reward = np.bincount(state[used], (share * logged.reward)[used], self._states)
        moves = sparse.csr_array(((share * self._discount)[used], (state[used], self._next[used])), (self._states,) * 2)
        usual, unseen = visits / visits.sum(), visits == 0
        value, is_solved = _solve(moves, reward, unseen, usual)
        targets = weight * (logged.reward + self._discount * value[self._next])
        sums = np.bincount(pair, targets, tried.size).reshape(shape)
        average = np.where(unseen, usual @ value, sums.sum(axis=1) / np.maximum(visits, 1))
        self._q, self._value = (sums + PRIOR_ROWS * average[:, None]) / (tried + PRIOR_ROWS), value
        return is_solved

    def values(self, rows: np.ndarray, following: bool = False) -> np.ndarray:
        """Of the policy, from these rows' states or from their successors."""
        return self._value[(self._next if following else self._state)[rows]]

    def logged_values(self, rows: np.ndarray) -> np.ndarray:
        """Of the logged action, with the policy acting after it."""
        return self._q[self._state[rows], self._logged.action[rows]]
