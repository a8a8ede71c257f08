"""Meta tensors have shapes and no values, so a step that runs on them reads no value and has static shapes."""

import pytest
import torch

from offrl.engines.capturable import Capturable
from offrl.engines.engine import UnsupportedError
from offrl.models import updater
from offrl.models.acting import actor
from offrl.models.totals import Totals
from tests.gpu_cases import LEARNERS, model_and_settings

META = torch.device("meta")
STEPPED = set()  # the ids of the weights that Adam was given


def fused_adam(weights, gradients, means, squares, largest, steps, *, lr, **options):
    """PyTorch has no meta kernel for it. This asks of the arguments what the CUDA kernel does."""
    assert all(part.is_meta and part.dtype == torch.float32 and not part.dim() for part in [lr, *steps])
    STEPPED.update(map(id, weights))
    for parts in zip(weights, gradients, means, squares, strict=True):
        assert len({(part.device, part.dtype, part.shape, part.squeeze().stride()) for part in parts}) == 1


@pytest.fixture(scope="module", autouse=True)
def meta_kernel():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_adam_.tensor_lr", fused_adam, "Meta")
        yield


@pytest.mark.parametrize("case", LEARNERS)
def test_updating_and_acting_never_need_the_host(case, monkeypatch):
    jobs = []
    for module in (updater, actor):
        monkeypatch.setattr(module, "choose_engine", lambda name, job, device: (jobs.append(job), None))
    model, settings = model_and_settings(case)
    learning = updater.Updater(model, settings, "eager", 0)
    for exploring in () if "fqe" in case else (False, True):
        actor.Actor(model, 2, exploring=exploring)
    # As for a GPU, parameters must keep their identity when they move.
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model.to(META)
    learning.totals = Totals(META)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    STEPPED.clear()

    for job in jobs:
        for variant in job.variants:
            inputs = {name: torch.tensor(values[0]).to(META) for name, values in job.examples.items()}
            with Capturable(META):
                job.step(inputs, variant)
    # The check above saw whole updates: each reported its metrics, and Adam was given every trained weight.
    assert "loss" in learning.totals._slots
    assert ({id(weight) for weight in trained} if settings.learner.optimizer == "adam" else set()) == STEPPED


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x: x.sum().item(), "reads a tensor's value"),
        (lambda x: 1 if x.sum() > 0 else 0, "reads a tensor's value"),
        (lambda x: x[x > 0], "shape that index gives"),
        (lambda x: x.nonzero(), "shape that nonzero gives"),
        (lambda x: x[torch.arange(2)], "on the CPU"),
        (lambda x: x.copy_(torch.ones(())), "copy_ uses a tensor that is on the CPU"),
    ],
)
def test_what_needs_the_host_is_named(step, cause):
    with pytest.raises(UnsupportedError, match=cause), Capturable(META):
        step(torch.ones(2, device=META))
