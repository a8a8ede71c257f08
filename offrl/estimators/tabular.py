"""Runs fitted Q evaluation where states and actions are ids. A table then fits exactly, without gradient steps."""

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
    moves: sparse.csr_array, reward: np.ndarray, unseen: np.ndarray, visit_share: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return the values that equal `reward + moves @ values`, and whether they were found.

    An `unseen` state takes the mean of all values, weighted by each state's share of the visits.
    """
    if len(reward) <= MOST_DENSE_STATES:
        matrix = np.eye(len(reward)) - moves.toarray()
        matrix[unseen] -= visit_share
        with suppress(np.linalg.LinAlgError):  # with gamma 1, an episode that may never end
            return np.linalg.solve(matrix, reward), True
    bellman = linalg.LinearOperator(moves.shape, lambda v: v - moves @ v - unseen * (visit_share @ v), dtype=float)
    value, has_failed = linalg.gmres(bellman, reward, rtol=1e-6, restart=100, maxiter=5)
    return value, not has_failed


class TableFit:
    """Fits a table of values by solving the Bellman equation. Its values are those of the last `fit`."""

    REFITS = 200

    def __init__(self, logged: Logged) -> None:
        assert logged.action_count
        self._logged = logged
        self._action_count = logged.action_count

        # States are numbered from 0 among those that occur.
        rows = np.arange(len(logged))
        ids = [state["obs"] for at_next in (False, True) for _, state in logged.states(rows, at_next=at_next)]
        distinct, numbers = np.unique(np.concatenate(ids), return_inverse=True)
        self._state_count = len(distinct)
        self._state, self._next_state = numbers.reshape(2, -1)
        self._decisions: Decisions | None = None

    def fit(self, decisions: Decisions, counts: np.ndarray, seed: int) -> bool:
        """Fit the policy's values to each episode taken `counts` times, and return whether they settled."""
        if decisions is not self._decisions:
            self._decisions = decisions
            self._policy = self._policy_of(decisions)
        logged = self._logged
        weight = counts[logged.episode]
        pair = self._state * self._action_count + logged.action  # each row's place in a flat table
        tried = self._sum_by_pair(pair, weight)
        visits = tried.sum(axis=1)
        visit_share = visits / visits.sum()
        unseen = visits == 0

        # A row counts towards its state's value through its own action, and through the prior of every action.
        per_row = self._policy / (tried + PRIOR_ROWS)
        through_prior = PRIOR_ROWS * per_row.sum(axis=1) / np.maximum(visits, 1)
        share = weight * (per_row.ravel()[pair] + through_prior[self._state])
        moves, reward = self._markov_chain(share)
        self._value, is_solved = _solve(moves, reward, unseen, visit_share)

        targets = weight * (logged.reward + logged.discount * self._value[self._next_state])
        sums = self._sum_by_pair(pair, targets)
        average = np.where(unseen, visit_share @ self._value, sums.sum(axis=1) / np.maximum(visits, 1))
        self._q = (sums + PRIOR_ROWS * average[:, None]) / (tried + PRIOR_ROWS)
        return is_solved

    def values(self, rows: np.ndarray, *, at_next: bool = False) -> np.ndarray:
        """Return the policy's values, from these rows' states or from their successors."""
        states = self._next_state if at_next else self._state
        return self._value[states[rows]]

    def logged_values(self, rows: np.ndarray) -> np.ndarray:
        """Return the values of the logged actions, with the policy acting after them."""
        return self._q[self._state[rows], self._logged.action[rows]]

    def _policy_of(self, decisions: Decisions) -> np.ndarray:
        """Return the probability of each action in each state, as a mean over the state's visits."""
        logged = self._logged
        total = np.zeros((self._state_count, self._action_count))

        def add(rows: np.ndarray, states: np.ndarray, at_next: bool) -> None:
            for block, state in logged.states(rows, at_next=at_next):
                mask = state.get("action_mask")
                probabilities = decisions.probabilities(block, mask, self._action_count, at_next=at_next)
                np.add.at(total, states[block], probabilities)

        add(np.arange(len(logged)), self._state, at_next=False)
        if not decisions.stops_at_cuts:
            add(logged.cuts, self._next_state, at_next=True)
        return total / np.maximum(total.sum(axis=1, keepdims=True), 1)

    def _sum_by_pair(self, pair: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Add the rows' values up into a table of states by actions."""
        sums = np.bincount(pair, values, self._state_count * self._action_count)
        return sums.reshape(self._state_count, self._action_count)

    def _markov_chain(self, share: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the discounted moves between states, and each state's reward, where each row has this `share`."""
        used = np.flatnonzero(share)
        state = self._state[used]
        next_state = self._next_state[used]
        discounted_share = (share * self._logged.discount)[used]
        moves = sparse.csr_array((discounted_share, (state, next_state)), (self._state_count, self._state_count))
        reward = np.bincount(state, (share * self._logged.reward)[used], self._state_count)
        return moves, reward
