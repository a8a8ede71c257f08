"""Are the defaults good, and steady? Six locomotion datasets offline, beside d3rlpy, and then online.

    pip install -e ".[benchmarks]"
    POLICIES=FOLDER python benchmarks/locomotion.py [offline] [longer] [finetune] [with_data] [bf16] [--workers N]

datasets/README.md says what that folder holds. All of it takes ten CPU hours or more. Runs and results are kept in
benchmarks/out/, so a stopped benchmark goes on where it was. Delete that to start afresh.
"""

from statistics import mean

import locomotion_jobs as jobs
from harness import peer_python, print_table, run_tables
from learning_jobs import dataset

RECOMMENDED = "rebrac"
SEEDS = {RECOMMENDED: range(3), "td3bc": [0], "iql": [0], "bc": [0]}
PEERS = ("td3bc", "iql")
BODIES = ("hopper", "halfcheetah")
NAMES = [f"{body}-{kind}" for body in BODIES for kind in ("medium", "replay", "medium-expert")]
WITH_EXPERT = [f"{body}-medium-expert" for body in BODIES]
SWITCHES = [(RECOMMENDED, RECOMMENDED), (RECOMMENDED, "td3"), ("td3bc", "td3"), ("td3bc", "sac")]
SETTLED = 30_000 // jobs.PLAYED_EVERY - 1  # the first checkpoint that must be steady


def listed(scores):
    return ", ".join(f"{score:.0f}" for score in scores)


def expert_score(name):
    """Return the mean score of the whole episodes in the second half of a medium-expert dataset."""
    episodes = dataset(name).episodes
    is_expert = episodes["length"].cumsum() > episodes["length"].sum() / 2
    return jobs.normalised(name, episodes["return"][is_expert][:-1].mean())


def offline(submit):
    peer_python("d3rlpy")
    for name in NAMES:
        dataset(name)
    runs = {
        (algo, name): [submit(jobs.locomotion, algo, name, seed, jobs.UPDATES) for seed in seeds]
        for algo, seeds in SEEDS.items()
        for name in NAMES
    }
    runs |= {
        (f"d3rlpy {algo}", name): [submit(jobs.locomotion_peer, algo, name, 0)] for algo in PEERS for name in NAMES
    }
    yield
    curves = {key: [run.result()["scores"] for run in group] for key, group in runs.items()}
    last = {key: mean(curve[-1] for curve in group) for key, group in curves.items()}
    columns = [*SEEDS, *(f"d3rlpy {algo}" for algo in PEERS)]
    means = {column: mean(last[column, name] for name in NAMES) for column in columns}
    rows = [[name, *(listed(curve[-1] for curve in curves[column, name]) for column in columns)] for name in NAMES]
    print_table(["Last checkpoint", *columns], [*rows, ["Mean", *(f"{value:.1f}" for value in means.values())]])

    steady = [algo for algo in SEEDS if algo != "bc"]
    lowest = {(a, name): min(min(curve[SETTLED:]) for curve in curves[a, name]) for a in steady for name in NAMES}
    rows = [[name, *(f"{lowest[algo, name]:.0f}" for algo in steady)] for name in NAMES]
    print_table(["Lowest from 30,000 on", *steady], rows)

    best_peer = max(means[f"d3rlpy {algo}"] for algo in PEERS)
    targets = {f"{RECOMMENDED} is 5 points above d3rlpy": means[RECOMMENDED] >= best_peer + 5}
    for name in NAMES:
        targets[f"{RECOMMENDED} is at most 3 below bc on {name}"] = last[RECOMMENDED, name] >= last["bc", name] - 3
    for name in WITH_EXPERT:
        targets[f"{RECOMMENDED} has 90% of the expert on {name}"] = last[RECOMMENDED, name] >= 0.9 * expert_score(name)
    for (algo, name), score in lowest.items():
        targets[f"{algo} stays within 15 of bc on {name}"] = score >= last["bc", name] - 15
    yield targets


def longer(submit):
    runs = {name: submit(jobs.locomotion, RECOMMENDED, name, 0, 4 * jobs.UPDATES) for name in WITH_EXPERT}
    clones = {name: submit(jobs.locomotion, "bc", name, 0, jobs.UPDATES) for name in WITH_EXPERT}
    yield
    curves = {name: run.result()["scores"] for name, run in runs.items()}
    print_table(["Dataset", "Scores"], [[name, listed(curve)] for name, curve in curves.items()])
    floors = {name: run.result()["scores"][-1] - 15 for name, run in clones.items()}
    yield {f"a long run stays within 15 of bc on {name}": min(curves[name][SETTLED:]) >= floors[name] for name in runs}


def finetune(submit):
    cases = [(*switch, f"{body}-medium") for switch in SWITCHES for body in BODIES]
    runs = {case: submit(jobs.tuned, *case, 0) for case in cases}
    yield
    print_table(["From", "To", "Dataset", "Scores"], [[*case, listed(run.result())] for case, run in runs.items()])
    targets = {}
    for (source, algo, name), run in runs.items():
        first, *later = run.result()
        targets[f"{source} to {algo} keeps 80% on {name}"] = min(later) >= 0.8 * first
        targets[f"{source} to {algo} gains 15 on {name}"] = later[-1] >= first + 15 or later[-1] > 100
    yield targets


def with_data(submit):
    runs = {name: [submit(jobs.sac, name, has_data, 0) for has_data in (True, False)] for name in WITH_EXPERT}
    yield
    curves = {name: [run.result() for run in pair] for name, pair in runs.items()}
    print_table(["Dataset", "With it", "Without"], [[name, *map(listed, pair)] for name, pair in curves.items()])
    yield {f"sac is ahead with {name}": given[-1] > alone[-1] for name, (given, alone) in curves.items()}


def bf16(submit):
    case = RECOMMENDED, "halfcheetah-medium", 0
    rounded, exact = submit(jobs.in_bfloat16, *case), submit(jobs.locomotion, *case, jobs.UPDATES)
    yield
    scores = rounded.result(), exact.result()["scores"][-1]
    print_table(["bf16", "fp32"], [[f"{score:.1f}" for score in scores]])
    yield {"bf16 is at most 3 below fp32": scores[0] >= scores[1] - 3}


if __name__ == "__main__":
    run_tables(__doc__, [offline, longer, finetune, with_data, bf16])
