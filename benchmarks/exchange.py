"""Exports as Minari's and d3rlpy's own readers see them, and Minari's writings as offrl sees them.

Every value is compared, with no tolerance.
"""

import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
from harness import conclude, print_table, run_peer

import offrl

ENVS = ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"]
WRITTEN_BY_MINARI = [  # spaces, format, episode lengths
    ("vector", "parquet", [3, 1, 9] * 4),
    ("vector", "arrow", [70_000, 5]),
    ("vector", "parquet", [70_000, 5]),
    *(("tuple", stored, [3, 1, 9]) for stored in ("hdf5", "arrow", "parquet")),
    *(("jpeg", stored, [3, 1, 9]) for stored in ("hdf5", "arrow", "parquet")),
]


def leaves(value):
    if isinstance(value, dict):
        return [leaf for key in sorted(value) for leaf in leaves(value[key])]
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, tuple) else [value]


def columns(data):
    return {f"{name}_{i}": leaf for name, value in data.transitions().items() for i, leaf in enumerate(leaves(value))}


def agree(ours, saved, skip_terminal_successors=False):
    with np.load(saved) as theirs:
        for name in theirs:
            rows = ~ours["terminated_0"] if skip_terminal_successors and name.startswith("next_") else slice(None)
            one, other = ours[name], theirs[name]
            if one.size != other.size or not np.array_equal(one[rows], other.reshape(one.shape)[rows]):
                return False
        return {"obs_0", "next_obs_0", "action_0", "reward_0", "terminated_0"} <= set(theirs)


def frames(path):
    obs = np.random.default_rng(0).integers(0, 256, (41, 40, 40, 3), np.uint8)
    steps = {"action": np.arange(40) % 3, "reward": np.ones(40), "terminated": np.arange(40) == 9}
    return offrl.from_arrays(path, obs=obs[:-1], next_obs=obs[1:], **steps)


def exported_to_minari(stores, folder):
    for name, data in stores.items():
        dataset, seen = f"offrl/{name.partition('-')[0]}-v0", folder / "seen.npz"
        offrl.convert(data, folder / "minari" / dataset, to="minari")
        said = run_peer("minari", "minari_exchange.py", root=folder / "minari", name=dataset, out=seen)
        is_described = said == {"env": offrl.info(data)["env"], "listed": True, "steps": len(data)}
        yield name, "offrl, as minari", "Minari", len(data), is_described and agree(columns(data), seen)


def exported_to_d3rlpy(stores, folder):
    cases = [*((name, "d3rlpy") for name in ENVS), ("Pendulum-v1", "d4rl")]
    jobs = [{"path": folder / f"{name}.{to}", "to": to, "out": folder / f"{name}.{to}.npz"} for name, to in cases]
    for (name, to), job in zip(cases, jobs, strict=True):
        offrl.convert(stores[name], job["path"], to=to)
    counts = run_peer("d3rlpy", "d3rlpy_exchange.py", jobs=jobs)
    for (name, to), job, count in zip(cases, jobs, counts, strict=True):
        ours = columns(stores[name])
        if to == "d4rl":  # MDPDataset takes no next observations, and so drops the last step of a cut-off episode
            ours = {key: values[~ours["truncated_0"]] for key, values in ours.items()}
        yield name, f"offrl, as {to}", "d3rlpy", count, agree(ours, job["out"], skip_terminal_successors=True)


def written_by_minari(folder):
    for index, (kind, stored, lengths) in enumerate(WRITTEN_BY_MINARI):
        name, seen, root = f"written-v{index}", folder / "seen.npz", folder / "minari"
        written = {"kind": kind, "data_format": stored, "lengths": lengths}
        run_peer("minari", "minari_exchange.py", root=root, name=name, out=seen, written=written)
        data = offrl.convert(root / name, folder / f"{name}.h5", progress=False)
        is_same = data.episodes["length"].tolist() == lengths and agree(columns(data), seen)
        yield f"{kind}, episodes of up to {max(lengths):,}", f"Minari, as {stored}", "offrl", len(data), is_same


def main():
    warnings.simplefilter("ignore", offrl.OffrlWarning)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["MINARI_DATASETS_PATH"] = str(folder / "minari")  # an export there takes its path for its id
        stores = {env: offrl.collect(env, folder / f"{env}.h5", steps=1050, seed=0, progress=False) for env in ENVS}
        stores["frames"] = frames(folder / "frames.h5")
        rows = [*exported_to_minari(stores, folder), *exported_to_d3rlpy(stores, folder), *written_by_minari(folder)]
    print_table(["data", "written by", "read by", "transitions", "equal"], rows)
    conclude({"each reader sees the values that were written": all(row[-1] for row in rows)})


if __name__ == "__main__":
    main()
