"""Make a Hopper or HalfCheetah dataset from policies that others trained. README.md says where those are published.

python locomotion.py hopper-medium POLICIES built/hopper-medium.zarr
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import onnx
from onnx.numpy_helper import to_array

import offrl

ROWS = 200_000
SNAPSHOT_EVERY = 20  # iterations of TRPO

Behaviour = Callable[[np.ndarray], np.ndarray]


class Body(NamedTuple):
    env: str
    snapshots: str
    expert: str
    medium: int
    replay: range


BODIES = {
    "hopper": Body("Hopper-v5", "log_Hopper-v1_4.h5", "hopper_params.sampler.onnx", 20, range(0, 41, SNAPSHOT_EVERY)),
    "halfcheetah": Body(
        "HalfCheetah-v5",
        "log_HalfCheetah-v1_2.h5",
        "halfcheetah_params.sampler.onnx",
        500,
        range(20, 501, SNAPSHOT_EVERY),
    ),
}
KINDS = ("medium", "replay", "medium-expert")


def find(policies: Path, name: str) -> Path:
    found = next(policies.rglob(name), None)
    if found is None:
        raise SystemExit(f"There is no {name} under {policies}. datasets/README.md says where to get it.")
    return found


def snapshot(path: Path, iteration: int, rng: np.random.Generator) -> Behaviour:
    """Read a Gaussian policy of two tanh layers, as TRPO left it after so many iterations."""
    with h5py.File(path) as file:
        policy = file[f"snapshots/iter{iteration:07}/GaussianPolicy"]
        mean = policy["obsnorm/Standardizer/mean_1_D"][0]
        spread = np.sqrt(policy["obsnorm/Standardizer/meansq_1_D"][0] - mean**2) + 1e-6
        names = ("hidden/FeedforwardNet/layer_0", "hidden/FeedforwardNet/layer_2", "out")
        *hidden, last = [(policy[f"{name}/AffineLayer/W"][:], policy[f"{name}/AffineLayer/b"][0]) for name in names]
        std = np.exp(policy["logstdevs_1_Da"][0])

    def act(obs: np.ndarray) -> np.ndarray:
        features = (obs - mean) / spread
        for weight, bias in hidden:
            features = np.tanh(features @ weight + bias)
        return rng.normal(features @ last[0] + last[1], std).clip(-1, 1)

    return act


def expert(path: Path, rng: np.random.Generator) -> Behaviour:
    """Read a tanh-Gaussian policy of two ReLU layers from the arrays of an ONNX file."""
    arrays = {array.name: to_array(array) for array in onnx.load(path).graph.initializer}

    def layer(name: str, inputs: np.ndarray) -> np.ndarray:
        return arrays[f"{name}.weight"] @ inputs + arrays[f"{name}.bias"]

    def act(obs: np.ndarray) -> np.ndarray:
        features = layer("fc1", layer("fc0", obs.astype(np.float32)).clip(min=0)).clip(min=0)
        std = np.exp(layer("last_fc_log_std", features).clip(-5, 2))
        return np.tanh(rng.normal(layer("last_fc", features), std))

    return act


def behaviours(body: Body, kind: str, policies: Path) -> list[Behaviour]:
    """List the policies of a dataset, each of which makes an equal share of it."""
    rng = np.random.default_rng(0)
    iterations = body.replay if kind == "replay" else [body.medium]
    chosen = [snapshot(find(policies, body.snapshots), iteration, rng) for iteration in iterations]
    if kind == "medium-expert":
        chosen.append(expert(find(policies, body.expert), rng))
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=[f"{body}-{kind}" for body in BODIES for kind in KINDS])
    parser.add_argument("policies", type=Path, help="a folder that holds the policies' files, at any depth")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()

    body_name, _, kind = options.name.partition("-")
    body = BODIES[body_name]
    chosen = behaviours(body, kind, options.policies)
    shares = np.diff(np.linspace(0, ROWS, len(chosen) + 1).round()).astype(int)
    for i, (behaviour, rows) in enumerate(zip(chosen, shares, strict=True)):
        offrl.collect(body.env, options.out, rows, policy=behaviour, seed=i, append=i > 0, overwrite=i == 0)


if __name__ == "__main__":
    main()
