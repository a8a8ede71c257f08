"""Minari's side of speed.py. Each figure is that of its better format."""

import os
import tempfile
import warnings
from functools import partial

import gymnasium as gym
import minari
import numpy as np
from timing import bytes_in, seconds_each, serve

FORMATS = ("hdf5", "arrow")


def record(folder, data_format, steps):
    os.environ["MINARI_DATASETS_PATH"] = root = tempfile.mkdtemp(dir=folder)
    env = minari.DataCollector(gym.make("CartPole-v1"), data_format=data_format)
    env.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=steps):
        if any(env.step(action)[2:4]):
            env.reset()
    env.create_dataset("cartpole/random-v0")
    env.close()
    return root


def collect(count):
    with tempfile.TemporaryDirectory() as folder:
        return min(seconds_each(partial(record, folder, data_format), count) for data_format in FORMATS)


def disk(count):
    with tempfile.TemporaryDirectory() as folder:
        return min(bytes_in(record(folder, data_format, count)) for data_format in FORMATS) / count


warnings.simplefilter("ignore")  # about authors and links that the metadata lacks
serve(globals())
