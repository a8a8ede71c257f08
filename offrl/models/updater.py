"""Running a learner's updates: from streams of batches, through an engine, to the totals of its metrics."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.engines.choose import choose_engine, undone
from offrl.engines.engine import Engine, Job
from offrl.errors import DivergedError, OffrlError, notify
from offrl.models.model import Model
from offrl.models.settings import ReplaySettings, Settings
from offrl.models.totals import OutOfSlotsError, Totals
from offrl.models.trial_inputs import example_inputs
from offrl.nets.ensembles import output_weights
from offrl.replay.stream import Fields, Stream
from offrl.seeds import derive_seed

IMPOSSIBLE_FACTOR = 1000  # a mean Q this many times the largest possible return will not come back
MOST_BYTES_AT_ONCE = 2 << 20  # of batches: enough to spread the cost of a call, and still in the cache
MOST_UPDATES_AT_ONCE = 128


class Updater:
    """Runs a model's updates on the fastest engine that `engine` allows, and counts them."""

    def __init__(self, model: Model, settings: Settings, engine: str, seed: int) -> None:
        self.model = model
        self.updates = 0
        self.totals = Totals(model.device)
        self._learner = model.learner
        self._variants = set(model.learner.VARIANTS)
        self._rows = model.settings.batch_size
        self._rng = np.random.default_rng(derive_seed(seed, "noise"))
        self._draws_seed = derive_seed(seed, "update draws")
        self._prioritizes = isinstance(settings.feed, ReplaySettings) and settings.feed.sampler == "prioritized"
        self._wants_bfloat16 = settings.loop.precision == "bf16"

        scaling = model.units.rewards
        model.learner._value_centre = scaling.centre * scaling.scale
        model.learner._limited_centre = scaling.limited_centre * scaling.scale
        examples = example_inputs(model)
        bytes_of_one = sum(part[0].nbytes for part in examples.values())
        # Prioritised batches come one at a time, so that none is drawn from stale priorities.
        most = 1 if self._prioritizes else MOST_UPDATES_AT_ONCE
        self.most_at_once = max(min(MOST_BYTES_AT_ONCE // bytes_of_one, most), 1)
        """The most updates that one call can run."""
        self.engine = self._choose_engine(engine, examples)

    # Updating

    def learn(self, streams: Sequence[Stream], count: int, progress: float | np.ndarray) -> None:
        """Run `count` updates, each on rows from every stream. `progress` is as for `run`."""
        parts = [self._draw(stream, count) for stream in streams]
        errors = self.run(parts[0] if len(parts) == 1 else _mixed(parts, count), progress)
        if errors is None:
            return
        if not np.isfinite(errors).all():
            raise DivergedError("the TD errors are no longer finite")
        for stream in streams:
            stream.prioritize(errors[: stream.needs.rows])
            errors = errors[stream.needs.rows :]

    def run(self, fields: Fields, progress: float | np.ndarray) -> np.ndarray | None:
        """Run an update for each batch in `fields`, which lie one after another.

        `progress` is the share of the phase that is over, for all of these updates or for each. With prioritised
        sampling, it returns the rows' TD errors.
        """
        count = len(fields["reward"]) // self._rows
        inputs = {
            name: part[None] if count == 1 else part.reshape(count, self._rows, *part.shape[1:])
            for name, part in fields.items()
        }
        inputs["progress"] = np.empty(count, np.float32)
        inputs["progress"][...] = progress
        if self._learner.USES_NOISE:
            inputs["noise"] = self._noise(count)

        first = self.updates + 1
        self.updates += count
        variants = list(map(self._learner.variant, range(first, first + count)))
        if not self._variants.issuperset(variants):
            stray = next(variant for variant in variants if variant not in self._variants)
            raise OffrlError(f"variant() returned {stray!r}. Add that to the learner's VARIANTS.")
        errors = self.engine.run(inputs, variants, self._draws_seed + first)
        return None if errors is None else errors.ravel()

    def _draw(self, stream: Stream, batches: int) -> Fields:
        """Draw the rows for so many batches. A subclass may read only a part of each."""
        return stream.draw(batches * stream.needs.rows)

    def _noise(self, count: int) -> np.ndarray:
        shape = (count, self.model.settings.batch_size, self._learner.task.action_size)
        return self._rng.standard_normal(shape, np.float32)

    def _step(self, inputs: dict[str, Tensor], variant: Hashable) -> Tensor | None:
        """Run one update. This is the function that the engine traces or calls."""
        model = self.model
        if not model.training:
            model.train()
        inputs["lr_scale"] = 1 - (1 - model.settings.lr_end_factor) * inputs["progress"]
        with torch.enable_grad():
            metrics = dict(model.learner.update(model.batch(inputs, augments=True), inputs, variant) or {})
        errors = metrics.pop("td_error", None)
        self.totals.add(metrics)
        if not self._prioritizes:
            return None
        if errors is None:
            raise OffrlError(f"{model.algorithm.name} has no TD errors to prioritise by. Use another sampler.")
        if errors.numel() == self._rows:
            return errors
        if "valid" not in inputs or errors.shape != inputs["valid"].shape:
            raise OffrlError(f'"td_error" has the shape {tuple(errors.shape)}. Give one for each row.')
        return (errors * inputs["valid"]).abs().amax(dim=1)  # a sequence has the priority of its worst step

    # Choosing the engine

    def _choose_engine(self, name: str, examples: Columns) -> Engine:
        model = self.model
        buffers = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
        engine, reason = self._try_engines(name, examples, self._needs_eager())

        # An engine knows tensors, not their names, so it would go on reading a buffer that a module has replaced.
        if any(getattr(module, key) is not buffer for module, key, buffer in buffers):
            for module, key, buffer in buffers:
                setattr(module, key, buffer)
            engine, reason = self._try_engines(name, examples, "it replaces a buffer instead of changing it in place")
        if reason:
            fast = "the tape" if model.device.type == "cpu" else "a CUDA graph"
            notify(f"Using the eager engine: {fast} cannot run this update, because {reason}.")
        return engine

    def _try_engines(self, name: str, examples: Columns, needs_eager: str | None) -> tuple[Engine, str | None]:
        """Call `choose_engine`, with totals that have room for every metric that tracing turns up."""
        state = [*self.model.tensors(), self.totals.tensor]
        variants = self._learner.VARIANTS
        job = Job(self._step, state, examples, variants, self.most_at_once, needs_eager)
        if self._wants_bfloat16:
            job = replace(job, wants_bfloat16=True, output_weights=output_weights(self.model))
        self.totals.is_traced = True
        try:
            return choose_engine(name, job, self.model.device)
        except OutOfSlotsError:
            self.totals.grow()
            return self._try_engines(name, examples, needs_eager)
        finally:
            self.totals.is_traced = False

    def _needs_eager(self) -> str | None:
        """Return why no fast engine will do, if that is known beforehand."""
        if self.model.uses_torch_optim():
            return "it uses a torch.optim optimiser, which keeps state in Python"
        return None

    # Measuring

    def rehearse(self, batches: list[Fields]) -> dict[str, float]:
        """Return the mean metrics of an update on each batch, with nothing changed by it."""
        model = self.model
        if model.uses_torch_optim():  # its state could not be put back
            return {}
        totals_before = self.totals.state()
        self.totals.clear()
        for fields in batches:
            inputs = {name: part[None] for name, part in fields.items()}
            inputs["progress"] = np.zeros(1, np.float32)
            inputs["noise"] = np.zeros((1, model.settings.batch_size, self._learner.task.action_size), np.float32)
            with undone(model.tensors()):
                self.engine.run(inputs, model.learner.VARIANTS[-1:])
        means = self._means()
        self.totals.restore(totals_before)
        return means

    def _means(self) -> dict[str, float]:
        """Return each metric's mean since the totals were cleared, in the rewards' own units."""
        scaling = self.model.units.rewards
        powers = self._learner.POWERS_OF_REWARD
        means = {name: mean / scaling.scale ** powers.get(name, 0) for name, mean in self.totals.means().items()}
        if "q_mean" in means.keys() - powers.keys():
            means["q_mean"] = scaling.to_user(means["q_mean"])
        return means

    def healthy_means(self, largest_reward: float) -> dict[str, float]:
        """Return each metric's mean since the totals were cleared. Raise if they, or the weights, show divergence."""
        means = self._means()
        for name, value in means.items():
            if not math.isfinite(value):
                raise DivergedError(f"{name} is {value}")
        norms = torch._foreach_norm([weight.detach() for weight in self.model.parameters()])
        if not math.isfinite(sum(norms)):
            raise DivergedError("the weights are no longer finite")
        scaling = self.model.units.rewards
        unit = 1 / scaling.scale
        possible = max(largest_reward + abs(scaling.shift), unit) / max(1 - self.model.settings.gamma, 1e-4)
        if abs(means.get("q_mean", 0)) > IMPOSSIBLE_FACTOR * max(possible, 100 * unit):
            raise DivergedError(f"mean Q is {means['q_mean']:.3g}, and no return can exceed {possible:.3g}")
        return means

    def state(self) -> dict[str, Any]:
        return {"updates": self.updates, "rng": self._rng.bit_generator.state, "totals": self.totals.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self._rng.bit_generator.state = state["rng"]
        self.totals.restore(state["totals"])


def _mixed(parts: list[Fields], batches: int) -> Fields:
    """Join several streams' rows, so that each batch has its share of each."""
    if batches == 1:
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    mixed = {}
    for name, first in parts[0].items():
        row_shape = first.shape[1:]
        by_batch = [part[name].reshape(batches, -1, *row_shape) for part in parts]
        mixed[name] = np.concatenate(by_batch, axis=1).reshape(-1, *row_shape)
    return mixed
