import pytest
import torch
from torch import nn

from offrl.nets.steadying import Averaged, Fading


def test_an_average_is_quick_at_first_and_then_covers_its_updates():
    network = nn.Linear(1, 1, bias=False)
    averaged = Averaged(network, updates=4, interval=2)
    expected = 0.0
    for move in range(30):
        network.weight.data.fill_(move)
        averaged.follow()
        expected += (move - expected) / min(1 + move / 10, 2)
        assert averaged(torch.ones(1)).item() == pytest.approx(expected)
    assert expected == pytest.approx(28, abs=1e-3)


def test_no_average_and_no_anchor_add_nothing_to_a_checkpoint():
    network = nn.Linear(1, 1)
    assert Averaged(network, 0).acting is network
    assert Averaged(network, 0).state_dict() == Fading(0, 10).state_dict() == {}


def test_a_fading_weight_halves_in_each_half_life():
    fading = Fading(8, half_life=2)
    assert [float(fading.advance()) for _ in range(5)][::2] == [8, 4, 2]
