"""The single runs behind improve.py. Each returns plain values that can be kept."""

import os
import runpy
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import worlds
from harness import ROOT, SAMPLES
from learning_jobs import dataset
from sklearn.ensemble import HistGradientBoostingRegressor
from worlds import GAMMA

import offrl
from offrl.workflows.improve import verdict

FQI_ROUNDS = 20  # gamma to this power is 0.12
FQI_LEVELS = 9  # of a continuous action
SNAPSHOTS = {"hopper": (0, 20, 40, 60, 100, 200), "halfcheetah": (20, 60, 100, 200, 300, 500)}
SNAPSHOT_GAMMA = 0.99


class GivenWorld:
    """One of the two worlds that lie beside the samples, made to look like a `World`."""

    def __init__(self, name, **flaws):
        self._parts = runpy.run_path(SAMPLES.parent / "worlds" / f"{name}.py")
        self._flaws = flaws
        self.rule = self._parts["expert"]

    def log(self, seed):
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            self._parts["write_log"](file.name, seed=seed, **self._flaws)
            return pd.read_csv(file.name)

    def options(self):
        words = self._parts["CONVERT"].split()
        return {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}

    def value(self, policy):
        return self._parts["true_value"](policy or self._parts["logger"](), GAMMA, **self._flaws)[0]


WORLDS = {
    "retention": partial(GivenWorld, "retention"),
    "thermostat": partial(GivenWorld, "thermostat"),
    "inventory": worlds.Inventory,
    "feeding": worlds.Feeding,
    "banner": worlds.Banner,
}


@cache
def world_and_values(name):
    """Return the world called `NAME` or `NAME+VARIANT`, and the values of its logger and its good rule."""
    base, *variants = name.split("+")
    world = WORLDS[base](**dict.fromkeys(variants, True))
    return world, world.value(None), world.value(world.rule)


def improved(name, seed):
    warnings.simplefilter("ignore", offrl.OffrlWarning)
    world, logged, good = world_and_values(name)
    with tempfile.TemporaryDirectory() as folder:
        world.log(seed).to_csv(f"{folder}/log.csv", index=False)
        began = time.perf_counter()
        found = offrl.improve(f"{folder}/log.csv", out=f"{folder}/out", workers=1, progress=False, **world.options())
        seconds = time.perf_counter() - began
        policy = offrl.load_policy(found["run"])
    true_lift = 0.0 if "placebo" in name else world.value(lambda rows: policy.act(rows).reshape(-1)) - logged
    return {key: found[key] for key in ("verdict", "lift", "lift_low", "lift_high", "estimator", "estimators")} | {
        "warnings": [warning["code"] for warning in found["warnings"]],
        "picked": Path(found["run"]).name,
        "true_lift": float(true_lift),
        "true_logged": float(logged),
        "share": float(true_lift and true_lift / (good - logged)),
        "seconds": seconds,
    }


def boosted_fqi(name, seed):
    """Return the share of the gain that fitted Q iteration finds with scikit-learn's boosted trees, from all rows."""
    world, logged, good = world_and_values(name)
    roles = {role: role for role in ("action", "reward", "terminated", "propensity")} | world.options()
    rows = world.log(seed).sort_values([roles["episode"], roles["order"]], ignore_index=True)
    names = [column for column in rows if column not in roles.values()]
    labels = {column: pd.Index(rows[column].unique()) for column in names if rows[column].dtype.kind == "O"}

    def matrix(frame):
        columns = [labels[name].get_indexer(frame[name]) if name in labels else frame[name] for name in names]
        return np.column_stack(columns).astype(float)

    states = matrix(rows)
    taken, options, decode = fqi_actions(states, rows[roles["action"]].to_numpy())
    rewards = rows[roles["reward"]].to_numpy()
    ended = rows[roles["terminated"]].to_numpy() if roles["terminated"] in rows else np.zeros(len(rows), bool)
    usable = ended | (rows[roles["episode"]] == rows[roles["episode"]].shift(-1)).to_numpy()
    targets = rewards
    for _ in range(1 if ended.all() else FQI_ROUNDS):
        model = HistGradientBoostingRegressor(random_state=0).fit(np.c_[states, taken][usable], targets[usable])
        targets = rewards + GAMMA * ~ended * np.roll(greedy(model, states, options(states))[1], -1)

    def policy(frame):
        met = matrix(frame)
        return decode(greedy(model, met, options(met))[0])

    return float((world.value(policy) - logged) / (good - logged))


def fqi_actions(states, logged):
    """Return the `logged` actions as numbers, a function from states to those to try there, and one to turn them back.

    Continuous actions are tried only near the logging policy's, as trees promise the most where they saw nothing.
    """
    if logged.dtype.kind != "f":
        labels, numbers = np.unique(logged, return_inverse=True)
        return numbers, lambda rows: np.tile(np.arange(len(labels))[:, None], len(rows)), labels.take
    usual = HistGradientBoostingRegressor(random_state=0).fit(states, logged)
    offsets = np.linspace(-2, 2, FQI_LEVELS)[:, None] * np.std(logged - usual.predict(states))
    return logged, lambda rows: (usual.predict(rows) + offsets).clip(logged.min(), logged.max()), np.asarray


def greedy(model, states, options):
    """Return the best of each state's `options`, of shape (options, states), and its value."""
    values = np.stack([model.predict(np.c_[states, option]) for option in options])
    return options[values.argmax(axis=0), np.arange(len(states))], values.max(axis=0)


class Mean:
    """Stands in for a generator, so that a Gaussian policy takes its mean action."""

    def normal(self, mean, _):
        return mean


def snapshot_estimates(body):
    """Estimate TRPO's snapshots from the replay data, and play each to see its discounted return."""
    recipe = runpy.run_path(ROOT / "datasets" / "locomotion.py")
    about = recipe["BODIES"][body]
    path = recipe["find"](Path(os.environ.get("POLICIES", SAMPLES / "public" / "locomotion_policies")), about.snapshots)
    policies = {str(number): recipe["snapshot"](path, number, Mean()) for number in SNAPSHOTS[body]}
    rules = [as_rule(name, policy) for name, policy in policies.items()]
    result = offrl.estimate(rules, dataset(f"{body}-replay"), gamma=SNAPSHOT_GAMMA, refits=3, progress=False)

    found = []
    for entry in result["estimates"]:
        has_obstacles = bool(verdict.obstacles(entry, entry["cautions"], accepted=()))
        judged = {"verdict": verdict.decide(entry, result["logged"]["value"], has_obstacles)}
        truths = {"truth": played(policies[entry["run"]], about.env), "true_logged": result["behaviour"]["value"]}
        found.append(entry | judged | truths)
    return found


def as_rule(name, policy):
    def rule(rows):
        return policy(rows.to_numpy())

    rule.__name__ = name
    return rule


def played(policy, env_id, episodes=10):
    env = gym.make(env_id)
    total = 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        for step in range(env.spec.max_episode_steps):
            obs, reward, terminated, _, _ = env.step(policy(obs))
            total += SNAPSHOT_GAMMA**step * reward
            if terminated:
                break
    return float(total / episodes)
