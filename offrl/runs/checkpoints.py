"""A run's checkpoints: a folder for each, named by the clock, and an index that says which is last and best."""

import json
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from offrl import files
from offrl.errors import OffrlError
from offrl.runs.packing import read_packed, write_packed


class Checkpoints:
    """Reads, writes and deletes the checkpoints of one run folder."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._folder = run / "checkpoints"

    def index(self) -> dict[str, Any]:
        """Read the index: `last`, `finished`, and after an evaluation `best` and `best_return` or `best_estimate`."""
        path = self._folder / "index.json"
        return _read_json(path) if path.exists() else {}

    def numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    def find(self, which: str | int) -> int:
        """Return the number of the checkpoint that `which` names: "last", "best" or a number."""
        index = self.index()
        if which == "best" and "best" not in index:
            raise OffrlError(
                f"{self._run} was never evaluated, so it has no best checkpoint. Use last, or set best_by."
            )

        names = [name for name in ("last", "best") if name in index]
        number = None
        if which in names:
            number = index[str(which)]
        elif str(which).isdecimal():
            number = int(which)

        numbers = self.numbers()
        if number is None or number not in numbers:
            choices = ", ".join(map(str, [*names, *numbers]))
            raise OffrlError(f'{self._run} has no checkpoint "{which}". It has: {choices or "none"}.')
        return int(number)

    def counts(self, number: int) -> dict[str, Any]:
        """Read how far training had come at a checkpoint, and the checksum of its weights."""
        return _read_json(self._folder / str(number) / "checkpoint.json")

    def weights(self, number: int) -> dict[str, Tensor]:
        path = self._folder / str(number) / "weights.safetensors"
        content = path.read_bytes() if path.exists() else b""
        if zlib.crc32(content) != self.counts(number).get("crc32"):
            raise OffrlError(f"{path} is missing or damaged. Use another checkpoint.")
        return safetensors.torch.load(content)

    def state(self, number: int) -> dict[str, Any]:
        """Read all else that resuming needs. It includes the replay buffer, so only the last checkpoint keeps it."""
        return dict(read_packed(self._folder / str(number) / "resume"))

    def save(
        self,
        number: int,
        weights: dict[str, Tensor],
        counts: dict[str, Any],
        state: dict[str, Any] | None,
        **index: Any,
    ) -> None:
        """Write a checkpoint, and only then make these changes to the index."""
        if self.index().get("last") == number and state is not None:
            return  # stopped again before any progress: the one that is there says the same

        draft = files.beside(self._folder / str(number), "draft")
        files.remove(draft)
        draft.mkdir(parents=True)
        content = safetensors.torch.save({name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()})
        files.write_file(draft / "weights.safetensors", content)
        files.write_json(draft / "checkpoint.json", counts | {"crc32": zlib.crc32(content)})
        if state is not None:
            write_packed(draft / "resume", state)

        files.publish(draft, self._folder / str(number))
        files.write_json(self._folder / "index.json", self.index() | index)

    def rotate(self, scheduled: list[int], keep: int, pinned: int) -> None:
        """Delete all but the newest `keep` of `scheduled`, the last, the best and `pinned`.

        A `keep` of 0 keeps all of `scheduled`. Only the last checkpoint keeps its state for resuming.
        """
        index = self.index()
        for path in self._folder.glob("*/resume.*"):
            if path.parent.name != str(index["last"]):
                path.unlink()

        kept = {*scheduled[-keep:], index["last"], index.get("best"), pinned}
        for number in set(self.numbers()) - kept:
            files.discard(self._folder / str(number))

        for path in self._folder.glob(".*"):  # what a killed writer left
            files.remove(path)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise OffrlError(f"{path} is missing or damaged. Restore it from a copy.") from error
