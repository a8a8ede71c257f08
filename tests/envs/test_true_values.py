"""What an environment shows is what is kept, whatever a cast or a vector environment would make of it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import DictInfoToList

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.envs.choice import EnvChoice
from offrl.envs.make import Envs
from offrl.envs.steppers import SerialStepper, VectorStepper

pytestmark = pytest.mark.filterwarnings("error::offrl.OffrlWarning")

BYTES = Box(0, 255, (2,), np.uint8)


class Showing(gym.Env):
    """Begins with a sample of its space, and then shows `value` in an episode of one step."""

    action_space = Discrete(2)

    def __init__(self, space, value, mask=None):
        self.observation_space, self.value, self.mask = space, value, mask

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {"action_mask": np.int8([1, 1])} if self.mask else {}

    def step(self, action):
        return self.value, 1.0, True, False, {"action_mask": self.mask} if self.mask else {}


def one_step(stepper):
    return stepper.step({"action": np.zeros(stepper.lanes, int)})


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(
    ("space", "value", "shown"),
    [
        (BYTES, np.array([1.0, 300.0]), "300.0"),
        (BYTES, [1, -1], "-1"),
        (BYTES, np.array([1.0, np.nan]), "nan"),
        (Box(-9, 9, (1,), np.int8), np.array([200]), "200"),
        (Box(0, 1, (1,), bool), np.array([2]), "2"),
        (MultiBinary(2), np.array([0.5, 1]), "0.5"),
        (Dict(a=Tuple([Discrete(3), BYTES])), {"a": (1, np.array([256, 0]))}, "256"),
    ],
)
def test_a_value_that_a_cast_would_change_is_refused(space, value, shown, mode):
    def make():
        return Showing(space, value)

    stepper = VectorStepper(SyncVectorEnv([make] * 2, autoreset_mode=mode), 0) if mode else SerialStepper([make()], 0)
    with pytest.raises(OffrlError, match=f'gave {shown} in "obs.*cannot hold'):
        one_step(stepper)


def test_fractions_are_refused_in_an_id_or_a_mask():
    for env in (Showing(Discrete(3), 1.5), Showing(Discrete(3), 1, mask=[0.5, 1])):
        with pytest.raises(OffrlError, match="gave [01].5 in"):
            one_step(SerialStepper([env], 0))


@pytest.mark.parametrize(
    ("space", "value", "kept"),
    [
        (Box(0, 1, (1,), np.float32), np.array([0.1]), [np.float32(0.1)]),
        (BYTES, np.array([0.0, 255.0]), [0, 255]),
        (BYTES, [3, 4], [3, 4]),
        (Discrete(3, start=-1), -1.0, -1),
    ],
)
def test_a_harmless_cast_is_silent(space, value, kept):
    assert one_step(SerialStepper([Showing(space, value)], 0))["next_obs"].tolist() == [kept]


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (BYTES, np.array([1.5, 2]), "1.5.*fractions are dropped"),
        (Discrete(3), 3, r"3 in .obs., not in Discrete\(3\)"),
        (MultiDiscrete([2, 5]), np.array([4, 4]), "4 in .obs., not in MultiDiscrete"),
    ],
)
def test_a_lost_fraction_or_an_unknown_id_is_warned_of_once(space, value, message):
    stepper = SerialStepper([Showing(space, value)], 0)
    with pytest.warns(OffrlWarning, match=message):
        one_step(stepper)
    stepper.restart()
    one_step(stepper)


def test_every_way_of_stepping_refuses_a_changed_value(tmp_path):
    def bad():
        return Showing(BYTES, np.array([0, 300]))

    agent = offrl.Agent("dqn", BYTES, Discrete(2), hidden=[8], engine="eager")
    run = agent.save(tmp_path / "agent")
    small = {"steps": 4, "warmup": 2, "hidden": [8], "eval_every": 0, "engine": "eager", "progress": False}
    for way in (
        lambda: offrl.collect(bad, tmp_path / "d.h5", 4, progress=False),
        lambda: offrl.train("dqn", env=bad, out=tmp_path / "run", **small),
        lambda: offrl.evaluate(run, env=bad),
        lambda: agent.begin(np.array([0, 300])),
    ):
        with pytest.raises(OffrlError, match="300"):
            way()


class Reusing(gym.Env):
    """Counts to 2 in one array, which a reset overwrites."""

    observation_space, action_space = Box(0, 9, (1,), np.float32), Discrete(2)

    def __init__(self):
        self.obs = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.obs[0] = 0
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        return self.obs, 1.0, False, bool(self.obs[0] == 2), {}


def test_a_final_observation_survives_a_reset_in_the_same_step(tmp_path):
    env = SyncVectorEnv([Reusing] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    given = list(env.envs)
    rows = offrl.collect(env, tmp_path / "d.h5", 8, progress=False).transitions()
    assert rows["next_obs"].ravel().tolist() == [1, 2] * 4
    assert env.envs == given


def test_an_overwritten_final_observation_is_warned_of_where_it_cannot_be_saved():
    class OutOfReach(VectorEnv):
        def __init__(self):
            inner = SyncVectorEnv([Reusing] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
            vars(self).update(vars(inner), reset=inner.reset, step=inner.step)

    stepper = VectorStepper(OutOfReach(), 0)
    one_step(stepper)
    with pytest.warns(OffrlWarning, match="reuses its array"):
        one_step(stepper)


def test_infos_as_a_list_are_refused_by_the_wrappers_name():
    with pytest.raises(OffrlError, match="DictInfoToList"):
        VectorStepper(DictInfoToList(SyncVectorEnv([Reusing] * 2)), 0)


class Arcade(VectorEnv):
    """One lane as ALE has it with `life_loss_info`: step 2 loses a life and goes on, and step 4 ends the game."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = Box(0, 255, (1,), np.uint8), Discrete(2)

    def __init__(self, num_envs=1, autoreset_mode=AutoresetMode.NEXT_STEP, batch_size=1):
        self.num_envs, self.autoreset_mode, self.batch_size = num_envs, autoreset_mode, batch_size
        self.observation_space = batch_space(self.single_observation_space, 1)
        self.frame = self.t = 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._seen()

    def step(self, actions):
        self.frame += 1
        self.t = 0 if self.t == 4 else self.t + 1
        terminated = np.array([self.t in (2, 4)])
        final = np.uint8([[self.t if self.t == 4 else 99]])  # not filled in unless the game is over
        if self.t == 4 and self.autoreset_mode == AutoresetMode.SAME_STEP:
            self.t = 0
        obs, info = self._seen()
        return obs, np.ones(1), terminated, np.zeros(1, bool), info | {"final_obs": final}

    def _seen(self):
        info = {"env_id": 0, "lives": 2 - self.t // 2, "frame_number": self.frame, "episode_frame_number": self.t}
        return np.uint8([[self.t]]), {name: np.array([value]) for name, value in info.items()}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_lost_life_ends_an_episode_and_the_next_goes_on_from_there(mode, tmp_path):
    rows = offrl.collect(Arcade(autoreset_mode=mode), tmp_path / "d.h5", 8, progress=False).transitions()
    assert rows["obs"].ravel().tolist() == [0, 1, 2, 3] * 2
    assert rows["next_obs"].ravel().tolist() == [1, 2, 3, 4] * 2
    assert rows["terminated"].tolist() == [False, True] * 4


def test_stepping_only_some_environments_at_a_time_is_refused():
    with pytest.raises(OffrlError, match="Leave out batch_size"):
        VectorStepper(Arcade(num_envs=2), 0)


def test_a_vector_environment_that_preprocesses_is_not_recorded_as_the_single_one(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Arcade-v0", Reusing, vector_entry_point=Arcade)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert Envs(EnvChoice(gym.make_vec(spec.id))).record is None
    assert Envs(EnvChoice(gym.make_vec("CartPole-v1", 2))).record.id == "CartPole-v1"
