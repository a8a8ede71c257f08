"""Do the defaults hold away from the usual tasks: in other units, with two ways to act, on a robot arm's play?

    pip install -e ".[benchmarks]"
    python benchmarks/robustness.py [units] [obstacle] [cube] [--workers N]

`cube` takes about two CPU hours. Results are kept in benchmarks/out/; delete that to start afresh.
"""

import tempfile
import time
from statistics import mean

import gymnasium as gym
import numpy as np
from harness import ROOT, print_table, run_tables
from learning_jobs import QUIET, dataset
from worlds import GAMMA, Inventory

import offrl

SEEDS = range(3)
UNITS = [(1.0, 1.0, 0.0), (1e-6, 1e3, 1.7e9), (1e6, 1e-6, 0.0)]  # of rewards; of features, and their offset
FEATURES = ["usual_sales", "stock", "on_order", "forecast"]
CUBE_UPDATES = 120_000


def value_in_units(reward_unit, feature_unit, offset, seed):
    """Train `cql` on the inventory log in these units, and return its true value in the world's own."""
    world = Inventory()

    def in_units(rows):
        return rows.assign(**{name: rows[name] * feature_unit + offset for name in FEATURES})

    log = in_units(world.log(0))
    log["reward"] *= reward_unit
    with tempfile.TemporaryDirectory() as folder:
        data = offrl.convert(log, f"{folder}/log.h5", **world.options(), progress=False)
        run = offrl.train("cql", data=data, out=f"{folder}/run", gamma=GAMMA, seed=seed, **QUIET)
        return world.value(lambda rows: offrl.predict(run, in_units(rows))["action"])


def units(submit):
    runs = {case: [submit(value_in_units, *case, seed) for seed in SEEDS] for case in UNITS}
    yield
    values = {case: [run.result() for run in group] for case, group in runs.items()}
    rows = [[*(f"{unit:g}" for unit in case), ", ".join(f"{v:.1f}" for v in found)] for case, found in values.items()]
    print_table(["Rewards times", "Features times", "Plus", "Value (seeds)"], rows)
    world = Inventory()
    print(f"The logging policy is worth {world.value(None):.1f}, and a good rule {world.value(world.rule):.1f}.\n")
    seed_noise = max(np.ptp(found) for found in values.values())
    yield {"units change the value by less than seeds do": np.ptp([*map(mean, values.values())]) <= seed_noise}


class Obstacle(gym.Env):
    """A car drives up a road at a fixed speed, and can only steer. It must pass a block, and return to the middle."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.across = self.np_random.uniform(-0.1, 0.1)
        self.along = 0
        return np.float32([self.across, self.along]), {}

    def step(self, action):
        self.across += 0.25 * action.item()
        self.along += 1
        has_hit = 7 <= self.along <= 12 and abs(self.across) < 0.3
        is_over = has_hit or self.along == 20
        has_arrived = is_over and not has_hit and abs(self.across) < 0.15
        return np.float32([self.across, self.along]), float(has_arrived), is_over, False, {}


class Demonstrator:
    """Drives up to the block, and swerves to a side that it picks by a coin."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, obs):
        across, along = obs
        if along == 0:
            self.side = self.rng.choice([-1, 1])
        lane = across if along < 5 else 0.55 * self.side if along < 12 else 0
        return np.float32([np.clip(4 * (lane - across), -0.95, 0.95) + self.rng.uniform(-0.05, 0.05)])


def passing(algo, seed):
    with tempfile.TemporaryDirectory() as folder:
        data = offrl.collect(Obstacle, f"{folder}/shown.h5", 5000, policy=Demonstrator(), progress=False)
        run = offrl.train(algo, data=data, out=f"{folder}/run", hidden=[128, 128], updates=10_000, seed=seed, **QUIET)
        return offrl.evaluate(run, env=Obstacle, episodes=200)["return_mean"]


def obstacle(submit):
    runs = {algo: [submit(passing, algo, seed) for seed in SEEDS] for algo in ("flow", "bc")}
    yield
    shares = {algo: [run.result() for run in group] for algo, group in runs.items()}
    print_table(["Learner", "Success"], [[a, ", ".join(f"{s:.0%}" for s in found)] for a, found in shares.items()])
    yield {"flow passes the obstacle 90% of the time": mean(shares["flow"]) >= 0.9}


def cube_success(seed):
    data = ROOT / "datasets" / "built" / "cube-single-play.zarr"
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        run = offrl.train("fql", data=data, out=f"{folder}/run", chunk=5, updates=CUBE_UPDATES, seed=seed, **QUIET)
        minutes = (time.process_time() - started) / 60
        played = offrl.evaluate(run, env="ogbench:cube-single-singletask-v0", episodes=50)
    return {"minutes": minutes, "success": played["success_rate"]}


def cube(submit):
    dataset("cube-single-play")
    run = submit(cube_success, 0)
    yield
    found = run.result()
    print_table(["CPU minutes", "Success"], [[f"{found['minutes']:.0f}", f"{found['success']:.0%}"]])
    yield {"fql solves cube-single 80% of the time in a CPU hour": found["success"] >= 0.8 and found["minutes"] <= 60}


if __name__ == "__main__":
    run_tables(__doc__, [units, obstacle, cube])
