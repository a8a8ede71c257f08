"""DQN online, offline and offline-to-online on CartPole, with and without next-action shuffling.

python benchmarks/modes.py [--workers N]    draws docs/modes.png
"""

import tempfile

import numpy as np
from harness import ROOT, print_table, run_tables
from learning_jobs import QUIET
from matplotlib.figure import Figure

import offrl

SEEDS = range(5)
ENV = "CartPole-v1"
ROWS = 50_000
BUDGETS = {"online": {"steps": 20_000}, "offline": {"updates": 20_000}}
BUDGETS["offline-online"] = {"updates": 10_000, "steps": 10_000}
SAMPLERS = {"shuffle": "#0072b2", "sequential": "#d55e00"}
EVERY = 2000


def mode_curve(mode, sampler, seed):
    """Return the evaluations of one run, from its start."""
    settings = {"sampler": sampler, "n_step": 3, "hidden": [64, 64], "eval_every": EVERY, "seed": seed, "preset": False}
    with tempfile.TemporaryDirectory() as folder:
        data = None if mode == "online" else offrl.collect(ENV, f"{folder}/random.h5", ROWS, progress=False)
        run = offrl.train("dqn", data=data, env=ENV, out=f"{folder}/run", **BUDGETS[mode], **settings, **QUIET)
        return run.metrics["eval_return"].dropna().tolist()


def draw(curves):
    figure = Figure((9, 2.8), layout="constrained")
    panels = dict(zip(BUDGETS, figure.subplots(1, len(BUDGETS), sharey=True), strict=True))
    for (mode, sampler), returns in curves.items():
        clock = EVERY * np.arange(returns.shape[1])
        panels[mode].plot(clock, returns.mean(axis=0), color=SAMPLERS[sampler], label=sampler)
        panels[mode].fill_between(clock, returns.min(0), returns.max(0), color=SAMPLERS[sampler], alpha=0.15, lw=0)
        panels[mode].set(title=mode, xlabel=", then ".join(BUDGETS[mode]))
    panels["offline-online"].axvline(BUDGETS["offline-online"]["updates"], color="grey", linestyle=":")
    panels["online"].set_ylabel("return")
    panels["online"].legend(frameon=False)
    figure.savefig(ROOT / "docs" / "modes.png", dpi=100)


def modes(submit):
    cases = [(mode, sampler) for mode in BUDGETS for sampler in SAMPLERS]
    runs = {case: [submit(mode_curve, *case, seed) for seed in SEEDS] for case in cases}
    yield
    curves = {case: np.array([run.result() for run in group]) for case, group in runs.items()}
    draw(curves)
    rows = [[mode, *(f"{curves[mode, sampler][:, -1].mean():.0f}" for sampler in SAMPLERS)] for mode in BUDGETS]
    print_table(["Mode", *SAMPLERS], rows)
    yield {}


if __name__ == "__main__":
    run_tables(__doc__, [modes])
