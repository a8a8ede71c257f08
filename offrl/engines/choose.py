"""Picking the fastest engine that agrees with eager."""

import contextlib
import traceback
from collections.abc import Hashable, Iterator, Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from offrl.engines import bfloat16
from offrl.engines.eager import Eager
from offrl.engines.engine import Engine, Job, UnsupportedError
from offrl.engines.lines import users_line
from offrl.errors import OffrlError, notify, unknown
from offrl.nets import devices

ENGINES = ("auto", "eager", "tape", "cuda-graph")
LEAST_GPU_WORK = 5_000_000  # trained weights x rows in a batch; below it, launching kernels outlasts the tape's update


def choose_device(name: str | torch.device, engine: str, model: nn.Module, batch_size: int) -> torch.device:
    """Choose the device to train on.

    "auto" takes a GPU for a large update, or for convolutions, which use each weight many times.
    """
    if name == "auto" and engine != "cuda-graph":
        work = batch_size * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        convolves = any(isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) for module in model.modules())
        if engine == "tape" or (work < LEAST_GPU_WORK and not convolves):
            name = "cpu"
    return devices.resolve_device(name)


def checked_device(name: str | torch.device, engine: str) -> str:
    """Return the device's full name, or "auto". Raise unless it is there and `engine` can run on it."""
    if name == "auto":
        check_runs_on(engine, devices.resolve_device("auto" if engine == "cuda-graph" else "cpu"))
        return "auto"
    device = devices.resolve_device(name)
    check_runs_on(engine, device)
    return str(device)


def check_runs_on(name: str, device: torch.device) -> None:
    if name not in ENGINES:
        raise unknown("engine", name, ENGINES)
    if name == "cuda-graph" and not devices.is_cuda(device):
        remedy = "Use --device cuda or" if torch.cuda.is_available() else "PyTorch finds none here: use"
        raise OffrlError(f"The cuda-graph engine needs a CUDA GPU, not {device}. {remedy} --engine auto.")
    if name == "tape" and device.type != "cpu":
        raise OffrlError(f"The tape engine runs on the CPU, not on {device}. Use --device cpu or --engine auto.")


def choose_engine(name: str, job: Job, device: torch.device) -> tuple[Engine, str | None]:
    """Return the engine, and the reason if "auto" had to settle for eager. The job's state is unchanged."""
    check_runs_on(name, device)
    engine, reason = _choose_in_float32(name, job, device)
    if job.wants_bfloat16:
        try:
            with undone(job.state):
                engine = _rebuild_in_bfloat16(engine, job, device)
        except UnsupportedError as error:
            notify(f"precision=bf16 cannot help here, because {error}. Training in float32.")
    return engine, reason


def _choose_in_float32(name: str, job: Job, device: torch.device) -> tuple[Engine, str | None]:
    eager = Eager(job, device)
    if name == "eager" or not (devices.is_cuda(device) or device.type == "cpu"):
        return eager, None
    try:
        if job.needs_eager:
            raise UnsupportedError(job.needs_eager)
        with undone(job.state):
            fast = _build_fast(job, device)
        for variant in job.variants:
            if not _agree(job.state, _trial(eager, job, variant), _trial(fast, job, variant)):
                raise UnsupportedError("its result differed from eager's on a trial step")
    except UnsupportedError as error:
        innermost_first = reversed(list(traceback.walk_tb(error.__traceback__)))
        reason = f"{error}{error.line or users_line(innermost_first)}"
        if name != "auto":
            raise OffrlError(f"The {name} engine cannot run this, because {reason}. Use --engine eager.") from None
        return eager, reason
    return fast, None


def _build_fast(job: Job, device: torch.device) -> Engine:
    if devices.is_cuda(device):
        from offrl.engines.cuda_graph import CudaGraph

        return CudaGraph(job, device)
    from offrl.engines.tape.tape import Tape

    return Tape(job)


def _rebuild_in_bfloat16(engine: Engine, job: Job, device: torch.device) -> Engine:
    """Build an engine of the same kind. It has had its trial in float32, where rounding cannot hide a fault."""
    bfloat16.check_gains(device)
    if engine.name == "eager":
        return Eager(bfloat16.with_autocast(job, device), device)
    if engine.name == "cuda-graph":
        return _build_fast(bfloat16.with_autocast(job, device), device)
    from offrl.engines.tape.tape import Tape

    tape = Tape(job, in_bfloat16=True)
    if not tape.uses_bfloat16:
        raise UnsupportedError(f"no layer has a batch, inputs and outputs of {bfloat16.SHORTEST_SIDE} or more")
    if not _multiplies_pairs():
        raise UnsupportedError("this processor got a trial product wrong")
    return tape


def _multiplies_pairs() -> bool:
    """Try the tape's kernel for bfloat16, on small whole numbers, which it must get exactly right."""
    from offrl.engines.tape.tape import Tape

    factors = np.random.default_rng(0).integers(-9, 10, (1, 2, 100, 96)).astype(np.float32)
    job = Job(lambda inputs, _: inputs["factors"][0] @ inputs["factors"][1].T, [], {"factors": factors})
    found = Tape(job, in_bfloat16=True).run({"factors": factors}, [None])
    return found is not None and np.array_equal(found[0], factors[0, 0] @ factors[0, 1].T)


@contextlib.contextmanager
def undone(state: Sequence[Tensor]) -> Iterator[None]:
    """Put back the values of `state`, and the random generators, when this context ends."""
    saved = [tensor.detach().clone() for tensor in state]
    try:
        with torch.random.fork_rng(devices={tensor.device.index for tensor in state if tensor.is_cuda}):
            yield
    finally:
        for tensor, value in zip(state, saved, strict=True):
            tensor.detach().copy_(value)


def _trial(engine: Engine, job: Job, variant: Hashable) -> list[Tensor]:
    """Return the state, and then any result, after one step on inputs that the engine was not built with."""
    with undone(job.state):
        result = engine.run({name: values[1:].copy() for name, values in job.examples.items()}, [variant])
        after = [tensor.detach().clone() for tensor in job.state]
    return after if result is None else [*after, torch.tensor(result)]


def _agree(before: Sequence[Tensor], expected: list[Tensor], found: list[Tensor]) -> bool:
    """Say whether two trials from the state `before` came to the same end.

    Buffers, which hold the gradients' moments, and results must match closely. Weights are counted together and a
    few may differ, because Adam gives a full-size step to a gradient that is only rounding noise.
    """
    moved_weights = 0
    wrong_weights = 0
    for start, right, value in zip_longest(before, expected, found):  # a result has no start
        right = right.double()
        error = value.double() - right
        change = right if start is None else right - start.detach().double()
        if isinstance(start, nn.Parameter):
            is_close = error.abs() <= 0.05 * change.abs() + 1e-6 * right.abs() + 1e-9
            wrong_weights += int((~is_close).sum())
            moved_weights += int((change != 0).sum())
        elif not error.norm() <= 0.02 * change.norm() + 1e-5 * right.norm() + 1e-5:
            return False
    return wrong_weights <= 0.1 * moved_weights
