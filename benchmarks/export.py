"""Export every learner with every kind of observation and action, and compare the files with `Policy.act`.

`export` checks each file itself. This loads the published files afresh and tries them on the dataset's own rows.
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from harness import conclude, print_table

import offrl
from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.learners.registry import ALGORITHMS
from offrl.replay.windows import delivered_dtype

ROWS = 200
VECTOR, IMAGE = Box(-50, 150, (5,)), Box(0, 255, (16, 16, 3), np.uint8)
NESTED = Dict(
    picture=Box(0, 1, (2, 8, 8), bool),
    ids=Tuple([Discrete(4, start=2), MultiDiscrete([3, 2]), MultiBinary(3)]),
    level=Box(0, 9, (), np.float64),
    counts=Box(0, 99, (2, 2), np.int32),
)
OBSERVATIONS = {  # with the frames to stack
    "vector": (VECTOR, 1),
    "id": (Discrete(6, start=-1), 1),
    "image": (IMAGE, 1),
    "nested": (NESTED, 1),
    "stacked": (Dict(image=IMAGE, nested=NESTED, vector=VECTOR), 3),
}
ACTIONS = {
    "discrete": Discrete(4, start=3),
    "continuous": Box(np.float32([0, 300]), np.float32([100, 500])),
    "unbounded": Box(np.array([[-np.inf, 0, -2]]), np.array([[np.inf, np.inf, 6]]), dtype=np.float64),
}
LEARNERS = {name: (name, {}) for name in ALGORITHMS} | {"dueling": ("dqn", {"dueling": True})}


class Noise(gym.Env):
    def __init__(self, observation_space, action_space, masked):
        self.observation_space, self.action_space, self.masked = observation_space, action_space, masked
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), self.info()

    def step(self, action):
        ends = self.np_random.random() < 0.1
        return self.observation_space.sample(), self.np_random.normal(), ends, False, self.info()

    def info(self):
        return {"action_mask": self.np_random.permutation(np.int8([1, 1, 0, 0]))} if self.masked else {}


def compare(learner, observation, action, folder):
    """The share of rows with another discrete action, or the largest error in a continuous one, for each format."""
    (algo, settings), (space, frames) = LEARNERS[learner], OBSERVATIONS[observation]
    masked = action == "discrete" and observation in ("nested", "stacked")
    env = partial(Noise, space, ACTIONS[action], masked)
    settings = settings | {"hidden": (32, 32), "frame_stack": frames, "normalize_obs": True, "eval_every": 0}
    data = offrl.collect(env, folder / "data.h5", steps=ROWS, progress=False)
    if algo == "ppo":
        settings |= {"env": env, "steps": 32, "num_envs": 1, "rollout_steps": 32}
    else:
        settings |= {"data": data, "updates": 3}
    run = offrl.train(algo, out=folder / "run", engine="eager", threads=1, progress=False, batch_size=16, **settings)
    result = offrl.export(run, folder / "policy")

    rows = data.transitions(0, ROWS)
    state = spaces.flatten(space, rows["obs"], "obs")
    if frames > 1:
        state = {name: np.stack([np.roll(part, lag, 0) for lag in range(frames)], 1) for name, part in state.items()}
    mask = rows["action_mask"] if masked else None
    expected = offrl.load_policy(run).act(spaces.unflatten(space, state, "obs"), mask)
    leaves = Schema(space, ACTIONS[action], masked).observed()
    inputs = [(state | {"action_mask": mask})[name].astype(delivered_dtype(name, leaves[name])) for name in leaves]
    session = onnxruntime.InferenceSession(folder / "policy/policy.onnx")
    found = [
        session.run(None, {entry["name"]: part for entry, part in zip(result["inputs"], inputs, strict=True)})[0],
        torch.export.load(folder / "policy/policy.pt2").module()(*map(torch.tensor, inputs))[0].numpy(),
    ]
    if action == "discrete":
        return [float((part != expected).mean()) for part in found]
    return [float(np.abs(part - expected).max() / max(np.abs(expected).max(), 1)) for part in found]


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    table, worst = [], {"discrete": 0.0, "continuous": 0.0}
    for learner, (algo, _) in LEARNERS.items():
        for action in [name for name in ACTIONS if name in ALGORITHMS[algo].learner.ACTIONS]:
            errors = []
            for observation in OBSERVATIONS:
                print(learner, action, observation, file=sys.stderr)
                with tempfile.TemporaryDirectory() as folder:
                    errors.append(compare(learner, observation, action, Path(folder)))
            kind = "discrete" if action == "discrete" else "continuous"
            worst[kind] = max(worst[kind], np.max(errors))
            table.append([learner, action, len(errors), *(f"{error:.1g}" for error in np.max(errors, axis=0))])
    print_table(["Learner", "Actions", "Kinds of observation", "ONNX", "torch.export"], table)
    conclude(
        {
            "every discrete action is the same": worst["discrete"] == 0,
            "continuous actions are within 1e-5 of their size": worst["continuous"] < 1e-5,
        }
    )


if __name__ == "__main__":
    main()
