"""Tabular MDPs: their exact values, and logs drawn from them."""

import math
from dataclasses import dataclass

import numpy as np
import tabular
from gymnasium.spaces import Discrete
from harness import SAMPLES
from scipy import sparse

import offrl


@dataclass
class MDP:
    moves: np.ndarray  # state, action, next state
    rewards: np.ndarray  # of the same shape
    noise: float  # the deviation of rewards around those
    ends: np.ndarray  # true for the states that end an episode
    starts: np.ndarray
    gamma: float
    limit: float = math.inf

    def _solve(self, choose):
        """The starts' value, and Q. `choose` gives each state's value from its actions'."""
        value, means = np.zeros(len(self.starts)), (self.moves * self.rewards).sum(axis=2)
        moves = sparse.csr_array(self.moves.reshape(means.size, -1))
        while True:
            q = means + self.gamma * (moves @ value).reshape(means.shape)
            value, before = choose(q) * ~self.ends, value
            if np.abs(value - before).max() < 1e-9:
                return float(self.starts @ value), q

    def value(self, actions):
        return self._solve(lambda q: q[np.arange(len(q)), actions])[0]

    def best_actions(self):
        return self._solve(lambda q: q.max(axis=1))[1].argmax(axis=1)

    def gap(self):
        return self._solve(lambda q: q.max(axis=1))[0] - self._solve(lambda q: q.min(axis=1))[0]

    def observe(self, states, as_vectors):
        return np.eye(len(self.starts), dtype=np.float32)[states] if as_vectors else states

    def log(self, path, policy, episodes, rng, as_vectors=False):
        def draw(chances):
            return (chances.cumsum(axis=1) > rng.random((len(chances), 1)) * chances.sum(axis=1, keepdims=True)).argmax(
                axis=1
            )

        episode, state, steps = np.arange(episodes), rng.choice(len(self.starts), episodes, p=self.starts), []
        while len(episode) and len(steps) < self.limit:
            action = draw(policy[state])
            following = draw(self.moves[state, action])
            steps.append((episode, state, action, following))
            episode, state = episode[~self.ends[following]], following[~self.ends[following]]
        episode, *columns = map(np.concatenate, zip(*steps, strict=True))
        state, action, following = (column[np.argsort(episode, kind="stable")] for column in columns)
        return offrl.from_arrays(
            path,
            obs=self.observe(state, as_vectors),
            action=action,
            reward=self.rewards[state, action, following] + self.noise * rng.standard_normal(len(state)),
            next_obs=self.observe(following, as_vectors),
            terminated=self.ends[following],
            truncated=np.diff(np.sort(episode), append=-1) != 0,
            propensity=policy[state, action],
            observation_space=None if as_vectors else Discrete(len(self.starts)),
            action_space=Discrete(policy.shape[1]),
            overwrite=True,
        )


def ending(rng, states=8, actions=3):
    """Each step ends the episode with a chance of 5% to 15%. Returns it with a logging policy that tries everything."""
    going = rng.dirichlet(np.full(states, 0.5), (states + 1, actions))
    ending = rng.uniform(0.05, 0.15, (states + 1, actions, 1))
    moves = np.concatenate([going * (1 - ending), ending], axis=2)
    rewards = np.broadcast_to(rng.random((states + 1, actions, 1)), moves.shape)
    mdp = MDP(moves, rewards, 0.1, np.arange(states + 1) == states, np.append(np.full(states, 1 / states), 0), 0.95)
    return mdp, 0.5 / actions + 0.5 * rng.dirichlet(np.ones(actions), states + 1)


def limited(rng):
    """One of tabular.py's, where most episodes hit the time limit."""
    moves, rewards, policy = (np.concatenate([part, part[:1]]) for part in tabular.random_mdp(rng))
    ends = np.arange(len(moves)) == tabular.STATES
    rewards = np.broadcast_to(rewards[..., None], moves.shape)
    return MDP(moves, rewards, 0.1, ends, ~ends / tabular.STATES, tabular.GAMMA, tabular.TIME_LIMIT), policy


def icu_sepsis():
    """Returns it with the clinicians' policy."""
    with np.load(SAMPLES / "public" / "icu_sepsis" / "dynamics.npz") as file:
        starts = file["d_0"] / file["d_0"].sum()
        return MDP(file["tx_mat"], file["r_mat"], 0.0, np.arange(716) >= 713, starts, 1.0), file["expert_policy"]
