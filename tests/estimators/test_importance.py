import numpy as np
import pytest

import offrl
from offrl.data.dataset import store_of
from offrl.estimators.fitted import RowValues
from offrl.estimators.importance import Weights, doubly_robust, importance_sampling
from offrl.estimators.logged import Logged
from offrl.replay.table import map_store

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")


def test_importance_sampling_by_hand(tmp_path):
    """The policy always takes 1. Weights are 2 then 8 in the first episode, 4 in the second, and 0 in the third."""
    rows = {"action": [1, 1, 1, 0, 1], "reward": [1, 3, 4, 9, 9], "terminated": [0, 1, 1, 0, 1]}
    logged = Logged(map_store(store_of(offrl.from_arrays(tmp_path / "d.h5", obs=[0] * 5, **rows))), 0.5)
    weights = Weights(logged, np.array([2, 4, 4, 0, 2]), 0)
    assert importance_sampling(logged, weights, RowValues(*np.zeros((3, 5)))).value == pytest.approx(
        18 / 6 + 0.5 * 24 / 12
    )
    errors = (2 * (1 + 0.5 * 2 - 2) + 4 * (4 - 2)) / 6 + 0.5 * 8 * (3 - 2) / 12
    assert doubly_robust(logged, weights, RowValues(*np.full((3, 5), 2.0))).value == pytest.approx(2 + errors)


def test_a_policy_that_outlasts_every_logged_episode_has_a_low_effective_sample_size(tmp_path):
    lengths = np.random.default_rng(0).geometric(0.7, 2000)
    step = np.concatenate([np.arange(length) for length in lengths])
    goes_on = step < np.repeat(lengths, lengths) - 1
    data = offrl.from_arrays(tmp_path / "d.h5", obs=step, action=goes_on * 1, reward=step, terminated=~goes_on)
    logged, propensity = Logged(map_store(store_of(data)), 0.9), np.where(goes_on, 0.3, 0.7)
    sizes = [Weights(logged, (goes_on == action) / propensity, 0).effective_episodes() for action in (0, 1)]
    assert (round(sizes[0]), sizes[1] < 3) == ((lengths == 1).sum(), True)
