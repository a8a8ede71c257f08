"""The algorithms that have a name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from offrl.errors import unknown
from offrl.learners.dqn import DQN
from offrl.learners.learner import Learner


@dataclass(frozen=True)
class Algorithm:
    name: str
    learner: type[Learner]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Where they differ from its learner's."""
    defining: tuple[str, ...] = ()
    """Settings that make it this algorithm, and so do not carry over when fine-tuning switches to or from it."""


ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in [
        Algorithm("dqn", DQN),
        Algorithm("cql", DQN, {"cql_alpha": 1.0, "normalize_obs": True, "n_step": 3, "clip_norm": 1.0}, ("cql_alpha",)),
    ]
}


def find_algorithm(name: str) -> Algorithm:
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]
