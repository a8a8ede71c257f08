"""Limiting the threads of PyTorch, which the tape follows, and of NumPy's BLAS."""

import torch
from threadpoolctl import ThreadpoolController


class Threads:
    """A context that can be entered many times, cheaply. It restores the caller's own limits."""

    def __init__(self, count: int) -> None:
        self._count, self._pools = count, ThreadpoolController().select(user_api="blas").lib_controllers

    def __enter__(self) -> None:
        self._before = torch.get_num_threads(), [pool.get_num_threads() for pool in self._pools]
        self._set(self._count, [self._count] * len(self._pools))

    def __exit__(self, *exception: object) -> None:
        self._set(*self._before)

    def _set(self, for_torch: int, for_pools: list[int]) -> None:
        torch.set_num_threads(for_torch)
        for pool, count in zip(self._pools, for_pools, strict=True):
            pool.set_num_threads(count)
