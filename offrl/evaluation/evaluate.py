"""Scoring a run's policy in an environment."""

from collections.abc import Mapping
from typing import Any

from offrl.envs.make import EnvLike, Envs
from offrl.errors import whole_number
from offrl.files import PathLike
from offrl.seeds import derive_seed
from offrl.training.actor import Actor
from offrl.training.checkpoints import Checkpoints
from offrl.training.matching import check_match
from offrl.training.playing import play
from offrl.training.run import Run, as_run, load_model, plan_of
from offrl.training.threads import Threads


def evaluate(
    run: Run | PathLike,
    *,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    episodes: int = 20,
    checkpoint: str | int = "last",
    seed: int = 0,
    **parts: Any,
) -> dict[str, Any]:
    """Play greedy episodes, from starts that no training run sees. `env` defaults to the run's.

    Returns `return_mean`, `return_std`, `length_mean`, each episode's return in `returns`, and `checkpoint`.
    `parts` are your own modules, as for `load_policy`.
    """
    run, episodes = as_run(run), whole_number("episodes", episodes)
    plan, number = plan_of(run), Checkpoints(run.path).find(checkpoint)
    model = load_model(run, number, parts)
    with Envs.chosen(env, env_args, plan.env, run.path) as envs, Threads(1):
        check_match(plan.schema, run.path, envs.schema(), envs.name, plan.inferred)
        seed = derive_seed(whole_number("seed", seed, 0), "evaluation")
        returns, lengths = play(Actor(model, 1), envs.take(1)[0], episodes, seed)
    return {
        "run": str(run.path),
        "checkpoint": number,
        "episodes": episodes,
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        "length_mean": float(lengths.mean()),
        "returns": returns.tolist(),
    }
