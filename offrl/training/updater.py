"""Running a learner's updates on an engine, and adding up what they report."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.data.spaces import Columns
from offrl.engines.choose import choose_engine
from offrl.engines.engine import Job
from offrl.errors import OffrlError, notify
from offrl.nets.batch import assemble
from offrl.training.model import Model

MOST_METRICS = 32
MOST_BYTES_AT_ONCE = 2 << 20  # of batches: enough to spread the cost of a call, and still in the cache


class Updater:
    def __init__(self, model: Model, engine: str, wants_errors: bool) -> None:
        self._model, self._wants_errors = model, wants_errors
        self.updates = 0
        # Sums and counts stay on the device, so that nothing waits for it between log rows.
        self._totals = torch.zeros(2, MOST_METRICS, device=model.device)
        self._slots: dict[str, int] = {}
        examples = self._examples()
        self.most_at_once = min(max(2 * MOST_BYTES_AT_ONCE // sum(part.nbytes for part in examples.values()), 1), 128)
        job = Job(
            self._step,
            [*model.tensors(), self._totals],
            examples,
            model.learner.VARIANTS,
            self.most_at_once,
            "it uses a torch.optim optimiser, which keeps state in Python" if model.uses_torch_optim() else None,
        )
        buffers = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
        self.engine, reason = choose_engine(engine, job, model.device)
        # An engine knows tensors, not their names, so it would go on reading a buffer that a module has replaced.
        if any(getattr(module, name) is not buffer for module, name, buffer in buffers):
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
            job = replace(job, needs_eager="it replaces a buffer instead of changing it in place")
            self.engine, reason = choose_engine(engine, job, model.device)
        if reason:
            notify(f"Using the eager engine: the tape cannot run this update, because {reason}.")

    def with_masks(self, fields: Columns) -> Columns:
        """Where only some of a run's sources have masks, everything is legal in the others."""
        if not self._model.schema.has_mask or "action_mask" in fields:
            return fields
        every = np.ones((len(fields["reward"]), self._model.actions.size), bool)
        return fields | {"action_mask": every, "next_action_mask": every}

    def run(self, fields: Columns, done: Any) -> np.ndarray | None:
        """An update for each batch in `fields`, which lie one after another. Returns the rows' TD errors.

        `done` is the share of the phase that is over, for all of these updates or for each.
        """
        model, size = self._model, self._model.settings.batch_size
        count = len(fields["reward"]) // size
        fields = fields | {name: model.actions.to_learner(fields[name]) for name in ("action", "next_action")}
        inputs = {name: part.reshape(count, size, *part.shape[1:]) for name, part in fields.items()}
        inputs["lr_scale"] = np.empty(count, np.float32)
        inputs["lr_scale"][:] = 1 - (1 - model.settings.lr_final) * done
        first, self.updates = self.updates + 1, self.updates + count
        errors = self.engine.run(inputs, [model.learner.variant(first + i) for i in range(count)])
        return None if errors is None else errors.ravel()

    def _step(self, inputs: dict[str, Tensor], variant: Hashable) -> Tensor | None:
        model = self._model
        if not model.training:
            model.train()
        batch = replace(
            assemble(model.schema, inputs), obs=model.observe(inputs), next_obs=model.observe(inputs, "next_obs")
        )
        with torch.enable_grad():
            metrics = model.learner.update(batch, inputs, variant)
        errors = metrics.pop("td_error", None)
        for name, value in metrics.items():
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
        fields |= {name: rng.random(shape, np.float32) for name in ("reward", "discount", "weight")}
        fields |= {"has_next_action": rng.random(shape) < 0.9, "truncated": rng.random(shape) < 0.1}
        fields |= {"index": np.zeros(shape, np.int64)}
        return fields | {"lr_scale": np.array([1.0, 0.7], np.float32)}

    def means(self) -> dict[str, float]:
        """Each metric's mean since the last `clear`."""
        sums, counts = self._totals.tolist()
        return {name: sums[slot] / counts[slot] for name, slot in self._slots.items() if counts[slot]}

    def clear(self) -> None:
        self._totals.zero_()
