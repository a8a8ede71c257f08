"""A learner with all that stands between it and the raw data."""

import math
from collections.abc import Container, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError
from offrl.learners.building import Builder
from offrl.learners.learner import ActorCriticSettings, ActorSettings, Learner, LearnerSettings, Task, built_in_settings
from offrl.learners.registry import ALGORITHMS, Algorithm
from offrl.models import chunks
from offrl.models.carrying import with_copies
from offrl.models.units import Units
from offrl.nets.actions import Codec, codecs, find_codec
from offrl.nets.batch import Batch, assemble
from offrl.nets.devices import draws_random_numbers, seeded
from offrl.nets.labels import MOST_ONE_HOT
from offrl.nets.optimizer import Optimizer
from offrl.nets.preprocess import Preprocess
from offrl.replay.stream import Needs
from offrl.replay.windows import delivered, delivered_dtype
from offrl.seeds import derive_seed

STATE = "state/"  # begins the names of the columns that hold a policy's own state


def check_action_space(algorithm: Algorithm, space: Space) -> Codec:
    """Return the codec of the algorithm's actions. Refuse those that it cannot take, and name the ones that can."""
    codec = find_codec(space, algorithm.learner.ACTIONS)
    if codec:
        return codec

    kinds = [kind for form in algorithm.forms for kind in form.learner.ACTIONS]
    kind = next(codecs(space)).kind
    takes = " or ".join(name for name in kinds if name in ("discrete", "continuous")) or " or ".join(kinds)
    bounds = " with bounds" if kind == "unbounded" and "continuous" in takes else ""
    found = {"factored": "factored (too many combinations to list)", "mixed": "mixed (discrete and continuous)"}
    able = ", ".join(
        name for name, other in ALGORITHMS.items() if find_codec(space, other.for_actions(space).learner.ACTIONS)
    )
    raise OffrlError(
        f"{algorithm.name} needs {takes} actions{bounds}, and these are {found.get(kind, kind)}, "
        f"{spaces.describe(space)}. Use one of: {able}."
    )


