"""Commands about training runs."""

import sys
from collections.abc import Callable
from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.options import number, table

SHARED_TRAINING_OPTIONS = [
    click.option("--data", metavar="DATA", help="The dataset to learn from."),
    options.env,
    options.env_args,
    click.option("--offline-fraction", type=float, help="Share of an online batch from the dataset. Default: 0.5."),
    click.option("--set", "settings", multiple=True, metavar="K=V", callback=options.pairs, help="See offrl settings."),
    click.option("--config", metavar="FILE", help="A TOML file of settings, which --set overrides."),
    click.option("--device", default="cpu", show_default=True, help="cpu, cuda, cuda:N, or auto to choose by size."),
    click.option(
        "--engine", default="auto", show_default=True, metavar="auto|eager|tape|cuda-graph", help="What runs updates."
    ),
    click.option("--threads", type=int, help="Default: 1; 2 for large networks; every core for images."),
    options.quiet,
]
_TRAINING_OPTIONS = [
    click.option("--out", required=True, metavar="RUN", help="The run folder to write."),
    *SHARED_TRAINING_OPTIONS,
    click.option("--save-data", metavar="DATA", help="A new store for all that is experienced online."),
    options.overwrite,
]


def _describe_run(run: dict[str, Any]) -> str:
    last, best, estimate = run["eval_return"], run["best_return"], run["best_estimate"]
    return table(
        [
            ("run", run["run"]),
            ("trained", f"{run['algo']}, {run['mode']}, on the {run['engine']} engine"),
            ("updates", f"{run['updates']:,}"),
            ("steps", f"{run['steps']:,}" if run["steps"] else None),
            ("last return", None if last is None else number(last)),
            (
                "best estimate",
                None if estimate is None else f"{number(estimate)} at checkpoint {run['best_checkpoint']}",
            ),
            ("best return", None if best is None else f"{number(best)} at checkpoint {run['best_checkpoint']}"),
        ]
    )


def with_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    settings = arguments.pop("settings")
    for name in settings.keys() & {*arguments, "updates", "epochs", "mode", "checkpoint", "run", "preset", "callback"}:
        raise offrl.OffrlError(f'"{name}" is not a setting. It has its own place in the command: see --help.')
    return arguments | settings


def _summary_once(folder: str, call: Callable[[], "offrl.Run"]) -> dict[str, Any]:
    """Of ranks that train together, rank 0 prints the result, and the first to fail prints the error."""
    from offrl.training.distributed.rendezvous import is_echo, rendezvous

    try:
        with rendezvous(folder) as ranks:
            run = call()
    except BaseException as error:
        if is_echo(error):
            sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
        raise
    if not ranks.leads:
        sys.exit(0)
    return run.summary()


@click.command(epilog="Example: offrl train cql --data data.zarr --updates 20000 --out runs/a --set lr=3e-4")
@click.argument("algo")
@click.option("--updates", type=int, help="Offline gradient updates. Default: 20000.")
@click.option("--epochs", type=float, help="Passes over the dataset, instead of --updates.")
@click.option("--steps", type=int, help="Environment steps online.")
@click.option("--mode", metavar="online|offline|offline-online", help="Default: follows from --data and --steps.")
@click.option("--preset/--no-preset", default=True, help="Online, start from settings tuned for the environment.")
@options.seed
@options.together(_TRAINING_OPTIONS)
@options.prints(_describe_run)
def train(**arguments: Any) -> dict[str, Any]:
    """Train ALGO offline on --data, online for --steps, or both in turn.

    ALGO is dqn, cql or bcq for discrete actions, td3 or td3bc for continuous ones, or iql, bc or ppo for either.
    """
    return _summary_once(arguments["out"], lambda: offrl.train(**with_settings(arguments)))


@click.command(epilog="Example: offrl finetune runs/a --out runs/b --steps 20000")
@click.argument("run")
@click.option("--steps", type=int, required=True, help="Environment steps.")
@click.option("--algo", help="Default: the run's, or ppo after bc.")
@options.checkpoint
@click.option("--seed", type=int, help="Default: the run's.")
@options.together(_TRAINING_OPTIONS)
@options.prints(_describe_run)
def finetune(**arguments: Any) -> dict[str, Any]:
    """Go on online from RUN, which is left as it is."""
    return _summary_once(arguments["out"], lambda: offrl.finetune(**with_settings(arguments)))


@click.command(epilog="Example: offrl resume runs/a")
@click.argument("run")
@options.env
@click.option("--data", metavar="DATA", help="Where the run's dataset is now, if it has moved.")
@options.quiet
@options.prints(_describe_run)
def resume(**arguments: Any) -> dict[str, Any]:
    """Finish RUN, exactly as if it had never been stopped."""
    return _summary_once(arguments["run"], lambda: offrl.resume(**arguments))


def _describe_score(score: dict[str, Any]) -> str:
    spread = f"std {number(score['return_std'])}, {score['episodes']} episodes, checkpoint {score['checkpoint']}"
    video = f"\nvideo {score['video']}" if "video" in score else ""
    return f"return {number(score['return_mean'])} ({spread}){video}"


@click.command(epilog="Example: offrl evaluate runs/a --checkpoint best --episodes 100")
@click.argument("run")
@options.env
@options.env_args
@click.option("--episodes", type=int, default=20, show_default=True, help="Episodes to play.")
@options.checkpoint
@options.seed
@click.option("--video", metavar="FILE", help="Save the first episode as a .gif or .mp4.")
@options.overwrite
@options.prints(_describe_score)
def evaluate(**arguments: Any) -> dict[str, Any]:
    """Play the greedy policy of RUN and show its return."""
    return offrl.evaluate(**arguments)


def _describe_settings(settings: dict[str, dict[str, Any]]) -> str:
    def show(value: Any) -> str:
        return (
            ",".join(map(str, value)) if isinstance(value, tuple) else "auto" if value is None else str(value).lower()
        )

    return table(
        (name, show(entry["default"]), entry["meaning"] + (f" [{'|'.join(entry['choices'])}]" * bool(entry["choices"])))
        for name, entry in settings.items()
    )


@click.command(epilog="Example: offrl settings dqn")
@click.argument("algo")
@options.prints(_describe_settings)
def settings(algo: str) -> dict[str, dict[str, Any]]:
    """List the settings of ALGO, with their defaults and meanings."""
    return offrl.list_settings(algo)


def _describe_demo(result: dict[str, Any]) -> str:
    returns = [
        ("random data", "data_return"),
        ("offline policy", "offline_return"),
        ("fine-tuned policy", "finetuned_return"),
    ]
    rows = [(label, f"return {result[key]:.1f}") for label, key in returns]
    return table([*rows, ("learning curve", result["picture"])])


@click.command(epilog="Example: offrl demo --out demo")
@click.option("--out", default="offrl-demo", show_default=True, metavar="DIR", help="The folder to write into.")
@options.seed
@options.overwrite
@options.quiet
@options.prints(_describe_demo)
def demo(**arguments: Any) -> dict[str, Any]:
    """Collect random CartPole data, train offline, and fine-tune online."""
    return offrl.demo(**arguments)


COMMANDS = [train, finetune, resume, evaluate, settings, demo]
