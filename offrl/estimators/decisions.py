"""Records what a policy would do at each logged state."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError
from offrl.estimators.logged import Logged
from offrl.models.matching import check_takes_gaps
from offrl.models.model import Model


@dataclass(frozen=True)
class Decisions:
    """Holds a policy's action at each row's observation, and at the next one.

    Without actions, it stands for the policy that takes any legal action with equal probability.
    """

    action: np.ndarray | None = None
    next_action: np.ndarray | None = None
    frame_stack: int = 1
    is_logger: bool = False
    """The logging policy takes whatever was logged. So to its estimators, all actions are the same one."""

    @staticmethod
    def of_model(model: Model, logged: Logged) -> "Decisions":
        """Run a policy as it is deployed: greedy, with its own normalisers and bounds, and within the log's masks."""
        model.check_keeps_no_state("An estimate")
        check_takes_gaps(model.schema, logged.schema, logged.name)
        to_logged = _to_logged_actions(model.eval(), logged)

        def act(state: Columns) -> np.ndarray:
            return to_logged(model.greedy(state))

        return Decisions.of_function(act, logged, model.preprocess.origins(), model.settings.frame_stack)

    @staticmethod
    def of_function(
        choose: Callable[[Columns], np.ndarray], logged: Logged, origins: Columns, frame_stack: int = 1
    ) -> "Decisions":
        """Ask `choose` for its actions in blocks of states, which are relative to these `origins`."""

        def act(rows: np.ndarray, at_next: bool) -> np.ndarray:
            blocks = logged.states(rows, frame_stack, at_next=at_next, origins=origins)
            return np.concatenate([choose(state) for _, state in blocks])

        action = act(np.arange(len(logged)), at_next=False)
        next_action = np.roll(action, -1, axis=0)
        next_action[logged.lasts] = act(logged.lasts, at_next=True)
        return Decisions(action, next_action, frame_stack)

    @staticmethod
    def of_log(logged: Logged) -> "Decisions":
        """Return the logging policy's own decisions."""
        same = np.zeros_like(logged.action)
        return Decisions(same, same, is_logger=True)

    def logged_actions(self, logged: Logged) -> np.ndarray:
        """Return each row's logged action, as this policy's estimators see it."""
        return np.zeros_like(logged.action) if self.is_logger else logged.action

    def probabilities(
        self, rows: np.ndarray, mask: np.ndarray | None, action_count: int, *, at_next: bool = False
    ) -> np.ndarray:
        """Return the probability of each discrete action, at these rows' states or at their successors."""
        actions = self.next_action if at_next else self.action
        if actions is not None:
            return (actions[rows, None] == np.arange(action_count)).astype(np.float64)  # (rows, action_count)
        allowed = np.ones((len(rows), action_count)) if mask is None else mask | ~mask.any(axis=1, keepdims=True)
        return allowed / allowed.sum(axis=1, keepdims=True)


def _to_logged_actions(model: Model, logged: Logged) -> Callable[[np.ndarray], np.ndarray]:
    """Return what turns a learner's actions into those of `logged`, whose codec may differ."""
    if isinstance(logged.schema.action_space, Discrete):
        logged_ids = {choice: index for index, choice in enumerate(logged.schema.choices())}
        return np.array([logged_ids[choice] for choice in model.schema.choices()]).take

    def recode(actions: np.ndarray) -> np.ndarray:
        columns = model.actions.to_env(actions)
        if not all(part.holds(columns[name]) for name, part in logged.codec.ids.items()):
            raise OffrlError(f"The policy takes actions that the space of {logged.name} lacks. Use data that has them.")
        return logged.codec.to_learner(columns)

    return recode
