"""Limiting the threads of PyTorch, which the tape follows, and of NumPy's BLAS."""

from itertools import pairwise

import torch
from threadpoolctl import ThreadpoolController

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.learners.learner import LearnerSettings

LEAST_WORK_FOR_TWO_THREADS = 1 << 23  # multiplications in the largest matrix product


class Threads:
    """A context that limits both to `count` threads, and restores the caller's own limits. It can be used again."""

    # An agent enters it often, and threadpoolctl's `limit` would ask each library for its whole description each time.

    def __init__(self, count: int) -> None:
        self._count = count
        self._pools = ThreadpoolController().select(user_api="blas").lib_controllers

    def __enter__(self) -> None:
        self._torch_before = torch.get_num_threads()
        self._pools_before = [pool.get_num_threads() for pool in self._pools]
        torch.set_num_threads(self._count)
        for pool in self._pools:
            pool.set_num_threads(self._count)

    def __exit__(self, *exception: object) -> None:
        torch.set_num_threads(self._torch_before)
        for pool, count in zip(self._pools, self._pools_before, strict=True):
            pool.set_num_threads(count)


def default_threads(schema: Schema, settings: LearnerSettings) -> int:
    """Choose how many threads to use: every core for convolutions, and a second one for large matrix products."""
    if any(map(spaces.is_image, schema.observed().values())):
        return torch.get_num_threads()
    largest_layer = max((inputs * outputs for inputs, outputs in pairwise(settings.hidden)), default=0)
    if largest_layer * settings.batch_size >= LEAST_WORK_FOR_TWO_THREADS:
        return min(2, torch.get_num_threads())
    return 1
