"""Scoring a run's policy in an environment."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from offrl.envs.make import EnvLike, Envs
from offrl.errors import notify, whole_number
from offrl.evaluation.video import able_to_render, check_video, filming
from offrl.files import PathLike, check_writable
from offrl.models.actor import Actor
from offrl.models.loading import load_model
from offrl.models.matching import check_match
from offrl.models.playing import play
from offrl.models.threads import Threads
from offrl.runs.run import Run, open_folder
from offrl.seeds import derive_seed


def evaluate(
    run: Run | PathLike,
    *,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    episodes: int = 20,
    checkpoint: str | int = "last",
    seed: int = 0,
    video: PathLike | None = None,
    overwrite: bool = False,
    **parts: Any,
) -> dict[str, Any]:
    """Play greedy episodes, from starts that no training run sees. `env` defaults to the run's.

    Returns `return_mean`, `return_std`, `length_mean`, each episode's return in `returns`, and `checkpoint`.
    `video` is a .gif or .mp4 to save the first episode in, and then is in the result too.
    `parts` are your own modules, as for `load_policy`.
    """
    check_writable(video)
    folder, episodes = open_folder(run), whole_number("episodes", episodes)
    if video is not None:
        check_video(video := Path(video), overwrite)
    plan, number = folder.record, folder.checkpoints.find(checkpoint)
    model = load_model(folder, number, parts)
    with Envs.chosen(env, env_args, plan.env, folder.address) as envs, Threads(1):
        check_match(plan.schema, folder.address, envs.schema(), envs.name, plan.inferred)
        seed = derive_seed(whole_number("seed", seed, 0), "evaluation")

        def remake() -> gym.Env:
            drawing = Envs.chosen(env, {**(env_args or {}), "render_mode": "rgb_array"}, plan.env, folder.address)
            return envs.enter_context(drawing).take(1)[0]

        scored, has_id = envs.take(1)[0], env is None or isinstance(env, str)
        filmed = able_to_render(scored, envs.name, remake if has_id else None) if video else scored
        returns, lengths = play(Actor(model, 1), scored, episodes, seed)
        if video:  # played again, because drawing may use up random numbers or change the physics
            with filming(filmed, envs.name, Path(video), overwrite) as camera:
                (shown,), _ = play(Actor(model, 1), camera, 1, seed)
            if not math.isclose(shown, returns[0], rel_tol=1e-6):
                notify(
                    f"The episode in {video} returned {shown:g}. From the same seed, undrawn, it was {returns[0]:g}."
                )
    return {
        "run": folder.address,
        "checkpoint": number,
        "episodes": episodes,
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        "length_mean": float(lengths.mean()),
        "returns": returns.tolist(),
    } | ({"video": str(video)} if video else {})
