import numpy as np
import pytest

import offrl
from offrl.data.dataset import store_of
from offrl.estimators.logged import Logged
from offrl.replay.table import map_store

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")


def test_what_rewards_can_add_up_to(tmp_path):
    data = offrl.from_arrays(tmp_path / "d.h5", obs=[0] * 3, action=[0] * 3, reward=[1, 0.5, -7], terminated=[0, 0, 1])
    logged = Logged(map_store(store_of(data)), 0.99)
    assert logged.value_bounds == pytest.approx((-7, 100))
    assert [logged.is_impossible(value) for value in (156, 100.5, -20, np.nan)] == [True, False, True, True]
