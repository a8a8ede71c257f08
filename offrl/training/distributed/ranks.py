"""The processes that train one model together, and how they exchange tensors and JSON. Nothing is pickled."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from offrl.errors import OffrlError

TO_CONNECT = timedelta(minutes=5)
TO_ANSWER = timedelta(days=7)  # rank 0 may evaluate for long, and a rank that ends closes its connections


class LostRankError(OffrlError):
    """Another rank left while this one needed it."""


class Ranks:
    """Every rank must make the same calls in the same order. With one rank, each call returns what it is given.

    The connections are its own, so it neither needs nor disturbs a process group that the caller has made.
    """

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None) -> None:
        self.rank, self.size, self.leads, self._store = rank, size, rank == 0, store
        self._groups: dict[str, Any] = {}  # by type of device
        if size > 1:
            self._groups["cpu"] = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, TO_CONNECT)

    def use(self, device: torch.device) -> None:
        """Get ready to exchange tensors on `device`."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
            store, options = dist.PrefixStore("nccl", self._store), dist.ProcessGroupNCCL.Options()
            self._groups["cuda"] = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
            self._closed = threading.Event()
            self._watcher = threading.Thread(target=self._watch, name="offrl-ranks", daemon=True)
            self._watcher.start()
        elif device.type != "cpu":
            raise OffrlError(f"Ranks cannot train together on {device}. Use --device cpu or cuda.")

    def _watch(self) -> None:
        """NCCL would go on waiting for a rank that has failed."""
        while not (self._closed.wait(1) or self._store.check(["failure"])):
            pass
        self._groups["cuda"].abort()

    def close(self) -> None:
        """A rank that waits for this one then gets a `LostRankError`."""
        if "cuda" in self._groups:
            self._closed.set()
            self._watcher.join()
        self._groups.clear()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For work that the other ranks take no part in."""
        size, self.size = self.size, 1
        try:
            yield
        finally:
            self.size = size

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each tensor's mean over the ranks, in one exchange. All ranks get the same bits."""
        if self.size == 1:
            return tensors
        flat = self._sum(torch.cat([tensor.detach().flatten() for tensor in tensors])).div_(self.size)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self._sum(torch.tensor([int(flag)])))

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        stacked = tensor.new_zeros(self.size, *tensor.shape)
        stacked[self.rank] = tensor
        return self._sum(stacked)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, as JSON gives it back."""
        text = json.dumps(value).encode()
        padded = bytearray(text.ljust(int(self.stack(torch.tensor(len(text))).max())))
        return [json.loads(row.tobytes()) for row in self.stack(torch.frombuffer(padded, dtype=torch.uint8)).numpy()]

    def check_same(self, facts: dict[str, Any]) -> None:
        """Refuse unless every rank has the same `facts`."""
        first, *others = self.gather(facts)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise OffrlError(
                        f"The ranks differ in {name}: {first.get(name)} on rank 0, and {other.get(name)} on rank "
                        f"{rank}. Give all the same data and arguments, or each its own --out."
                    )

    def copy_from_leader(self, tensor: Tensor) -> None:
        """Give `tensor` the bits that it has on rank 0."""
        raw = tensor.detach().flatten().contiguous().view(torch.uint8) * self.leads
        tensor.detach().copy_(self._sum(raw).view(tensor.dtype).view(tensor.shape))

    def _sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        options = dist.AllreduceOptions()
        options.timeout = TO_ANSWER
        try:
            self._groups[tensor.device.type].allreduce([tensor], options).wait()
        except RuntimeError as error:
            raise LostRankError(
                f"Rank {self.rank} lost contact with another rank, which may have been killed. "
                "If the run has a checkpoint, go on with `offrl resume`."
            ) from error
        return tensor


ALONE = Ranks()
