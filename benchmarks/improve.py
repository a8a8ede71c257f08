"""Does `improve` find the gain, and can its verdict be trusted? Five worlds with known answers, at gamma 0.9.

    pip install -e ".[benchmarks]"
    python benchmarks/improve.py [gains] [placebos] [flaws] [snapshots] [--workers N]

Results are kept in benchmarks/out/, so a stopped benchmark goes on where it was. Delete that to start afresh.
"""

from statistics import mean

import improve_jobs as jobs
from harness import print_table, run_tables
from scipy.stats import spearmanr

SEEDS = range(200, 206)  # none of these logs had a part in choosing the candidates or the intervals' allowance
PLACEBOS = ("inventory", "feeding", "banner")
FLAWS = {"confounded": "unlogged_influence", "leak": "possible_leak"}


def holds(run):
    return run["lift_low"] is not None and run["lift_low"] <= run["true_lift"] <= run["lift_high"]


def count(runs, test):
    return f"{sum(map(test, runs))} of {len(runs)}"


def is_better(run):
    return run["verdict"] == "better"


def gains(submit):
    jobs_by_seed = [{name: submit(jobs.improved, name, seed) for name in jobs.WORLDS} for seed in SEEDS]
    peers = {name: [submit(jobs.boosted_fqi, name, seed) for seed in SEEDS[:2]] for name in jobs.WORLDS}
    yield
    runs = {name: [each[name].result() for each in jobs_by_seed] for name in jobs.WORLDS}
    shares = {name: mean(run["share"] for run in runs[name]) for name in runs}
    peer_shares = {name: mean(job.result() for job in peers[name]) for name in runs}
    rows = []
    for name, own in runs.items():
        lifts = [f"{mean(run[key] for run in own):.3g}" for key in ("true_lift", "lift")]
        found = [count(own, holds), count(own, is_better)]
        rows.append([name, f"{shares[name]:.0%}", f"{peer_shares[name]:.0%}", *lifts, *found])
    print_table(
        ["World", "Share of the gain", "Boosted FQI", "True lift", "Estimated", "Interval holds", "`better`"], rows
    )

    every = [run for own in runs.values() for run in own]
    gainers = [run for run in every if run["true_lift"] >= 0.1 * abs(run["true_logged"])]
    print(f"`better` in {count(gainers, is_better)} logs whose policy gains 10%.")
    yield {
        "75% of the gain": mean(shares.values()) >= 0.75,
        "more than boosted FQI": mean(shares.values()) > mean(peer_shares.values()),
        "the interval holds in 90% of logs": mean(map(holds, every)) >= 0.9,
        "`better` in 80% of the logs with a gain": mean(map(is_better, gainers)) >= 0.8,
    }


def placebos(submit):
    submitted = [(name, submit(jobs.improved, f"{name}+placebo", seed)) for seed in SEEDS for name in PLACEBOS]
    yield
    runs = {name: [job.result() for other, job in submitted if other == name] for name in PLACEBOS}
    rows = [[name, count(own, holds), count(own, is_better)] for name, own in runs.items()]
    print_table(["Placebo", "Interval holds", "`better`"], rows)
    yield {"`better` in at most 5% of placebos": mean(is_better(job.result()) for _, job in submitted) <= 0.05}


def flaws(submit):
    submitted = {flaw: submit(jobs.improved, f"retention+{flaw}", SEEDS[0]) for flaw in FLAWS}
    yield
    runs = {flaw: job.result() for flaw, job in submitted.items()}
    rows = [[flaw, run["verdict"], ", ".join(run["warnings"]), holds(run)] for flaw, run in runs.items()]
    print_table(["Flaw", "Verdict", "Warnings", "Interval holds"], rows)
    yield {f"{flaw} is named": code in runs[flaw]["warnings"] for flaw, code in FLAWS.items()}


def snapshots(submit):
    submitted = {body: submit(jobs.snapshot_estimates, body) for body in jobs.SNAPSHOTS}
    yield
    rows = []
    targets = {}
    for body, job in submitted.items():
        found = job.result()
        correlation = spearmanr([each["lift"] for each in found], [each["truth"] for each in found]).statistic
        declined = count(found, lambda each: each["verdict"] == "cannot-tell")
        rows.append([body, len(found), f"{correlation:.2f}", declined])
        is_wrong = [each["verdict"] == "better" and each["truth"] < each["true_logged"] for each in found]
        targets[f"no worse snapshot of {body} is called better"] = not any(is_wrong)
    print_table(["Body", "Snapshots", "Rank correlation", "`cannot-tell`"], rows)
    yield targets


if __name__ == "__main__":
    run_tables(__doc__, [gains, placebos, flaws, snapshots])
