"""These commands train, resume and evaluate runs."""

import sys
from collections.abc import Callable
from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.options import EXIT_ERROR, EXIT_INTERRUPTED, number, table
from offrl.errors import in_words
from offrl.settings import as_typed

# Of train and sweep.
MODE_OPTIONS = [
    click.option("--updates", type=int, help="Offline gradient updates; 0 for the untrained policy. Default: 20000."),
    click.option("--epochs", type=float, help="Passes over the dataset, instead of --updates."),
    click.option("--steps", type=int, help="Environment steps online."),
    click.option("--mode", metavar="online|offline|offline-online", help="Default: follows from --data and --steps."),
    click.option("--preset/--no-preset", default=True, help="Online, start from settings tuned for the environment."),
]
# Of train, finetune and sweep.
SHARED_TRAINING_OPTIONS = [
    click.option("--data", metavar="DATA", help="The dataset to learn from."),
    options.env,
    options.env_args,
    options.wrapping,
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
# Of train and finetune, which write one run.
_TRAINING_OPTIONS = [
    click.option("--out", required=True, metavar="RUN", help="The run folder to write."),
    *SHARED_TRAINING_OPTIONS,
    click.option("--save-data", metavar="DATA", help="A new store for all that is experienced online."),
    options.overwrite,
]
# These are arguments of some training function, so --set refuses them even in a command that lacks them.
_NOT_SETTINGS = {"updates", "epochs", "mode", "checkpoint", "run", "preset", "callback"}


def _describe_run(run: dict[str, Any]) -> str:
    def at_best_checkpoint(score: float | None) -> str | None:
        return None if score is None else f"{number(score)} at checkpoint {run['best_checkpoint']}"

    return table(
        [
            ("run", run["run"]),
            ("trained", f"{run['algo']}, {run['mode']}, on the {run['engine']} engine"),
            ("updates", f"{run['updates']:,}"),
            ("steps", f"{run['steps']:,}" if run["steps"] else None),
            ("last return", None if run["eval_return"] is None else number(run["eval_return"])),
            ("last length", None if run["eval_length"] is None else number(run["eval_length"])),
            ("last success", None if run["eval_success"] is None else f"{run['eval_success']:.0%}"),
            ("best estimate", at_best_checkpoint(run["best_estimate"])),
            ("best return", at_best_checkpoint(run["best_return"])),
            *(("warning", in_words(warning)) for warning in run["warnings"]),
        ]
    )


def with_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a command's arguments with each `--set` among them, as the training functions take them."""
    settings = arguments.pop("settings")
    for name in settings:
        if name in arguments or name in _NOT_SETTINGS:
            raise offrl.OffrlError(f'"{name}" is not a setting. It has its own place in the command: see --help.')
    return arguments | settings


def _summary_once(folder: str, call: Callable[[], "offrl.Run"]) -> dict[str, Any]:
    """Train by `call`, and return the run's summary for printing.

    Of ranks that train together, rank 0 prints the result and the first to fail prints the error. The others exit here.
    """
    from offrl.training.distributed.rendezvous import is_echo, rendezvous

    try:
        with rendezvous(folder) as ranks:
            run = call()
    except BaseException as error:
        if is_echo(error):
            sys.exit(EXIT_INTERRUPTED if isinstance(error, KeyboardInterrupt) else EXIT_ERROR)
        raise
    if not ranks.leads:
        sys.exit(0)
    return run.summary()


@click.command(
    epilog=options.examples(
        "offrl train cql --data data.zarr --updates 20000 --out runs/a --set lr=3e-4",
        "offrl train my_learner:MyLearner --data data.zarr --out runs/mine",
    )
)
@click.argument("algo")
@options.together(MODE_OPTIONS)
@options.seed
@options.together(_TRAINING_OPTIONS)
@options.prints(_describe_run)
def train(**arguments: Any) -> dict[str, Any]:
    """Train ALGO offline on --data, online for --steps, or both in turn.

    ALGO is dqn or bcq for discrete actions; rebrac, td3bc, td3, sac, fql or flow for continuous ones; or cql, iql, bc
    or ppo for either. Name your own learner as module:Class or file.py:Class.
    """
    return _summary_once(arguments["out"], lambda: offrl.train(**with_settings(arguments)))


@click.command(
    epilog=options.examples(
        "offrl finetune runs/a --out runs/b --steps 20000",
        "offrl finetune runs/a --out runs/c --updates 5000 --data other.zarr",
    )
)
@click.argument("run")
@click.option("--updates", type=int, help="Offline gradient updates, before any --steps.")
@click.option("--steps", type=int, help="Environment steps online.")
@click.option(
    "--algo", metavar="NAME|module:Class", help="Default: the run's, or online ppo after bc. Your own must be named."
)
@options.checkpoint
@click.option("--seed", type=int, help="Default: the run's.")
@options.together(_TRAINING_OPTIONS)
@options.prints(_describe_run)
def finetune(**arguments: Any) -> dict[str, Any]:
    """Go on from RUN offline for --updates, online for --steps, or both. RUN is left as it is."""
    return _summary_once(arguments["out"], lambda: offrl.finetune(**with_settings(arguments)))


@click.command(
    epilog=options.examples("offrl resume runs/a", "offrl resume runs/mine --algo my_learner:MyLearner --device cpu")
)
@click.argument("run")
@options.algo
@options.env
@options.wrapping
@click.option("--data", metavar="DATA", help="Where the run's dataset is now, if it has moved.")
@click.option("--device", help="Move the run to cpu, cuda or cuda:N, which changes rounding. Default: the run's.")
@options.quiet
@options.prints(_describe_run)
def resume(**arguments: Any) -> dict[str, Any]:
    """Finish RUN, exactly as if it had never been stopped."""
    return _summary_once(arguments["run"], lambda: offrl.resume(**arguments))


def _describe_score(score: dict[str, Any]) -> str:
    spread = f"std {number(score['return_std'])}, {score['episodes']} episodes, checkpoint {score['checkpoint']}"
    text = f"return {number(score['return_mean'])} ({spread})"
    text += f"\nlength {number(score['length_mean'])}"
    if score["success_rate"] is not None:
        text += f"\nsuccess {score['success_rate']:.0%}"
    if "video" in score:
        text += f"\nvideo {score['video']}"
    return text


@click.command(epilog="Example: offrl evaluate runs/a --checkpoint best --episodes 100")
@click.argument("run")
@options.algo
@options.env
@options.env_args
@options.wrapping
@click.option("--episodes", type=int, default=20, show_default=True, help="Episodes to play.")
@options.checkpoint
@options.seed
@click.option("--video", metavar="FILE", help="Save the first episode as a .gif or .mp4.")
@options.overwrite
@options.prints(_describe_score)
def evaluate(**arguments: Any) -> dict[str, Any]:
    """Play the greedy policy of RUN and show its return, episode length and any success rate."""
    return offrl.evaluate(**arguments)


def _describe_settings(settings: dict[str, dict[str, Any]]) -> str:
    rows = []
    for name, entry in settings.items():
        meaning = entry["meaning"]
        if entry["choices"]:
            meaning += f" [{'|'.join(entry['choices'])}]"
        rows.append((name, as_typed(entry["default"]), meaning))
    return table(rows)


@click.command(epilog="Example: offrl settings dqn")
@click.argument("algo")
@options.prints(_describe_settings)
def settings(algo: str) -> dict[str, dict[str, Any]]:
    """List the settings of ALGO, a name or module:Class, with their defaults and meanings."""
    return offrl.list_settings(algo)


def _describe_demo(result: dict[str, Any]) -> str:
    return table(
        [
            ("random data", f"return {result['data_return']:.1f}"),
            ("offline policy", f"return {result['offline_return']:.1f}"),
            ("fine-tuned policy", f"return {result['finetuned_return']:.1f}"),
            ("learning curve", result["picture"]),
        ]
    )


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
