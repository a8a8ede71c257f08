"""Ranks are the processes that train one model together. They exchange tensors and JSON, and pickle nothing."""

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

CONNECT_TIMEOUT = timedelta(minutes=5)
ANSWER_TIMEOUT = timedelta(days=7)  # rank 0 may evaluate for long, and a rank that ends closes its connections
FAILURE_KEY = "failure"  # in the ranks' store: set by the first rank that fails
FAILURE_POLL_SECONDS = 1


class LostRankError(OffrlError):
    """Another rank left while this one needed it."""


class Ranks:
    """Connects this rank to the others, which find each other through the key-value `store`.

    Every rank must make the same calls in the same order. With one rank, each call returns what it is given.
    The connections are its own, so it neither needs nor disturbs a process group that the caller has made.
    """

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None) -> None:
        self.rank = rank
        self.size = size
        self.leads = rank == 0
        self._store = store
        self._groups: dict[str, Any] = {}  # by type of device
        if size > 1:
            self._groups["cpu"] = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, CONNECT_TIMEOUT)

    def use(self, device: torch.device) -> None:
        """Get ready to exchange tensors on `device`."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
            store = dist.PrefixStore("nccl", self._store)
            self._groups["cuda"] = dist.ProcessGroupNCCL(store, self.rank, self.size, dist.ProcessGroupNCCL.Options())
            self._closed = threading.Event()
            self._watcher = threading.Thread(target=self._abort_on_failure, name="offrl-ranks", daemon=True)
            self._watcher.start()
        elif device.type != "cpu":
            raise OffrlError(f"Ranks cannot train together on {device}. Use --device cpu or cuda.")

    def _abort_on_failure(self) -> None:
        """Abort NCCL once a rank has failed or this one closes. It would go on waiting for a rank that has failed."""
        while not (self._closed.wait(FAILURE_POLL_SECONDS) or self._store.check([FAILURE_KEY])):
            pass
        self._groups["cuda"].abort()

    def close(self) -> None:
        """Drop the connections. A rank that waits for this one then gets a `LostRankError`."""
        if "cuda" in self._groups:
            self._closed.set()
            self._watcher.join()
        self._groups.clear()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Count as the only rank, for work that the others take no part in."""
        size = self.size
        self.size = 1
        try:
            yield
        finally:
            self.size = size

    def mean(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return each tensor's mean over the ranks, in one exchange. All ranks get the same bits."""
        if self.size == 1:
            return tensors
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
        self._sum_in_place(flat)
        flat.div_(self.size)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]

    def any(self, flag: bool) -> bool:
        """Say whether `flag` is true on any rank."""
        if self.size == 1:
            return flag
        count = torch.tensor([int(flag)])
        self._sum_in_place(count)
        return bool(count)

    def stack(self, tensor: Tensor) -> Tensor:
        """Return every rank's tensor, along a new first axis."""
        if self.size == 1:
            return torch.stack([tensor])
        tensor = tensor.contiguous()
        everyone = [torch.empty_like(tensor) for _ in range(self.size)]
        with self._naming_lost_ranks():
            self._groups[tensor.device.type].allgather(everyone, tensor, timeout=ANSWER_TIMEOUT).wait()
        return torch.stack(everyone)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, as JSON gives it back."""
        # Not dist.all_gather_object, which unpickles what comes over the network.
        text = json.dumps(value).encode()
        longest = int(self.stack(torch.tensor(len(text))).max())
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(row.tobytes()) for row in self.stack(padded).numpy()]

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
        if self.size == 1:
            return
        raw = tensor.detach().cpu().flatten().contiguous().view(torch.uint8)  # on the CPU, so it works before `use`
        with self._naming_lost_ranks():
            self._groups["cpu"].broadcast(raw, root=0, timeout=ANSWER_TIMEOUT).wait()
        tensor.detach().copy_(raw.view(tensor.dtype).view(tensor.shape))

    def _sum_in_place(self, tensor: Tensor) -> None:
        options = dist.AllreduceOptions()
        options.timeout = ANSWER_TIMEOUT
        with self._naming_lost_ranks():
            self._groups[tensor.device.type].allreduce([tensor], options).wait()

    @contextmanager
    def _naming_lost_ranks(self) -> Iterator[None]:
        """Turn the backend's error for a failed exchange into a `LostRankError`."""
        try:
            yield
        except RuntimeError as error:
            raise LostRankError(
                f"Rank {self.rank} lost contact with another rank, which may have been killed. "
                "If the run has a checkpoint, go on with `offrl resume`."
            ) from error


ALONE = Ranks()
