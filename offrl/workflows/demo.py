"""The demo does the main job in under a minute: it collects, trains offline, and fine-tunes online."""

import sys
from pathlib import Path
from typing import Any

from offrl.data.open import info
from offrl.errors import OffrlError
from offrl.evaluation.evaluate import evaluate
from offrl.files import PathLike
from offrl.runs.run import Run
from offrl.training.finetune import finetune
from offrl.training.train import train
from offrl.workflows.collect import collect

ENV = "CartPole-v1"
ROWS = 100_000  # of random data
UPDATES = 20_000  # offline
STEPS = 30_000  # online


def demo(
    out: PathLike = "offrl-demo", *, seed: int = 0, overwrite: bool = False, progress: bool = True
) -> dict[str, Any]:
    """Write `data.zarr`, the runs `offline` and `finetuned`, and `learning_curve.png` into the folder `out`.

    Return the mean return of the data and of both policies, which are scored on fresh episodes.
    """
    data_path = Path(out) / "data.zarr"
    offline_path = Path(out) / "offline"
    finetuned_path = Path(out) / "finetuned"
    picture_path = Path(out) / "learning_curve.png"
    for path in (data_path, offline_path, finetuned_path, picture_path):
        if path.exists() and not overwrite:
            raise OffrlError(f"{path} exists. Choose another --out, or pass --overwrite to replace it.")

    options: dict[str, Any] = {"seed": seed, "overwrite": overwrite, "progress": progress}
    _say(progress, f"1/3: collecting {ROWS:,} random steps of {ENV}.")
    data = collect(ENV, data_path, ROWS, num_envs=32, **options)
    _say(progress, "2/3: training offline. The loss grows as the values do, so watch eval_return.")
    offline = train("cql", data=data, updates=UPDATES, hidden=(64, 64), out=offline_path, **options)
    _say(progress, "3/3: fine-tuning online.")
    finetuned = finetune(offline, steps=STEPS, offline_fraction=0.25, train_every=8, out=finetuned_path, **options)

    returns = {
        "data_return": info(data)["return_mean"],
        "offline_return": evaluate(offline, seed=seed)["return_mean"],
        "finetuned_return": evaluate(finetuned, seed=seed)["return_mean"],
    }
    _draw_learning_curves(picture_path, returns["data_return"], offline, finetuned)
    return returns | {"picture": str(picture_path)}


def _say(progress: bool, message: str) -> None:
    if progress:
        print(message, file=sys.stderr)


def _draw_learning_curves(path: Path, data_return: float, offline: Run, finetuned: Run) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    panels = [
        (left, offline, "Offline, from random data", "updates"),
        (right, finetuned, "Fine-tuned online", "environment steps"),
    ]
    for axes, run, title, unit in panels:
        rows = run.metrics.dropna(subset="eval_return")
        axes.plot(rows["clock"], rows["eval_return"], marker="o", label="greedy policy")
        axes.axhline(data_return, color="grey", linestyle="--", label="the data")
        axes.set(title=title, xlabel=unit, ylim=(0, 525))  # a return is at most 500
        axes.locator_params(axis="x", nbins=5)
        axes.spines[["top", "right"]].set_visible(False)

    left.set_ylabel(f"return on {ENV}")
    right.legend(loc="center right", frameon=False)
    figure.savefig(path, dpi=130)
