import copy

import pytest
import torch
from torch import nn

from offrl.nets.optimizer import Optimizer

TORCH = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop, "sgd": torch.optim.SGD}


def loss_of(weight):
    return (weight * torch.arange(6.0).view(2, 3) - 1).square().sum()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("clip", [{}, {"clip_grad_norm": 2.0}, {"clip_grad_value": 2.0}])
@pytest.mark.parametrize("rule", [*TORCH, torch.optim.AdamW])
def test_steps_equal_torch_optim_on_a_falling_learning_rate(rule, clip, transposed):
    values = torch.linspace(-1, 1, 6)
    mine = nn.Parameter(values.view(3, 2).T if transposed else values.view(2, 3))
    theirs = copy.deepcopy(mine)
    optimizer, reference = Optimizer([mine], 0.01, rule, **clip), TORCH.get(rule, rule)([theirs], lr=0.01)
    for scale in (1.0, 0.7, 0.4, 0.1):
        optimizer.minimize(loss_of(mine), torch.tensor(scale))
        reference.zero_grad()
        loss_of(theirs).backward()
        nn.utils.clip_grad_value_([theirs], clip.get("clip_grad_value", 1e9))
        nn.utils.clip_grad_norm_([theirs], clip.get("clip_grad_norm", 1e9))
        reference.param_groups[0]["lr"] = 0.01 * scale
        reference.step()
    torch.testing.assert_close(mine, theirs)


RULES = [*TORCH, torch.optim.Adam, torch.optim.RMSprop]


@pytest.mark.parametrize("after", RULES)
@pytest.mark.parametrize("before", RULES)
def test_saved_state_is_taken_up_by_the_same_rule_only(before, after):
    weight = nn.Parameter(torch.zeros(2, 3))
    old = Optimizer([weight], 0.01, before)
    old.minimize(loss_of(weight))
    loaded, fresh = copy.deepcopy(weight), copy.deepcopy(weight)
    new = Optimizer([loaded], 0.01, after)
    new.load_state_dict(copy.deepcopy(old.state_dict()), strict=False)
    for optimizer, trained in [(old, weight), (new, loaded), (Optimizer([fresh], 0.01, after), fresh)]:
        optimizer.minimize(3 * loss_of(trained))
    assert torch.equal(loaded, weight if before == after else fresh)
