"""Running a learner's updates on an engine, and adding up what they report."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.engines.choose import choose_engine, undone
from offrl.engines.engine import Job
from offrl.errors import DivergedError, OffrlError, notify
from offrl.models.model import Model
from offrl.models.settings import ReplaySettings, Settings
from offrl.seeds import derive_seed

MOST_METRICS = 32
IMPOSSIBLE_FACTOR = 1000  # a mean Q this many times the largest possible return will not come back
MOST_BYTES_AT_ONCE = 2 << 20  # of batches: enough to spread the cost of a call, and still in the cache


class Updater:
    share: slice | None = None  # of each batch, if other ranks take the rest

    def __init__(self, model: Model, settings: Settings, engine: str, seed: int) -> None:
        self._model, self._rng = model, np.random.default_rng(derive_seed(seed, "noise"))
        self._wants_errors = isinstance(settings.feed, ReplaySettings) and settings.feed.sampler == "prioritized"
        self.updates, self._learner, self._variants = 0, model.learner, set(model.learner.VARIANTS)
        # Sums and counts stay on the device, so that nothing waits for it between log rows.
        self._totals = torch.zeros(2, MOST_METRICS, device=model.device)
        self._slots: dict[str, int] = {}
        self._rows = model.settings.batch_size
        examples = self._examples()
        self.most_at_once = min(max(2 * MOST_BYTES_AT_ONCE // sum(part.nbytes for part in examples.values()), 1), 128)
        state = [*model.tensors(), self._totals]
        job = Job(self._step, state, examples, model.learner.VARIANTS, self.most_at_once, self._needs_eager())
        buffers = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
        self.engine, reason = choose_engine(engine, job, model.device)
        # An engine knows tensors, not their names, so it would go on reading a buffer that a module has replaced.
        if any(getattr(module, name) is not buffer for module, name, buffer in buffers):
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
            job = replace(job, needs_eager="it replaces a buffer instead of changing it in place")
            self.engine, reason = choose_engine(engine, job, model.device)
        if reason:
            fast = "the tape" if model.device.type == "cpu" else "a CUDA graph"
            notify(f"Using the eager engine: {fast} cannot run this update, because {reason}.")

    def _needs_eager(self) -> str | None:
        return (
            "it uses a torch.optim optimiser, which keeps state in Python" if self._model.uses_torch_optim() else None
        )

    def _noise(self, count: int) -> np.ndarray:
        return self._rng.standard_normal((count, self._model.settings.batch_size, self._model.actions.size), np.float32)

    def run(self, fields: Columns, progress: float | np.ndarray) -> np.ndarray | None:
        """An update for each batch in `fields`, which lie one after another. Returns the rows' TD errors.

        `progress` is the share of the phase that is over, for all of these updates or for each.
        """
        learner, size = self._learner, self._rows
        count = len(fields["reward"]) // size
        inputs = {
            name: part[None] if count == 1 else part.reshape(count, size, *part.shape[1:])
            for name, part in fields.items()
        }
        inputs["progress"] = np.empty(count, np.float32)
        inputs["progress"][...] = progress
        if learner.USES_NOISE:
            inputs["noise"] = self._noise(count)
        first, self.updates = self.updates + 1, self.updates + count
        variants = list(map(learner.variant, range(first, first + count)))
        if not self._variants.issuperset(variants):
            stray = next(variant for variant in variants if variant not in self._variants)
            raise OffrlError(f"variant() returned {stray!r}. Add that to the learner's VARIANTS.")
        errors = self.engine.run(inputs, variants)
        return None if errors is None else errors.ravel()

    def rehearse(self, batches: list[Columns]) -> dict[str, float]:
        """The mean metrics of an update on each batch, with nothing changed by it."""
        model, sums = self._model, torch.zeros_like(self._totals)
        for fields in () if model.uses_torch_optim() else batches:  # such an optimiser's state could not be put back
            inputs = {name: part[None] for name, part in fields.items()} | {"progress": np.zeros(1, np.float32)}
            inputs["noise"] = np.zeros((1, model.settings.batch_size, model.actions.size), np.float32)
            with undone([*model.tensors(), self._totals]):
                self.clear()
                self.engine.run(inputs, model.learner.VARIANTS[-1:])
                sums += self._totals
        return self._means(sums)

    def _means(self, totals: Tensor) -> dict[str, float]:
        sums, counts = totals.tolist()
        return {name: sums[slot] / counts[slot] for name, slot in self._slots.items() if counts[slot]}

    def _step(self, inputs: dict[str, Tensor], variant: Hashable) -> Tensor | None:
        model = self._model
        if not model.training:
            model.train()
        inputs["lr_scale"] = 1 - (1 - model.settings.lr_end_factor) * inputs["progress"]
        with torch.enable_grad():
            metrics = dict(model.learner.update(model.batch(inputs), inputs, variant) or {})
        errors = metrics.pop("td_error", None)
        for name, value in metrics.items():
            if not isinstance(value, Tensor) or value.dim():
                raise OffrlError(
                    f'update() returned "{name}", which is not a scalar tensor. Return a mean, without .item().'
                )
            slot = self._slots.setdefault(name, len(self._slots))
            self._totals[0, slot].add_(value.detach())
            self._totals[1, slot].add_(1)
        if self._wants_errors and errors is None:
            raise OffrlError(f"{model.algorithm.name} has no TD errors to prioritise by. Use another sampler.")
        return errors if self._wants_errors else None

    def _examples(self) -> Columns:
        model, rng = self._model, np.random.default_rng(0)
        shape, size = (2, model.settings.batch_size), model.actions.size
        fields: Columns = {}
        for prefix in ("", "next_"):
            fields |= {prefix + name: part for name, part in model.example_state(shape, rng).items()}
            continuous = rng.uniform(-1, 1, (*shape, size)).astype(np.float32)
            fields[f"{prefix}action"] = rng.integers(size, size=shape) if model.learner.task.discrete else continuous
        if model.schema.has_mask:
            np.put_along_axis(fields["action_mask"], fields["action"][..., None], True, axis=-1)
        fields |= {
            name: rng.random(shape, np.float32)
            for name in ("reward", "discount", "weight", *model.learner.ROLLOUT_INPUTS)
        }
        fields |= {"has_next_action": rng.random(shape) < 0.9, "truncated": rng.random(shape) < 0.1}
        fields |= {"index": np.zeros(shape, np.int64)}
        if model.learner.USES_NOISE:
            fields["noise"] = rng.standard_normal((*shape, size), np.float32)
        return fields | {"progress": np.array([0.0, 0.3], np.float32)}

    def pool(self, checks: bool) -> None:
        """Hand the metrics of any other ranks to rank 0. With `checks`, raise unless they hold the same weights."""

    def healthy_means(self, largest_reward: float) -> dict[str, float]:
        """Each metric's mean since the last `clear`. Raises if they, or the weights, show divergence."""
        means = self._means(self._totals)
        for name, value in means.items():
            if not math.isfinite(value):
                raise DivergedError(f"{name} is {value}")
        if not math.isfinite(sum(torch._foreach_norm([weight.detach() for weight in self._model.parameters()]))):
            raise DivergedError("the weights are no longer finite")
        possible = max(largest_reward, 1.0) / max(1 - self._model.settings.gamma, 1e-4)
        if abs(means.get("q_mean", 0)) > IMPOSSIBLE_FACTOR * max(possible, 100):
            raise DivergedError(f"mean Q is {means['q_mean']:.3g}, and no return can exceed {possible:.3g}")
        return means

    def clear(self) -> None:
        self._totals.zero_()

    def state(self) -> dict[str, Any]:
        totals = {name: self._totals[:, slot].tolist() for name, slot in self._slots.items()}
        return {"updates": self.updates, "rng": self._rng.bit_generator.state, "totals": totals}

    def restore(self, state: dict[str, Any]) -> None:
        self.updates, self._rng.bit_generator.state = state["updates"], state["rng"]
        for name, total in state["totals"].items():
            self._totals[:, self._slots.setdefault(name, len(self._slots))] = torch.tensor(total)
