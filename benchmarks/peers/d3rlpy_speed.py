"""d3rlpy's side of speed.py: its sampling and updates, without the logging of `fit`. Its defaults are the papers'."""

import numpy as np
from d3rlpy import algos
from d3rlpy.dataset import Episode, InfiniteBuffer, ReplayBuffer
from d3rlpy.models import VectorEncoderFactory
from d3rlpy.preprocessing import StandardObservationScaler
from timing import seconds_a_call, serve


def update(algo, data, count, hidden, batch_size):
    rows = np.load(f"{data}.npz")
    obs, starts = rows["obs"], np.flatnonzero(rows["terminated"])[:-1] + 1
    parts = (np.split(column, starts) for column in (obs, rows["action"], rows["reward"][:, None]))
    buffer = ReplayBuffer(InfiniteBuffer(), episodes=[Episode(*part, True) for part in zip(*parts, strict=True)])

    config = {"td3bc": algos.TD3PlusBCConfig, "iql": algos.IQLConfig}[algo]
    encoders = {name: VectorEncoderFactory(hidden) for name in config.__dataclass_fields__ if "encoder" in name}
    scaler = StandardObservationScaler(obs.mean(0), obs.std(0))
    learner = config(batch_size=batch_size, observation_scaler=scaler, **encoders).create(device="cpu:0")
    learner.build_with_dataset(buffer)
    return seconds_a_call(lambda: learner.update(buffer.sample_transition_batch(batch_size)), count)


serve(globals())
