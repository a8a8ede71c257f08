import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import offrl
from offrl import OffrlError, OffrlWarning
from tests.counting import assert_same, counting_rows

THREE = {"obs": [0.5, 1.5, 2.5], "action": [0, 1, 0], "reward": [1, 2, 3], "terminated": [0, 0, 1]}


@pytest.fixture
def write(tmp_path):
    return lambda **changes: offrl.from_arrays(tmp_path / "d.h5", **THREE | changes)


@pytest.mark.parametrize(
    ("action", "space"),
    [
        ([0, 2, 3], Discrete(4)),
        ([[0], [2], [3]], Discrete(4)),
        ([-1, 0, 1], Discrete(3, start=-1)),
        ([True, False, True], Discrete(2)),
        ([[0, 1], [2, 0], [1, 1]], MultiDiscrete([3, 2])),
        ([[0.5, 300], [70, 450], [1, 400]], Box(np.array([0.5, 300]), np.array([70, 450]), dtype=np.float64)),
    ],
)
def test_the_action_space_is_inferred(write, action, space):
    assert write(action=action).action_space == space


def test_doses_never_become_hundreds_of_classes(write):
    with pytest.raises(OffrlError, match="ids or amounts"):
        write(action=[250, 500, 250])
    with pytest.warns(OffrlWarning, match="taken as continuous"):
        assert write(action=[250.0, 500.0, 250.0]).action_space == Box(250, 500, (), np.float64)


def test_nested_observations_are_inferred_with_room_for_states_seen_only_as_successors(write):
    def states(first):
        return {"cell": np.arange(first, first + 3), "rest": (np.ones((3, 2), ">f4"), np.ones((3, 2), np.uint8))}

    rest = Tuple([Box(-np.inf, np.inf, (2,), np.float32), Box(0, 255, (2,), np.uint8)])
    assert write(obs=states(0), next_obs=states(1)).observation_space == Dict(cell=Discrete(4), rest=rest)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": [0, np.nan, 1]}, 'Row 1: "obs" is nan'),
        ({"reward": [0, 0, np.inf], "next_obs": [1.5, np.nan, 0]}, 'Row 1: "next_obs" is nan'),
        ({"reward": [0, 0, -np.inf]}, 'Row 2: "reward" is -inf'),
        ({"action": [0.5, np.nan, 1]}, 'Row 1: "action" is nan'),
        ({"reward": [1, 2]}, '"reward" has 2 rows and "obs" has 3'),
        ({"reward": np.ones((3, 2))}, 'A row of "reward" has the shape'),
        ({"terminated": [0, 2, 1]}, 'Row 1: "terminated" is 2'),
        ({"action": ["left", "right", "left"]}, '"action" holds values of type'),
        ({"action": [0, 1, 2], "action_space": Discrete(2)}, 'Row 2: "action" is 2'),
        ({"action": [0, 0.5, 1], "action_space": Discrete(2)}, 'Row 1: "action" is 0.5'),
        ({"obs": [0, 256, 1], "observation_space": Box(0, 255, (), np.uint8)}, 'Row 1: "obs" is 256'),
        ({"obs": [[0], [1, 2], [3]]}, "differ in shape"),
        ({"obs": []}, '"obs" has no rows'),
        ({"obs": {"a": [0, 1, 2]}, "next_obs": {"b": [1, 2, 3]}}, "next_obs has no part 'a'"),
        ({"next_obs": [1.5, 9, 9]}, "Row 1: .* no flag ends the episode"),
        ({"propensity": [0.5, 0, 1]}, 'Row 1: "propensity" is 0'),
        ({"action": [0.5, 1, 2], "action_mask": np.ones((3, 2))}, "needs a Discrete action space"),
        ({"action_mask": True}, '"action_mask" has 1 rows'),
        ({"next_action_mask": np.ones((3, 2))}, "goes with action_mask"),
    ],
)
def test_bad_arrays_are_refused_by_field_and_row_and_leave_nothing(write, tmp_path, changes, message):
    with pytest.raises(OffrlError, match=message):
        write(**changes)
    assert not list(tmp_path.iterdir())


def test_a_log_that_just_stops_is_kept_as_truncated(write):
    truncated = np.zeros(3, bool)
    data = write(terminated=[1, 0, 0], truncated=truncated, next_obs=[9, 2.5, 3.5])
    assert data.episodes[["length", "truncated"]].to_numpy().tolist() == [[1, False], [2, True]]
    assert not truncated.any()


def test_without_next_obs_a_cut_off_episode_gives_up_its_last_row(write):
    with pytest.warns(OffrlWarning, match="2 cut-off episodes.* 1 of them had no other row"):
        rows = write(
            obs=[0.0, 1, 2, 100, 200, 201],
            action=[0, 1, 0, 1, 0, 1],
            reward=[1, 2, 3, 4, 5, 6],
            terminated=[0, 0, 0, 0, 0, 1],
            truncated=[0, 0, 1, 1, 0, 1],
        ).transitions()
    assert rows["obs"].tolist() == [0, 1, 200, 201]
    assert rows["next_obs"].tolist() == [1, 2, 201, 201]
    assert rows["reward"].tolist() == [1, 2, 5, 6]
    assert rows["truncated"].tolist() == [False, True, False, True]


def test_masks_and_propensities_come_back(store_path):
    masks = np.array([[1, 1, 0, 1], [0, 1, 1, 0], [1, 0, 1, 1], [0, 0, 0, 0]], np.int8)
    extra = {"action_mask": masks[:3], "next_action_mask": masks[1:], "propensity": np.array([0.25, np.nan, 1])}
    data = offrl.from_arrays(store_path, **counting_rows([3]), **extra)
    assert data.action_space == Discrete(4)
    assert_same(data.transitions(), counting_rows([3]) | extra)


def test_rows_that_leave_no_transition_are_refused(store_path):
    with pytest.raises(offrl.OffrlError, match="No transition is left"):
        offrl.from_arrays(store_path, obs=[[0.5]], action=[0], reward=[1], terminated=[False])
    assert not store_path.exists()
