"""A recurrent DQN (Hausknecht and Stone, 2015), which also sees its last action and reward, as R2D2 does.

    python examples/recurrent_dqn.py

trains it and `dqn` on a corridor whose exit is shown only at the first step. In an environment of your own:

    offrl train examples.recurrent_dqn:RecurrentDQN --env CartPole-v1 --out runs/recurrent --steps 20000
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import offrl


@dataclass(frozen=True)
class Settings(offrl.LearnerSettings):
    lr: float = 3e-3
    batch_size: int = 16
    hidden: tuple[int, ...] = (32,)  # of the observation's embedding
    clip_grad_norm: float = 1.0
    memory: int = offrl.setting(32, "Width of the GRU.", least=1, structural=True)
    sequence_length: int = offrl.setting(12, "Steps that it learns to remember over.", least=1)
    tau: float = offrl.setting(0.05, "How far the target network moves at each update.", most=1)
    epsilon: float = offrl.setting(0.2, "Chance of a random action while training.", most=1)


class RecurrentQ(nn.Module):
    def __init__(self, embed_obs: nn.Module, width: int, actions: int) -> None:
        super().__init__()
        self.embed_obs = embed_obs
        self.embed_action = nn.Embedding(actions, width)
        self.embed_reward = nn.Linear(1, width)
        self.cell = nn.GRUCell(width, width)
        self.head = nn.Linear(width, actions)
        nn.init.zeros_(self.embed_action.weight)

    def embed(self, obs: Tensor, last_action: Tensor, last_reward: Tensor) -> Tensor:
        return self.embed_obs(obs) + self.embed_action(last_action) + self.embed_reward(last_reward.unsqueeze(1))

    def forward(self, batch: offrl.Batch) -> tuple[Tensor, Tensor]:
        """Return the values of all actions at each step of the sequences, and at its successor: (B * T, actions)."""
        now = self.embed(*(part.flatten(0, 1) for part in (batch.obs, batch.last_action, batch.last_reward)))
        then = self.embed(*(part.flatten(0, 1) for part in (batch.next_obs, batch.action, batch.reward)))
        memories = [None]  # a GRU takes that for zeros
        for inputs in now.unflatten(0, batch.valid.shape).unbind(dim=1):
            memories.append(self.cell(inputs, memories[-1]))
        memory = torch.stack(memories[1:], dim=1).flatten(0, 1)
        return self.head(memory), self.head(self.cell(then, memory))


class RecurrentDQN(offrl.Learner):
    Settings = Settings
    ACTIONS = ("discrete",)

    def __init__(self, task: Any, settings: Settings) -> None:
        super().__init__(task, settings)
        self.q = RecurrentQ(self.make_network("obs", settings.memory), settings.memory, task.action_size)
        self.target_q = offrl.Target(self.q)
        self.optimizer = self.make_optimizer(self.q.parameters(), settings.lr)

        # A sequence leads up to the drawn row. So it begins with its episode where it can, as the memory does.
        self.ask_for(sequence_length=settings.sequence_length, lookback=settings.sequence_length - 1)
        self.keep_state(memory=torch.zeros(settings.memory))

    def forward_with_state(
        self, obs: Tensor, mask: Tensor | None, state: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        memory = self.q.cell(self.q.embed(obs, state["last_action"], state["last_reward"]), state["memory"])
        return self.as_policy(self.q.head(memory), mask), {"memory": memory}

    def explore(
        self, scores: np.ndarray, mask: np.ndarray | None, progress: Any, rng: np.random.Generator
    ) -> tuple[np.ndarray, None]:
        if rng.random() < self.settings.epsilon:
            scores = rng.random(scores.shape) + (0 if mask is None else mask)
        return scores.argmax(axis=1), None

    def update(self, batch: offrl.Batch, inputs: dict[str, Tensor], variant: None) -> dict[str, Tensor]:
        values, next_values = self.q(batch)
        with torch.no_grad():  # a double-Q target
            mask = None if batch.next_action_mask is None else batch.next_action_mask.flatten(0, 1)
            choice = self.as_policy(next_values, mask).argmax(dim=1, keepdim=True)
            _, target_values = self.target_q(batch)
            target = batch.reward + batch.discount * target_values.gather(1, choice).view_as(batch.reward)
        td_error = target - values.gather(1, batch.action.reshape(-1, 1)).view_as(target)
        loss = (batch.weight * td_error.square()).mean()  # padding has no weight

        self.optimizer.minimize(loss, inputs["lr_scale"])
        self.target_q.follow(self.q, self.settings.tau)
        return {"loss": loss, "td_error": td_error.detach()}


class Corridor(gym.Env):
    """The first step shows which of two exits pays 1. The choice comes at the last, and the wrong exit costs 1."""

    observation_space = gym.spaces.Box(-1, 1, (2,))  # the sign, and whether this is the end
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length: int = 10) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.exit = self.np_random.integers(2)
        self.steps_left = self.length
        return np.float32([2 * self.exit - 1, 0]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.steps_left -= 1
        obs = np.float32([0, self.steps_left == 1])
        if self.steps_left:
            return obs, 0.0, False, False, {}
        return obs, 1.0 if action == self.exit else -1.0, True, False, {"is_success": action == self.exit}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, algo in {"dqn": "dqn", "the recurrent DQN": RecurrentDQN}.items():
            run = offrl.train(algo, env=Corridor, out=Path(folder) / "run", steps=4000, eval_every=0, overwrite=True)
            result = offrl.evaluate(run, env=Corridor, episodes=2000)
            print(f"The mean return of {name} is {result['return_mean']:.2f}. Guessing gives 0, and remembering 1.")


if __name__ == "__main__":
    main()
