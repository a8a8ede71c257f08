"""The main job in under a minute: collect, train offline, fine-tune."""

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
ROWS, UPDATES, STEPS = 100_000, 20_000, 30_000


def demo(
    out: PathLike = "offrl-demo", *, seed: int = 0, overwrite: bool = False, progress: bool = True
) -> dict[str, Any]:
    """Write `data.zarr`, the runs `offline` and `finetuned`, and `learning_curve.png` into the folder `out`.

    Returns the mean return of the data and of both policies, which are scored on fresh episodes.
    """
    paths = [Path(out) / name for name in ("data.zarr", "offline", "finetuned", "learning_curve.png")]
    for path in paths:
        if path.exists() and not overwrite:
            raise OffrlError(f"{path} exists. Choose another --out, or pass --overwrite to replace it.")
    options: dict[str, Any] = {"seed": seed, "overwrite": overwrite, "progress": progress}
    data = collect(ENV, paths[0], ROWS, num_envs=32, **options)
    offline = train("cql", data=data, updates=UPDATES, hidden=(64, 64), out=paths[1], **options)
    finetuned = finetune(offline, steps=STEPS, offline_fraction=0.25, train_every=8, out=paths[2], **options)
    returns = {
        "data_return": info(data)["return_mean"],
        "offline_return": evaluate(offline, seed=seed)["return_mean"],
        "finetuned_return": evaluate(finetuned, seed=seed)["return_mean"],
    }
    _draw(paths[3], returns["data_return"], offline, finetuned)
    return returns | {"picture": str(paths[3])}


def _draw(path: Path, data_return: float, offline: Run, finetuned: Run) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = [(offline, "Offline, from random data", "updates"), (finetuned, "Fine-tuned online", "environment steps")]
    for axes, (run, title, unit) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        rows = run.metrics.dropna(subset="eval_return")
        axes.plot(rows["clock"], rows["eval_return"], marker="o", label="greedy policy")
        axes.axhline(data_return, color="grey", linestyle="--", label="the data")
        axes.set(title=title, xlabel=unit, ylim=(0, 525))
        axes.locator_params(axis="x", nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel(f"return on {ENV}")
    figure.axes[1].legend(loc="center right", frameon=False)
    figure.savefig(path, dpi=130)
