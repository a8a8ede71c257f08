import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box

import offrl

TINY = {"updates": 3, "hidden": (8,), "batch_size": 8, "engine": "eager", "progress": False}


@pytest.fixture(scope="session")
def train():
    return lambda algo, data, out, **settings: offrl.train(algo, data=data, out=out, **TINY | settings)


@pytest.fixture(scope="session")
def log():
    """Weight follows height closely. The mask forbids "=high" on every other row."""
    rng, rows = np.random.default_rng(0), 200
    height = rng.uniform(150, 200, rows).round(1)
    columns = {"ward": rng.choice(["east", "west"], rows), "height": height, "weight": height - 170 + rng.random(rows)}
    allowed = np.arange(rows) % 2
    columns |= {"mask_low": 1, "mask_high": allowed, "action": np.where(allowed & (height > 175), "=high", "low")}
    return pd.DataFrame(columns | {"reward": -rng.random(rows).round(2)})


@pytest.fixture(scope="session")
def log_data(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "data.h5"
    return offrl.convert(log, path, obs="ward,height,weight", one_step=True, progress=False)


@pytest.fixture(scope="session")
def log_run(log_data, train):
    return train("iql", log_data, log_data.path.with_name("run"))


@pytest.fixture(scope="session")
def box_data(tmp_path_factory):
    rng, space = np.random.default_rng(0), Box(np.float32([0, 300]), np.float32([100, 500]))
    return offrl.from_arrays(
        tmp_path_factory.mktemp("box") / "data.h5",
        obs=rng.normal(50, 10, (100, 3)).astype(np.float32),
        action=rng.uniform(space.low, space.high, (100, 2)).astype(np.float32),
        reward=np.zeros(100),
        terminated=np.ones(100, bool),
        truncated=np.zeros(100, bool),
        action_space=space,
    )


@pytest.fixture(scope="session")
def box_run(box_data, train):
    return train("td3bc", box_data, box_data.path.with_name("run"))
