"""What each rank of test_torchrun.py runs, in the test's folder. It notes each case's outcome in RANK.json."""

import io
import json
import os
import signal
import warnings
import zlib
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch
from torch import distributed as dist
from torch import nn

import offrl
from offrl import files
from offrl.cli import main
from offrl.learners.bc import BC
from offrl.learners.dqn import DQN
from offrl.training.distributed import launcher
from offrl.training.distributed.rendezvous import rendezvous
from tests.toys import SMALL, Drift

RANK = int(os.environ.get("RANK", 0))
USUAL = SMALL | {"data": "discrete.h5", "updates": 8, "log_every": 4, "checkpoint_every": 0, "eval_every": 0}
CONTINUOUS = {"data": "continuous.h5"}
MATCHED = {  # against one process
    "dqn": {"algo": "dqn", "target": "sarsa", "sampler": "blocks", "target_interval": 3},
    "cql": {"algo": "cql", "sampler": "prioritized", "clip_grad_norm": 0.1},
    "bcq": {"algo": "bcq", "sampler": "uniform"},
    "td3": {"algo": "td3", **CONTINUOUS},
    "td3bc": {"algo": "td3bc", "holdout": 0.3, "eval_every": 4, **CONTINUOUS},
    "iql": {"algo": "iql", **CONTINUOUS},
    "bc": {"algo": "bc", "optimizer": torch.optim.SGD, "lr": 0.1},
    "stop_return": {"algo": "dqn", "env": Drift, "eval_every": 3, "stop_return": -1e9},
}
RESUMED = {"algo": "cql", "sampler": "prioritized", "checkpoint_every": 3}


def train(out, algo="dqn", **options):
    return offrl.train(algo, out=out, **USUAL | options)


def noisy_network():
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))


class Watched(DQN):
    seen, latest = [], None
    at_fifth = None  # a function to call in that update, on rank 1

    def update(self, batch, inputs, variant):
        Watched.seen.append(batch.index.tolist())
        Watched.latest = self
        if RANK == 1 and len(Watched.seen) == 5 and Watched.at_fifth:
            Watched.at_fifth()
        return super().update(batch, inputs, variant)


class Drifting(BC):
    def update(self, batch, inputs, variant):
        next(self.parameters()).detach().add_(batch.obs.mean())
        return super().update(batch, inputs, variant)


def watch(out, at_fifth=None, **options):
    Watched.seen, Watched.at_fifth = [], at_fifth
    torch.manual_seed(RANK)  # each rank makes another module
    train(out, Watched, network=noisy_network(), **options)
    state = b"".join(part.numpy().tobytes() for part in Watched.latest.state_dict().values())
    return {"rows": Watched.seen, "state": zlib.crc32(state)}


def followed(out, **options):
    rows = []
    return train(out, callback=rows.append, **options).summary() | {"callbacks": len(rows)}


def command(line):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            main(line.split())
        except SystemExit as ended:
            return {"status": ended.code, "out": out.getvalue(), "err": err.getvalue()}
    return {"status": 0, "out": out.getvalue(), "err": err.getvalue()}


def full_disk(row):
    raise OSError("No space left on device")


def unshared():
    with patch.object(files, "SECONDS_TO_APPEAR", 0.0), patch.object(launcher, "_mark", lambda out: [RANK]):
        train("unshared")


def only_on_rank_0():
    if RANK == 0:
        with patch.dict(os.environ, OFFRL_RANK_WAIT="0.2"):
            train("solo", engine="eager")
    dist.barrier()


def on_own_disks():
    """Rank 1 stands for another machine, by not finding the token and not writing."""
    with patch.object(files, "wait_until", lambda condition: RANK == 0), rendezvous("own-disk") as ranks:
        return ranks.size


def out_of_step():
    if RANK == 0:
        train("base", engine="eager")
    with patch.dict(os.environ, OFFRL_RANK_WAIT="0.2" if RANK == 0 else "60"):
        try:
            return train("meant-to-be-shared", engine="eager", overwrite=True).summary()
        finally:
            dist.barrier()


def cases():
    for name, options in MATCHED.items():
        yield name, lambda name=name, options=options: followed(name, **options)
    yield "watched", lambda: watch("watched", updates=7)
    yield (
        "signal",
        lambda: watch("signal", lambda: [signal.raise_signal(signal.SIGTERM) for _ in "12"], updates=7, log_every=5),
    )
    yield "signal resumed", lambda: offrl.resume("signal", algo=Watched, network=noisy_network()).summary()
    yield "begun alone", lambda: offrl.resume("begun-alone").summary()
    yield "batch", lambda: train("refused", batch_size=7)
    yield "settings", lambda: train("refused", lr=0.1 * (RANK + 1))
    yield "data", lambda: train("refused", data=["discrete.h5", "other.h5"][RANK])
    yield "missing data", lambda: train("refused", data=["discrete.h5", "missing.h5"][RANK])
    yield "tape", lambda: train("refused", engine="tape")
    yield "online", lambda: train("refused", env=Drift, steps=10)
    yield "finetune", lambda: offrl.finetune("dqn", out="refused", env=Drift, steps=10)
    yield "exists", lambda: train("dqn")
    yield "disk", lambda: train("disk", callback=full_disk)
    yield "update", lambda: watch("update", lambda: 1 / 0)
    yield "diverged", lambda: train("diverged", optimizer="sgd", lr=1e20)
    yield "drifting", lambda: train("drifting", Drifting)
    yield "unshared", unshared
    yield "command", lambda: command("train bc --data discrete.h5 --updates 2 --out dqn")
    yield "apart", lambda: train(f"apart-{RANK}", seed=RANK, engine="eager").summary()
    dist.init_process_group("gloo")
    yield "out of step", out_of_step
    yield "solo", only_on_rank_0
    yield "own group", lambda: followed("whole", **RESUMED)
    yield "own disks", on_own_disks
    yield "own group works", lambda: [dist.all_reduce(total := torch.ones(())), total.item()][1]


if __name__ == "__main__":
    outcomes = {}
    for name, case in cases():
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", offrl.OffrlWarning)
            try:
                outcomes[name] = {"result": case()}
            except (Exception, KeyboardInterrupt) as error:
                outcomes[name] = {"error": f"{type(error).__name__}: {error}"}
        outcomes[name]["notes"] = [str(note.message) for note in notes if note.category is offrl.OffrlWarning]
    Path(f"{RANK}.json").write_text(json.dumps(outcomes))
    train("killed", **RESUMED, callback=lambda row: os.kill(os.getpid(), signal.SIGKILL))
