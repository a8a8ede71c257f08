"""cpprb's and TorchRL's side of speed.py. cpprb's rows stay in memory, and its batches stay NumPy arrays."""

import tempfile

import numpy as np
from cpprb import PrioritizedReplayBuffer, ReplayBuffer
from tensordict import TensorDict
from timing import seconds_a_call, serve
from torchrl import data as torchrl_data


def columns(data):
    rows = np.load(f"{data}.npz")
    return {name: rows[name] for name in ("obs", "action", "reward", "next_obs", "terminated")}


def filled(kind, data):
    rows = columns(data)
    layout = {name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in rows.items()}
    buffer = kind(len(rows["reward"]), layout)
    buffer.add(**rows)
    return buffer


def cpprb(data, count, batch_size):
    buffer = filled(ReplayBuffer, data)
    return seconds_a_call(lambda: buffer.sample(batch_size), count)


def cpprb_prioritized(data, count, batch_size):
    buffer = filled(PrioritizedReplayBuffer, data)
    errors = np.random.default_rng(0).random(batch_size, np.float32)
    return seconds_a_call(lambda: buffer.update_priorities(buffer.sample(batch_size)["indexes"], errors), count)


def torchrl(data, count, batch_size):
    rows = columns(data)
    with tempfile.TemporaryDirectory() as folder:
        storage = torchrl_data.LazyMemmapStorage(len(rows["reward"]), scratch_dir=folder)
        buffer = torchrl_data.ReplayBuffer(storage=storage, batch_size=batch_size)
        buffer.extend(TensorDict(rows, [len(rows["reward"])]))
        return seconds_a_call(buffer.sample, count)


serve(globals())
