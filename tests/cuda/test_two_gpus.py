"""Data-parallel training through NCCL."""

import json

import pytest
import torch

import offrl
from offrl.runs.checkpoints import Checkpoints
from tests.toys import drift_data
from tests.training.distributed.test_torchrun import torchrun

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA GPUs")


@pytest.mark.parametrize("gigabytes", ["1", "0"], ids=["resident", "streamed"])
def test_two_gpus_match_one_on_the_joined_batch(tmp_path, monkeypatch, gigabytes):
    monkeypatch.setenv("OFFRL_GPU_DATA_GB", gigabytes)
    data = drift_data(tmp_path / "d.h5", continuous=True)
    settings = {"hidden": "8", "batch_size": 8, "eval_every": 0}
    command = ["train", "td3bc", "--data=d.h5", "--out=two", "--updates=8", "--device=cuda", "--json"]
    done = torchrun(tmp_path, "-m", "offrl", *command, *(f"--set={name}={value}" for name, value in settings.items()))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["device"] == "cuda:0"
    offrl.train("td3bc", data=data, out=tmp_path / "one", updates=8, device="cuda", engine="eager", **settings)
    weights = [Checkpoints(tmp_path / name).weights(8) for name in ("one", "two")]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
