"""Scores a run's policy in an environment."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from offrl.envs.choice import EnvChoice, EnvLike, Names
from offrl.envs.make import Envs
from offrl.errors import notify, whole_number
from offrl.evaluation.video import able_to_render, check_video, filming
from offrl.files import PathLike, check_writable
from offrl.models.acting.actor import Actor
from offrl.models.acting.playing import play
from offrl.models.loading import load_model
from offrl.models.matching import check_match
from offrl.models.threads import Threads
from offrl.runs.run import Run, open_folder
from offrl.seeds import derive_seed


def evaluate(
    run: Run | PathLike,
    *,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Names | None = None,
    obs_keys: Names | None = None,
    episodes: int = 20,
    checkpoint: str | int = "last",
    seed: int = 0,
    video: PathLike | None = None,
    overwrite: bool = False,
    **parts: Any,
) -> dict[str, Any]:
    """Play greedy episodes, from starts that no training run sees. `env` defaults to the run's.

    Return `return_mean`, `return_std`, `length_mean`, each episode's return in `returns`, and `checkpoint`.
    `success_rate` is None unless `info` has `is_success`, which counts at an episode's last step, or `success`, at any.
    `video` is a .gif or .mp4 to save the first episode in, and then is in the result too.
    The run's `obs_keys` apply by themselves. Its `wrappers` must be named again, or be `[]` to play without them.
    `parts` are your own modules and `algo`, as for `load_policy`.
    """
    check_writable(video)
    choice = EnvChoice.of(env, env_args, wrappers, obs_keys)
    folder = open_folder(run)
    record = folder.record
    episodes = whole_number("episodes", episodes)
    video_path = None if video is None else Path(video)
    if video_path:
        check_video(video_path, overwrite)
    number = folder.checkpoints.find(checkpoint)
    model = load_model(folder, number, parts)

    with Envs.chosen(choice, record.env, folder.address) as envs, Threads(1):
        check_match(record.schema, folder.address, envs.schema, envs.name, record.inferred)
        seed = derive_seed(whole_number("seed", seed, 0), "evaluation")

        def remake_to_render() -> gym.Env:
            drawing = replace(choice, args=choice.args | {"render_mode": "rgb_array"})
            rendering = envs.enter_context(Envs.chosen(drawing, record.env, folder.address))
            return rendering.take(1)[0]

        scored_env = envs.take(1)[0]
        if video_path:
            has_id = env is None or isinstance(env, str)
            filmed_env = able_to_render(scored_env, envs.name, remake_to_render if has_id else None)
        returns, lengths, success_rate = play(Actor(model, 1), scored_env, episodes, seed)

        if video_path:  # played again, because drawing may use up random numbers or change the physics
            with filming(filmed_env, envs.name, video_path, overwrite) as camera:
                (shown,) = play(Actor(model, 1), camera, 1, seed).returns
            if not math.isclose(shown, returns[0], rel_tol=1e-6):
                notify(
                    f"The episode in {video_path} returned {shown:g}. "
                    f"From the same seed, undrawn, it was {returns[0]:g}."
                )

    result = {
        "run": folder.address,
        "checkpoint": number,
        "episodes": episodes,
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        "length_mean": float(lengths.mean()),
        "success_rate": success_rate,
        "returns": returns.tolist(),
    }
    if video_path:
        result["video"] = str(video_path)
    return result
