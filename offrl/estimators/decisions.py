"""What a policy would do at each logged state."""

from dataclasses import dataclass

import numpy as np

from offrl.estimators.logged import Logged
from offrl.models.model import Model


@dataclass(frozen=True)
class Decisions:
    """For each row, the action at its observation and at the next one. None: any legal one, with equal chances."""

    now: np.ndarray | None = None
    following: np.ndarray | None = None
    frame_stack: int = 1
    stops_at_cuts: bool = False  # it is not known what would follow an episode that was cut off

    @staticmethod
    def of_model(model: Model, logged: Logged) -> "Decisions":
        """As the policy is deployed: greedy, with its own normalisers and bounds, and within the log's masks."""
        stack = model.settings.frame_stack
        places = {choice: index for index, choice in enumerate(logged.schema.choices())} if logged.choices else None
        convert = (
            np.array([places[choice] for choice in model.schema.choices()]).take if places else model.actions.to_env
        )

        def act(rows: np.ndarray, following: bool) -> np.ndarray:
            return np.concatenate([convert(model.greedy(state)) for _, state in logged.states(rows, stack, following)])

        model.eval()
        now = act(np.arange(len(logged)), False)
        following = np.roll(now, -1, axis=0)
        following[logged.lasts] = act(logged.lasts, True)
        return Decisions(now, following, stack)

    @staticmethod
    def of_log(logged: Logged) -> "Decisions":
        return Decisions(logged.action, np.roll(logged.action, -1, axis=0), stops_at_cuts=True)

    def chances(self, rows: np.ndarray, mask: np.ndarray | None, choices: int, following: bool = False) -> np.ndarray:
        """Rows by discrete actions."""
        if (actions := self.following if following else self.now) is not None:
            return (actions[rows, None] == np.arange(choices)).astype(np.float64)
        allowed = np.ones((len(rows), choices)) if mask is None else mask | ~mask.any(axis=1, keepdims=True)
        return allowed / allowed.sum(axis=1, keepdims=True)