class Model(nn.Module):
    """A learner, the preprocessing of its observations, the codec of its actions and the units of its rewards.

    Its state dict is what a checkpoint holds. `parts` are the user's own modules and functions, and `seed` decides
    the initial weights. A `state` is a batch of raw observations as named columns, with any `action_mask`, less
    the origins of its `preprocess`.
    """

    def __init__(
        self, algorithm: Algorithm, schema: Schema, settings: LearnerSettings, parts: Mapping[str, Any], seed: int
    ) -> None:
        super().__init__()
        self.actions = check_action_space(algorithm, schema.action_space)
        self.units = Units(self.actions)
        self.chunk = settings.chunk if isinstance(settings, ActorSettings) else 1
        """How many steps' actions the learner takes as one."""
        if self.chunk > 1:
            chunks.check_takes_chunks(self.actions)
        self.algorithm = algorithm
        self.settings = settings
        self.schema = replace(schema, has_propensity=False)
        self.inferred: Container[str] = ()  # which spaces were guessed from a dataset's values
        self.untrained: list[str] = []  # the networks that `load` found no weights for
        self.acts_eagerly = False  # as the user's own code must, if it was trained so
        self._draws_seed = derive_seed(seed, "policy draws")
        self.calls = 0
        """How often the policy has drawn random numbers outside an engine. It decides the next ones."""
        most_one_hot = MOST_ONE_HOT if settings.embed_over is None else settings.embed_over or math.inf
        self.preprocess = Preprocess(
            schema.observation_space, settings.frame_stack, settings.normalize_obs, schema.encoding, most_one_hot
        )

        task = Task(
            example_obs=self.preprocess.example(),
            action_size=self.actions.size * self.chunk,
            discrete=not self.actions.amounts,
            parts=parts,
            bounded=self.actions.bounded,
            levels=self.actions.choices.levels,
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "weights"))
            self.encoder: nn.Module = nn.Identity()
            if isinstance(settings, ActorCriticSettings) and settings.shared_encoder:
                self.encoder, task = Builder(task, settings).shared_encoder()
            self.learner = algorithm.learner(task, settings)
        if any(isinstance(value, torch.optim.Optimizer) for value in vars(self.learner).values()):
            raise OffrlError(
                f"{algorithm.name} holds a torch.optim optimiser, whose state checkpoints would miss. "
                "Make it with self.make_optimizer(parameters, lr), and call its minimize(loss)."
            )
        self.keeps_state = self.learner._own_acting_state is not None
        self.own_state = self.learner._own_acting_state or {}
        """The entries of `keep_state`, as an episode begins."""
        if self.keeps_state and algorithm.is_on_policy:
            raise OffrlError(f"{algorithm.name} is on-policy and keeps state, which rollouts cannot hold.")
        if self.keeps_state and algorithm.learner.exploring_forward is not Learner.exploring_forward:
            raise OffrlError(f"{algorithm.name} keeps state, so its exploring_forward would not run. Use explore.")
        if self.chunk > 1:
            chunks.check_learns_chunks(self.learner)
            self.keeps_state = True
            self.own_state = {chunks.QUEUE: np.zeros((self.chunk, self.actions.size), np.float32)}
        self.eval()

    @property
    def initial_state(self) -> Columns:
        """All that the policy keeps between steps, but for frames, as an episode begins."""
        state = self.own_state | {"step": np.zeros((), np.int64)}
        if self.keeps_state:
            state["last_action"] = np.zeros_like(self.actions.example((), np.random.default_rng(0)))
        return state

    def check_keeps_no_state(self, who: str) -> None:
        """Refuse a policy with state, on behalf of one `who` asks it about single rows."""
        if self.keeps_state:
            raise OffrlError(
                f"{who} takes each observation alone, and this {self.algorithm.name} policy keeps state between steps. "
                "Use Policy.step, evaluate or export, which carry that state."
            )

    def observe(self, state: Mapping[str, Tensor]) -> Any:
        """Return the observations of a state, as the learner sees them."""
        return self.encoder(self.preprocess(spaces.unflatten(self.schema.observation_space, state, "obs")))

    def forward(self, state: Mapping[str, Tensor], exploring: bool = False) -> Tensor:
        if self.keeps_state:
            scores, _ = self.step(state, exploring)
            return scores
        return self._plain_scores(state, exploring)

    def _plain_scores(self, state: Mapping[str, Tensor], exploring: bool) -> Tensor:
        policy = self.learner.exploring_forward if exploring else self.learner
        mask = state.get("action_mask")
        return self._checked_scores(policy(self.observe(state), None if mask is None else mask != 0))

    def _checked_scores(self, scores: Tensor) -> Tensor:
        """Refuse scores of which the highest might stand for no action."""
        if self.learner.task.discrete and (scores.dim() != 2 or scores.shape[1] > self.actions.size):
            shapes = f"{tuple(scores.shape)}, and must give (rows, {self.actions.size})"
            raise OffrlError(f"The policy of {self.algorithm.name} gives the shape {shapes}.")
        return scores

    def step(self, state: Mapping[str, Tensor], exploring: bool = False) -> tuple[Tensor, dict[str, Tensor]]:
        """Run a policy that keeps state. Return its scores, and every entry of `own_state` as it is afterwards."""
        if self.chunk > 1:
            planned = self._plain_scores(state, exploring)
            action, queue = chunks.play_chunk(planned, state[STATE + chunks.QUEUE], state[f"{STATE}step"])
            return action, {chunks.QUEUE: queue}

        mask = state.get("action_mask")
        before = {name.removeprefix(STATE): value for name, value in state.items() if name.startswith(STATE)}
        scores, changed = self.learner.forward_with_state(
            self.observe(state), None if mask is None else mask != 0, dict(before)
        )
        for name, value in changed.items():
            if name not in self.own_state:
                raise OffrlError(f'forward_with_state returns "{name}", which keep_state did not name.')
            if value.shape != before[name].shape:
                shapes = f"{tuple(value.shape)}, not {tuple(before[name].shape)}"
                raise OffrlError(f'forward_with_state returns "{name}" in the shape {shapes}.')
        after = {name: changed.get(name, before[name]).float() for name in self.own_state}
        return self._checked_scores(scores), after

    @torch.no_grad()
    def scores(self, state: Columns) -> np.ndarray:
        """Run `forward` in eager PyTorch, from arrays to an array."""
        tensors = {name: torch.as_tensor(part, device=self.device) for name, part in state.items()}
        with self.drawing():
            return self(tensors).cpu().numpy()

    def q_values(self, state: Mapping[str, Tensor]) -> Tensor | None:
        """Return the learner's value of each discrete action, if it has any, in the rewards' own units."""
        values = self.learner.q_values(self.observe(state))
        return None if values is None else self.units.rewards.to_user(values)

    def value_of_action(self, state: Mapping[str, Tensor], action: Tensor) -> Tensor | None:
        """Do as `q_values` does, for one of a learner's actions in each row."""
        values = self.learner.value_of_action(self.observe(state), action)
        return None if values is None else self.units.rewards.to_user(values)

    def drawing(self) -> AbstractContextManager[None]:
        """Return a context for one call of the policy, in which its random numbers follow the run's seed."""
        if not self.acts_at_random:  # PyTorch's generator is shared by all threads, and best left alone
            return nullcontext()
        self.calls += 1
        return seeded(self.device, self._draws_seed + self.calls)

    @cached_property
    @torch.no_grad()
    def acts_at_random(self) -> bool:
        """Whether the policy draws random numbers."""
        rng = np.random.default_rng(0)
        example = self.example_state((2,), rng) | self.example_acting_state((2,), rng)
        tensors = {name: torch.as_tensor(part, device=self.device) for name, part in example.items()}
        return draws_random_numbers(self.device, lambda: self(tensors))

    def greedy(self, state: Columns) -> np.ndarray:
        """Return each row's best action, in the learner's own units."""
        return self.actions.greedy(self.scores(state))

    def state_of(self, raw: Columns) -> Columns:
        """Turn checked, raw columns into a state. Any of the policy's own state stay as they are."""
        leaves = [(name, leaf) for name, leaf in self.schema.observed().items() if name in raw]
        origins = self.preprocess.origins()
        state = {name: delivered(raw[name], delivered_dtype(name, leaf), origins.get(name)) for name, leaf in leaves}
        return raw | state

    def needs(self) -> Needs:
        """Say what it asks of a stream of batches."""
        return Needs(
            rows=self.settings.batch_size,
            gamma=self.settings.gamma,
            frame_stack=self.settings.frame_stack,
            recode_actions=self.actions.to_learner,
            chunk=self.chunk,
            mask_size=self.actions.size if self.schema.has_mask else None,
            origins=self.preprocess.origins(),
            scaling=self.units.rewards,
            **self.learner._batch_needs,
        )

    def batch(self, fields: Mapping[str, Tensor | np.ndarray], augments: bool = False) -> Batch:
        """Make a batch as a learner takes it, with its observations preprocessed. One for an update `augments` them."""
        tensors = {name: torch.as_tensor(part, device=self.device) for name, part in fields.items()}
        raw = assemble(self.schema, tensors)
        shift = built_in_settings(self.settings).random_shift if augments else 0

        def seen(obs: Any, is_training: bool) -> Any:
            if raw.valid is None:
                return self.encoder(self.preprocess(obs, is_training, shift))
            steps = self.encoder(self.preprocess(tree_map(lambda part: part.flatten(0, 1), obs), is_training, shift))
            return tree_map(lambda part: part.unflatten(0, raw.reward.shape), steps)

        obs = seen(raw.obs, self.training)
        with torch.no_grad():
            next_obs = seen(raw.next_obs, False)
        return replace(raw, obs=obs, next_obs=next_obs)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def tensors(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def uses_torch_optim(self) -> bool:
        """Say whether any optimiser steps with a `torch.optim` class that the user passed."""
        return any(isinstance(module, Optimizer) and module.external is not None for module in self.modules())

    def example_state(self, leading: tuple[int, ...], rng: np.random.Generator) -> Columns:
        """Make up observations, to trace and try engines with before there are real ones.

        Each column's shape begins with the `leading` axes.
        """
        normalizers = dict(self.preprocess.normalizers())
        frame_stack = self.settings.frame_stack
        state = {}
        for name, leaf in self.schema.observed().items():
            frames = (frame_stack,) if frame_stack > 1 and name != "action_mask" else ()
            shape = (*leading, *frames, *spaces.shape_of(leaf))
            dtype = delivered_dtype(name, leaf)
            if dtype.kind == "f":
                values = rng.standard_normal(shape)
                if name in normalizers:
                    normalizer = normalizers[name]
                    values = values / normalizer.scale.numpy(force=True) + normalizer.mean.numpy(force=True)
                state[name] = values.astype(dtype)
            else:
                low, high = spaces.id_range(leaf) or (0, 1)
                state[name] = rng.integers(low, high + 1, shape).astype(dtype)
        return state

    def example_acting_state(self, leading: tuple[int, ...], rng: np.random.Generator) -> Columns:
        """Make up the columns of a policy's own state, as `example_state` does those of its observations."""
        if not self.keeps_state:
            return {}
        state = {name: np.tile(value, (*leading, *[1] * value.ndim)) for name, value in self.own_state.items()}
        state["step"] = np.indices(leading)[0] % 2  # so that a trace and its trial differ in it
        state["last_action"] = self.actions.example(leading, rng)
        state["last_reward"] = rng.random(leading, np.float32)
        return {STATE + name: value for name, value in state.items()}

    def load(self, weights: Mapping[str, Tensor], source: object, exactly: bool = False) -> None:
        """Take each part of the learner that `weights` has. A target that they lack starts as a copy of its network.

        The policy and the normalisers must fit, and with `exactly` everything. Other networks that do not are left
        as they are, and named in `untrained`. So are the stand-ins for gaps, which early runs lack, but unnamed.
        """
        self.units.restore(weights)
        self.preprocess.make_room_for({name.removeprefix("preprocess."): part for name, part in weights.items()})
        own = self.state_dict()
        stand_ins = {id(buffer) for _, module in self.preprocess.stand_ins() for buffer in module.buffers()}
        taken = {name: tensor for name, tensor in self.state_dict(keep_vars=True).items() if id(tensor) in stand_ins}
        taken |= with_copies(weights, own.keys())
        parts: dict[str, nn.Module] = {"preprocess": self.preprocess, "encoder": self.encoder}
        parts |= {f"learner.{name}": module for name, module in self.learner.named_children()}

        for part, module in parts.items():
            names = [name for name in own if name.startswith(f"{part}.")]
            unfit = [name for name in names if name not in taken or taken[name].shape != own[name].shape]
            if not unfit:
                continue
            if exactly or self._is_needed_to_act(part, module):
                raise OffrlError(f'The weights in {source} do not fit this network at "{unfit[0]}". Use the same one.')
            taken = {name: tensor for name, tensor in taken.items() if not name.startswith(f"{part}.")}
            if any(weight.requires_grad for weight in module.parameters()):
                self.untrained.append(part.removeprefix("learner."))
        self.load_state_dict(taken, strict=False)

    def _is_needed_to_act(self, part: str, module: nn.Module) -> bool:
        if part in ("preprocess", "encoder"):
            return True
        if self.learner.POLICY:
            return part.removeprefix("learner.") in self.learner.POLICY
        return not isinstance(module, Optimizer)  # the learner does not say, so it may act with any network
