"""Records what a policy would do at each logged state."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Discrete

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
    stops_at_cuts: bool = False  # it is not known what would follow an episode that was cut off

    @staticmethod
    def of_model(model: Model, logged: Logged) -> "Decisions":
        """Run a policy as it is deployed: greedy, with its own normalisers and bounds, and within the log's masks."""
        model.check_keeps_no_state("An estimate")
        check_takes_gaps(model.schema, logged.schema, logged.name)
        frame_stack = model.settings.frame_stack
        to_logged = _to_logged_actions(model, logged)

        def act(rows: np.ndarray, at_next: bool) -> np.ndarray:
            blocks = logged.states(rows, frame_stack, at_next=at_next, origins=model.preprocess.origins())
            return np.concatenate([to_logged(model.greedy(state)) for _, state in blocks])

        model.eval()
        action = act(np.arange(len(logged)), at_next=False)
        next_action = np.roll(action, -1, axis=0)
        next_action[logged.lasts] = act(logged.lasts, at_next=True)
        return Decisions(action, next_action, frame_stack)

    @staticmethod
    def of_log(logged: Logged) -> "Decisions":
        """Return the logging policy's own decisions."""
        return Decisions(logged.action, np.roll(logged.action, -1, axis=0), stops_at_cuts=True)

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
