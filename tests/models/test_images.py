"""Shifting images at random, and one encoder for all of a learner's networks."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.nn import functional as F

import offrl
from offrl.nets.preprocess import randomly_shifted
from offrl.runs.run import open_folder
from tests.toys import drift_data

SIDE = 10
SMALL = {"hidden": 16, "batch_size": 32, "threads": 1, "holdout": 0, "progress": False}


def test_a_shift_is_a_crop_of_the_padded_image_and_every_crop_comes_up():
    torch.manual_seed(0)
    images = torch.rand(300, 2, 6, 9)
    padded = F.pad(images, (2, 2, 2, 2), mode="replicate")
    shifted = randomly_shifted(images, 2)
    corners = itertools.product(range(5), repeat=2)
    matches = torch.stack([(padded[..., y : y + 6, x : x + 9] == shifted).flatten(1).all(1) for y, x in corners])
    assert (matches.sum(dim=0) == 1).all()
    assert matches.any(dim=1).all()


def lit(channels):
    return np.broadcast_to(255 * np.eye(2, dtype=np.uint8)[channels, :, None, None], (len(channels), 2, SIDE, SIDE))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The best action is -0.5 or 0.5, by which channel is lit."""
    rng = np.random.default_rng(0)
    channels, action = rng.integers(2, size=400), rng.uniform(-1, 1, (400, 1)).astype(np.float32)
    rows = {"obs": lit(channels), "next_obs": lit(channels), "action": action, "terminated": np.ones(400, bool)}
    rows["reward"] = -np.abs(action[:, 0] - (channels - 0.5))
    spaces = {"observation_space": Box(0, 255, (2, SIDE, SIDE), np.uint8), "action_space": Box(-1, 1, (1,))}
    return offrl.from_arrays(tmp_path_factory.mktemp("images") / "d.h5", **rows, **spaces)


def test_a_policy_learns_from_shifted_images_through_a_shared_encoder(data, tmp_path):
    settings = {"shared_encoder": True, "random_shift": 1, "bc_weight": 0.02, "lr": 1e-3, "engine": "tape"}
    run = offrl.train("td3bc", data=data, out=tmp_path / "run", updates=1500, **settings, **SMALL | {"hidden": 64})
    assert offrl.load_policy(run).act(lit([0, 1])).ravel() == pytest.approx([-0.5, 0.5], abs=0.2)


@pytest.mark.parametrize("algo", ["td3", "rebrac", "sac", "iql", "fql", "cql"])
def test_a_shared_encoder_is_the_only_one_and_is_trained(data, tmp_path, algo):
    run = offrl.train(algo, data=data, out=tmp_path / "run", updates=2, shared_encoder=True, engine="tape", **SMALL)
    folder = open_folder(run.path)
    first, last = (folder.checkpoints.weights(clock) for clock in (0, 2))
    (name,) = (name for name, weight in last.items() if weight.dim() == 4 and "optimizer" not in name)
    assert not torch.equal(first[name], last[name])


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [((2, 8, 8, 3), {}, "four axes, so it gets no CNN"), ((5,), {"random_shift": 2}, "random_shift has no effect")],
)
def test_what_is_not_taken_as_an_image_is_named(tmp_path, shape, settings, message):
    rows = {"obs": np.zeros((40, *shape), np.uint8), "action": np.arange(40) % 2, "reward": np.ones(40)}
    data = offrl.from_arrays(tmp_path / "d.h5", **rows, terminated=np.ones(40))
    with pytest.warns(offrl.OffrlWarning, match=message):
        offrl.train("bc", data=data, out=tmp_path / "run", updates=1, **SMALL, **settings)


def test_a_switch_to_a_learner_with_no_shared_encoder_says_so(tmp_path):
    data = drift_data(tmp_path / "d.h5", True)
    run = offrl.train("iql", data=data, out=tmp_path / "run", updates=1, shared_encoder=True, **SMALL)
    with pytest.raises(offrl.OffrlError, match="bc has no shared_encoder"):
        offrl.finetune(run, algo="bc", updates=1, out=tmp_path / "more")
