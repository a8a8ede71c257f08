"""`cql` with its defaults on the expert CartPole file that Stable-Baselines published.

python benchmarks/outside_data.py [path/to/expert_cartpole.npz]
"""

import sys
import tempfile

import numpy as np
from harness import SAMPLES, conclude, print_table

import offrl

TIME_LIMIT = 500


def load(path, store):
    """The file marks only where episodes start. One that lasts to the limit was cut off; a shorter one fell."""
    file = np.load(path)
    ends = np.append(np.flatnonzero(file["episode_starts"])[1:], len(file["obs"]))
    terminated, truncated = np.zeros((2, ends[-1]), bool)
    truncated[ends - 1] = np.diff(ends, prepend=0) == TIME_LIMIT
    terminated[ends - 1] = ~truncated[ends - 1]
    flags = {"terminated": terminated, "truncated": truncated}
    return offrl.from_arrays(store, obs=file["obs"], action=file["actions"], reward=file["rewards"], **flags)


if __name__ == "__main__":
    source = sys.argv[1] if len(sys.argv) > 1 else SAMPLES / "public/stable_baselines/expert_cartpole.npz"
    with tempfile.TemporaryDirectory() as folder:
        data, scores = load(source, f"{folder}/expert.zarr"), []
        for seed in range(5):
            run = offrl.train("cql", data=data, out=f"{folder}/{seed}", seed=seed, progress=False)
            scores.append(offrl.evaluate(run, env="CartPole-v1", episodes=100)["return_mean"])
    print_table(["Seed", *range(5)], [["Return", *(f"{score:.1f}" for score in scores)]])
    conclude({"at least 475": min(scores) >= 475})
