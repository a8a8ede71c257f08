"""Picking the fastest engine that agrees with eager."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from offrl.engines.eager import Eager
from offrl.engines.engine import Engine, Job, UnsupportedError
from offrl.errors import OffrlError, unknown

ENGINES = ("auto", "eager", "tape")


def choose_engine(name: str, job: Job, device: torch.device) -> tuple[Engine, str | None]:
    """The engine, and the reason if "auto" had to settle for eager on a CPU. The job's state is unchanged."""
    if name not in ENGINES:
        raise unknown("engine", name, ENGINES)
    eager = Eager(job, device)
    if name == "eager" or (name == "auto" and device.type != "cpu"):
        return eager, None
    try:
        if job.needs_eager or device.type != "cpu":
            raise UnsupportedError(job.needs_eager or "it runs on the CPU only")
        from offrl.engines.tape.tape import Tape

        with undone(job.state):
            tape = Tape(job)
        for variant in job.variants:
            if not _agree(job.state, _trial(eager, job, variant), _trial(tape, job, variant)):
                raise UnsupportedError("its result differed from eager's on a trial step")
    except UnsupportedError as reason:
        if name == "tape":
            raise OffrlError(f"The tape engine cannot run this, because {reason}. Use --engine eager.") from None
        return eager, str(reason)
    return tape, None


@contextmanager
def undone(state: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in state]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for tensor, value in zip(state, saved, strict=True):
            tensor.detach().copy_(value)


def _trial(engine: Engine, job: Job, variant: Hashable) -> list[Tensor]:
    """The state, and then any result, after one step on inputs that the tape was not traced with."""
    with undone(job.state):
        result = engine.run({name: values[1:].copy() for name, values in job.examples.items()}, [variant])
        after = [tensor.detach().clone() for tensor in job.state]
    return after if result is None else [*after, torch.tensor(result)]


def _agree(before: Sequence[Tensor], expected: list[Tensor], found: list[Tensor]) -> bool:
    """Buffers, which hold the gradients' moments, and results must match closely.

    Weights are judged together and a few may differ, because Adam gives a full-size step to a gradient that
    is only rounding noise.
    """
    weights_off = weights = 0
    for i, (right, value) in enumerate(zip(expected, found, strict=True)):
        right, value = right.double(), value.double()
        change = right - before[i].detach().double() if i < len(before) else right
        if i < len(before) and isinstance(before[i], nn.Parameter):
            close = (value - right).abs() <= 0.05 * change.abs() + 1e-6 * right.abs() + 1e-9
            weights_off, weights = weights_off + int((~close).sum()), weights + int((change != 0).sum())
        elif not (value - right).norm() <= 0.02 * change.norm() + 1e-5 * right.norm() + 1e-5:
            return False
    return weights_off <= 0.1 * weights
