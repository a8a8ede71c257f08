import numpy as np
import pytest

from offrl.data.dataset import store_of
from offrl.replay.favoring import episode_weights
from offrl.replay.table import map_store
from tests.toys import one_state_data


def table_with(path, returns):
    rewards = np.repeat(returns, 2) / 2
    return map_store(store_of(one_state_data(path, np.arange(len(rewards)) % 2, rewards, limit=2)))


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_weight_falls_with_each_deviation_below_the_best(tmp_path, unit):
    table = table_with(tmp_path / "d.h5", unit * np.array([1.0, 1, 3, 3]))  # the deviation is 1
    low = np.exp(-2)
    assert episode_weights(table, 1, None) == pytest.approx(np.array([low, low, 1, 1]) / ((1 + low) / 2), rel=1e-5)


def test_held_out_episodes_do_not_count_and_equal_returns_get_equal_weights(tmp_path):
    table = table_with(tmp_path / "d.h5", np.array([0.3, 0.3, 0.3, 100]))
    assert episode_weights(table, 2, np.array([True, True, True, False])).tolist() == [1, 1, 1, 1]
