"""Offline DQN updates a second on one thread, beside Stable-Baselines3 on the same rows.

Both do the same update: max target, Huber loss, gradient norm clipped at 10, Adam, and a gamma of 0.9
(at 0.99 plain DQN diverges on this data, and offrl stops). offrl is timed over a whole call of `train`, with set-up,
sampling, logging and checkpoints; the peer only over its updates and sampling.
"""

import tempfile
import time
from statistics import median

import numpy as np
from harness import conclude, print_table, run_peer

import offrl

CASES = [((64, 64), 32, 15), ((128, 128), 64, 5), ((256, 256), 256, None)]  # hidden, batch, target
REPEATS = 3


def offrl_rate(data, out, updates, **settings):
    like_the_peer = {"target": "max", "loss": "huber", "clip_grad_norm": 10, "dueling": False, "lr_end_factor": 1}
    options = {"eval_every": 0, "threads": 1, "overwrite": True, "progress": False}
    started = time.perf_counter()
    offrl.train("dqn", data=data, out=out, updates=updates, **like_the_peer, **options, **settings)
    return updates / (time.perf_counter() - started)


if __name__ == "__main__":
    rows, targets = [], {}
    with tempfile.TemporaryDirectory() as folder:
        data = offrl.collect("CartPole-v1", f"{folder}/data.zarr", 100_000, num_envs=32, progress=False)
        np.savez(f"{folder}/rows.npz", **data.transitions())
        offrl_rate(data, f"{folder}/run", 100)  # imports and compiles
        for hidden, batch_size, target in CASES:
            shared = {"hidden": hidden, "batch_size": batch_size, "target_interval": 100, "gamma": 0.9}
            rates = [
                (
                    offrl_rate(data, f"{folder}/run", 100_000 * 32**2 // batch_size**2 + 1500, **shared),
                    offrl_rate(data, f"{folder}/run", 1500, engine="eager", **shared),
                    run_peer("sb3", "sb3_dqn_updates.py", rows=f"{folder}/rows.npz", updates=1500, **shared),
                )
                for _ in range(REPEATS)
            ]
            tape, eager, peer = map(median, zip(*rates, strict=True))
            name = f"{hidden[0]}x{hidden[1]}, batch {batch_size}"
            rows.append([name, f"{tape:,.0f}", f"{eager:,.0f}", f"{peer:,.0f}", f"{tape / peer:.1f}x"])
            targets |= {f"{target}x at {name}": tape / peer >= target} if target else {}
    print_table(["Network", "offrl", "offrl, `--engine eager`", "Stable-Baselines3", "Ratio"], rows)
    conclude(targets)
