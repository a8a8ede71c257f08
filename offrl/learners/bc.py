"""Behaviour cloning: imitate the logged actions, whatever they earned."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from offrl.learners.learner import EVERY_KIND_OF_ACTION, ActorSettings, Learner, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.choices import Choices
from offrl.nets.distributions import Categorical
from offrl.nets.steadying import Averaged


@dataclass(frozen=True)
class BCSettings(ActorSettings):
    lr_end_factor: float = 0.0
    hidden: tuple[int, ...] = (128, 128)
    normalize_obs: bool = True


class BC(Learner):
    """Fits an actor to the logged actions: what is discrete by cross-entropy, and the rest by squared error."""

    Settings = BCSettings
    ACTIONS = EVERY_KIND_OF_ACTION
    PARTS = (*Learner.PARTS, "actor")
    POLICY = ("actor",)
    SCORES_ARE_LOGITS = True
    NEEDS_REWARD = False

    def __init__(self, task: Task, settings: BCSettings) -> None:
        super().__init__(task, settings)
        self.actor = self.make_network("actor", task.action_size)
        self.averaged_actor = Averaged(self.actor, settings.average_over)
        self.choices = Choices(task.levels)
        self.categorical = Categorical(task.levels)
        self.imitation_optimizer = self.make_optimizer(self.actor.parameters(), settings.lr)

    def forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        actor = self.averaged_actor if self.settings.average_over else self.actor
        return self.as_policy(actor(obs), mask)

    def update(self, batch: Batch, inputs: Tensors, variant: None) -> Tensors:
        scores = self.as_policy(self.actor(batch.obs), batch.action_mask)
        if self.task.discrete:
            losses = -self.categorical.log_prob(scores, batch.action)
        elif self.task.levels:  # mixed actions
            logits, means = self.choices.split_scores(scores)
            ids, amounts = self.choices.split_action(batch.action)
            losses = (means - amounts).square().mean(dim=1) - self.categorical.log_prob(logits, ids)
        else:
            losses = (scores - batch.action).square().mean(dim=1)
        loss = (batch.weight * losses).mean()
        self.imitation_optimizer.minimize(loss, inputs["lr_scale"])
        self.averaged_actor.follow()
        return {"loss": loss, "td_error": losses.detach()}
