"""The reference engine: it calls the step, so it runs anything that PyTorch can."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from offrl.data.schema.spaces import Columns
from offrl.engines.engine import Job
from offrl.nets.uploads import Uploader


class Eager:
    name = "eager"

    def __init__(self, job: Job, device: torch.device) -> None:
        self._step = job.step
        self._uploader = Uploader(device)

    def run(self, inputs: Columns, variants: Sequence[Hashable]) -> np.ndarray | None:
        stacked = self._uploader.send(inputs)
        results = []
        for i, variant in enumerate(variants):
            result = self._step({name: values[i] for name, values in stacked.items()}, variant)
            if result is not None:
                results.append(result.detach())
        return torch.stack(results).cpu().numpy() if results else None
