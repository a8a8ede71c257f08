import pytest

import offrl
from tests.toys import SMALL, one_step_data


@pytest.fixture
def data(tmp_path):
    return one_step_data(tmp_path / "d.h5")


@pytest.fixture
def train(tmp_path):
    """Trains a small DQN into a folder of the given name."""
    usual = SMALL | {"checkpoint_every": 0, "updates_per_step": 1, "train_every": 1}
    return lambda name="run", algo="dqn", **options: offrl.train(algo, out=tmp_path / name, **(usual | options))
