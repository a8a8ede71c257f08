"""A Decision Transformer (Chen et al., 2021): it clones the data, given the return that was still to come.

    python examples/decision_transformer.py

trains it on Pendulum data of mixed quality, and then asks it for several returns. On data of your own:

    offrl train examples.decision_transformer:DecisionTransformer --data data.zarr --out runs/dt --updates 10000
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import offrl

TOKENS = 3  # of a step: the last action, the return-to-go and the observation


@dataclass(frozen=True)
class Settings(offrl.LearnerSettings):
    gamma: float = 1.0  # returns-to-go are plain sums
    lr: float = 3e-3
    lr_end_factor: float = 0.0
    batch_size: int = 64
    hidden: tuple[int, ...] = (64,)  # of the observation's embedding
    normalize_obs: bool = True
    clip_grad_norm: float = 0.25
    context: int = offrl.setting(5, "Steps that it attends to.", least=1, structural=True)
    width: int = offrl.setting(32, "Of a token.", least=1, structural=True)
    heads: int = offrl.setting(2, "Of attention. They must divide the width.", least=1, structural=True)
    blocks: int = offrl.setting(2, "Of attention and an MLP.", least=1, structural=True)
    horizon: int = offrl.setting(200, "Steps that have an embedding of their own.", least=1, structural=True)
    dropout: float = offrl.setting(0.0, "On what each block adds.", most=0.9)
    weight_decay: float = offrl.setting(1e-4, "As in AdamW.")
    return_scale: float = offrl.setting(500.0, "What returns are divided by.", least=1e-9, structural=True)
    target_return: float = offrl.setting(-150.0, "The return to ask for when acting.", least=-np.inf)


class Block(nn.Module):
    """Attention and then an MLP, each after a LayerNorm and added to its input."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, visible: Tensor) -> Tensor:
        query, key, value = self.project(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, visible)  # (B, heads, tokens, width / heads)
        tokens = tokens + self.dropout(self.join(attended.transpose(1, 2).flatten(2)))
        return tokens + self.dropout(self.mlp(tokens))


class DecisionTransformer(offrl.Learner):
    Settings = Settings
    ACTIONS = ("continuous",)

    def __init__(self, task: Any, settings: Settings) -> None:
        super().__init__(task, settings)
        width = settings.width
        self.embed_action = nn.Linear(task.action_size, width)
        self.embed_return = nn.Linear(1, width)
        self.embed_obs = self.make_network("obs", width)
        self.embed_step = nn.Embedding(settings.horizon, width)
        nn.init.normal_(self.embed_step.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(width, settings.heads, settings.dropout) for _ in range(settings.blocks))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, task.action_size), nn.Tanh())
        self.optimizer = self.make_optimizer(self.parameters(), settings.lr, weight_decay=settings.weight_decay)

        places = torch.arange(TOKENS * settings.context)
        self.register_buffer("causal", places[:, None] >= places, persistent=False)
        self.register_buffer("itself", places[:, None] == places, persistent=False)
        self.register_buffer("age", settings.context - 1 - places // TOKENS, persistent=False)  # in steps

        self.ask_for(sequence_length=settings.context, returns_to_go=True)
        self.keep_state(return_to_go=settings.target_return, tokens=torch.zeros(len(places), width))

    def embed(self, last_action: Tensor, return_to_go: Tensor, obs: Tensor, step: Tensor) -> Tensor:
        """Turn rows of single steps into their tokens: (rows, TOKENS, width)."""
        scaled_return = return_to_go.unsqueeze(1) / self.settings.return_scale
        tokens = [self.embed_action(last_action), self.embed_return(scaled_return), self.embed_obs(obs)]
        return torch.stack(tokens, dim=1) + self.embed_step(step.clamp(max=self.settings.horizon - 1)).unsqueeze(1)

    def actions(self, tokens: Tensor, visible: Tensor) -> Tensor:
        """Read each step's action off its last token: (B, context * TOKENS, width) gives (B, context, actions)."""
        for block in self.blocks:
            tokens = block(tokens, visible)
        return self.head(tokens[:, TOKENS - 1 :: TOKENS])

    def forward_with_state(self, obs: Tensor, mask: None, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return_to_go = state["return_to_go"] - state["last_reward"]
        newest = self.embed(state["last_action"], return_to_go, obs, state["step"])
        tokens = torch.cat([state["tokens"][:, TOKENS:], newest], dim=1)
        has_happened = self.age <= state["step"][:, None, None, None]  # (B, 1, 1, tokens)
        visible = (self.causal & has_happened) | self.itself
        return self.actions(tokens, visible)[:, -1], {"return_to_go": return_to_go, "tokens": tokens}

    def update(self, batch: offrl.Batch, inputs: dict[str, Tensor], variant: None) -> dict[str, Tensor]:
        steps = [part.flatten(0, 1) for part in (batch.last_action, batch.return_to_go, batch.obs, batch.step)]
        tokens = self.embed(*steps).view(len(batch.valid), -1, self.settings.width)
        errors = (self.actions(tokens, self.causal) - batch.action).square().mean(dim=2)
        loss = (batch.weight * errors).mean()  # padding comes last, and has no weight
        self.optimizer.minimize(loss, inputs["lr_scale"])
        return {"loss": loss}


def swing_up(obs: np.ndarray) -> np.ndarray:
    """Pump energy into the pendulum, and catch it at the top."""
    cos, sin, speed = obs
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    torque = -10 * sin - 2 * speed if cos > 0.85 else np.copysign(1, speed) * missing_energy
    return np.clip([torque], -2, 2).astype(np.float32)


def mixed_data(folder: Path, steps: int) -> offrl.Dataset:
    """Collect equal parts of play, from `swing_up` with ever more random actions."""
    path = folder / "pendulum.h5"
    for part, epsilon in enumerate([0.0, 0.3, 0.5, 0.7, 1.0]):
        options = {"policy": swing_up, "epsilon": epsilon, "seed": part, "append": True, "progress": False}
        offrl.collect("Pendulum-v1", path, steps // 5, **options)
    return offrl.open_dataset(path)


def mean_return(policy: offrl.Policy, asked: float, episodes: int = 40) -> float:
    """Play episodes side by side, having asked for a return."""
    envs = gym.make_vec("Pendulum-v1", episodes)
    obs, _ = envs.reset(seed=1000)
    state = policy.initial_state() | {"return_to_go": asked}
    reward = total = np.zeros(episodes)
    for _ in range(200):
        action, state = policy.step(obs, state, reward)
        obs, reward, *_ = envs.step(action)
        total = total + reward
    return float(total.mean())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = mixed_data(Path(folder), 100_000)
        run = offrl.train(DecisionTransformer, data=data, out=Path(folder) / "run", updates=6000, eval_every=0)
        policy = offrl.load_policy(run)
        for asked in (-150, -400, -700, -1000, -1300):
            print(f"Asked for {asked}, it got {mean_return(policy, asked):.0f}.")


if __name__ == "__main__":
    main()
