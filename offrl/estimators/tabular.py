"""Runs fitted Q evaluation where states and actions are ids. A table then fits exactly, without gradient steps."""

from contextlib import suppress

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged

# An action that was never tried is valued as its state's average one. One whose few rows all stayed in their state
# would look like a trap, so it also counts a little of that average. All others are valued by their rows alone.
PRIOR_ROWS = 0.1
FEW_ROWS = 5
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
    """Fits a table of values by solving the Bellman equation. Its values are those of the last `fit`.

    It holds only the *pairs* of a state and an action that were logged.
    """

    REFITS = 200

    def __init__(self, logged: Logged) -> None:
        self._logged = logged
        # States are numbered from 0 among those that occur.
        rows = np.arange(len(logged))
        ids = [state["obs"] for at_next in (False, True) for _, state in logged.states(rows, at_next=at_next)]
        distinct, numbers = np.unique(np.concatenate(ids), return_inverse=True)
        self._state_count = len(distinct)
        self._state, self._next_state = numbers.reshape(2, -1)
        self._leaves = logged.terminated | (self._state != self._next_state)
        self._decisions: Decisions | None = None

    def fit(self, decisions: Decisions, counts: np.ndarray, seed: int) -> bool:
        """Fit the policy's values to each episode taken `counts` times, and return whether they settled."""
        if decisions is not self._decisions:
            self._take_policy(decisions)
        logged = self._logged
        weight = counts[logged.episode]
        tried = np.bincount(self._pair, weight)
        visits = np.bincount(self._state, weight, self._state_count)
        is_doubtful = (tried < FEW_ROWS) & (np.bincount(self._pair, weight * self._leaves) == 0)
        self._trust = tried / (tried + PRIOR_ROWS * is_doubtful)  # in a pair's own rows
        self._share_of_pair = weight / np.maximum(tried, 1)[self._pair]
        self._share_of_state = weight / np.maximum(visits, 1)[self._state]
        self._visit_share = visits / visits.sum()
        self._unseen = visits == 0

        # A row counts towards its state's value through its own action, and through the state's average one.
        trusted = self._policy * self._trust
        rest = 1 - np.bincount(self._pair_state, trusted, self._state_count)
        share = trusted[self._pair] * self._share_of_pair + rest[self._state] * self._share_of_state
        moves, reward = self._markov_chain(share)
        if not logged.horizon:
            value, is_solved = _solve(moves, reward, self._unseen, self._visit_share)
            self._value = value[None]
            return is_solved

        self._value = np.zeros((logged.horizon + 1, self._state_count))  # by the steps left
        for left in range(1, logged.horizon + 1):
            value = reward + moves @ self._value[left - 1]
            self._value[left] = value + self._unseen * (self._visit_share @ value)
        return True

    def values(self, rows: np.ndarray, left: np.ndarray, *, at_next: bool = False) -> np.ndarray:
        """Return the policy's values, from these rows' states or from their successors, with so many steps `left`."""
        states = self._next_state if at_next else self._state
        return self._value[left, states[rows]]

    def logged_values(self, left: np.ndarray) -> np.ndarray:
        """Return the value of each row's logged action, with the policy acting after it."""
        logged = self._logged
        values = np.zeros(len(logged))
        for steps in np.unique(left):
            targets = logged.reward + logged.discount * self._value[max(steps - 1, 0), self._next_state]
            average = np.bincount(self._state, self._share_of_state * targets, self._state_count)
            average = np.where(self._unseen, self._value[steps], average)
            own = np.bincount(self._pair, self._share_of_pair * targets)
            by_pair = self._trust * own + (1 - self._trust) * average[self._pair_state]
            values = np.where(left == steps, by_pair[self._pair], values)
        return values

    def _take_policy(self, decisions: Decisions) -> None:
        """List the pairs, and find the policy's probability of each as a mean over its state's visits."""
        logged = self._logged
        actions = logged.codec.size
        keys, self._pair = np.unique(self._state * actions + decisions.logged_actions(logged), return_inverse=True)
        self._pair_state, pair_action = np.divmod(keys, actions)
        numbers = np.arange(1, len(keys) + 1)  # from 1, as a sparse array holds no 0
        pairs = sparse.csr_array((numbers, (self._pair_state, pair_action)), (self._state_count, actions))

        total = np.zeros(len(keys))
        for block, state in logged.states(np.arange(len(logged))):
            probabilities = decisions.probabilities(block, state.get("action_mask"), actions)
            offered = pairs[self._state[block]].tocoo()
            np.add.at(total, offered.data - 1, probabilities[offered.row, offered.col])
        self._policy = total / np.bincount(self._state)[self._pair_state]
        self._decisions = decisions

    def _markov_chain(self, share: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the discounted moves between states, and each state's reward, where each row has this `share`."""
        used = np.flatnonzero(share)
        state = self._state[used]
        next_state = self._next_state[used]
        discounted_share = (share * self._logged.discount)[used]
        moves = sparse.csr_array((discounted_share, (state, next_state)), (self._state_count, self._state_count))
        reward = np.bincount(state, (share * self._logged.reward)[used], self._state_count)
        return moves, reward
