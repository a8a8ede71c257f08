import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from offrl import OffrlError
from offrl.envs.steppers import SerialStepper, VectorStepper
from tests.counting import Counting


def advance(stepper):
    step = stepper.step({"action": np.zeros(stepper.lanes, int)})
    stepper.restart()
    return step


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_fresh_marks_exactly_the_first_observation_of_each_episode(mode):
    makers = [lambda: Counting(1), lambda: Counting(3)]
    if mode:
        stepper = VectorStepper(VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode)), seed=0)
        SyncVectorEnv(makers)  # instances share their metadata, so this must not change the first one's mode
    else:
        stepper = SerialStepper([make() for make in makers], seed=0)
    for _ in range(9):
        assert stepper.fresh.tolist() == (stepper.state["obs"][:, 2] == 0).tolist()
        step = advance(stepper)
        assert ((step["next_obs"] - step["obs"])[:, 2] == 1).tolist() == step["valid"].tolist()


def test_a_vector_environment_that_resets_every_lane_is_refused():
    class Heedless(VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

    env = Heedless(SyncVectorEnv([lambda: Counting(1), Counting], autoreset_mode=AutoresetMode.DISABLED))
    with pytest.raises(OffrlError, match="ignores reset_mask"):
        advance(VectorStepper(env, seed=0))
