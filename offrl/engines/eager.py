"""The reference engine: it calls the step, so it runs anything that PyTorch can."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from offrl.data.schema.spaces import Columns
from offrl.engines.engine import Job
from offrl.nets.devices import lent_generator
from offrl.nets.uploads import Uploader


class Eager:
    name = "eager"

    def __init__(self, job: Job, device: torch.device) -> None:
        self._step = job.step
        self._device = device
        self._uploader = Uploader(device)

    def run(self, inputs: Columns, variants: Sequence[Hashable], seed: int = 0) -> np.ndarray | None:
        stacked = self._uploader.send(inputs)
        results = []
        with lent_generator(self._device) as generator:
            for i, variant in enumerate(variants):
                generator.manual_seed(seed + i)
                result = self._step({name: values[i] for name, values in stacked.items()}, variant)
                if result is not None:
                    results.append(result.detach())
        return torch.stack(results).cpu().numpy() if results else None
