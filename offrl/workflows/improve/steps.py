"""Takes a log through every step to a verdict."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offrl import files
from offrl.data.checks.check import check
from offrl.data.checks.spoilers import UNSEEN, not_checked
from offrl.data.dataset import Dataset, store_of
from offrl.data.edit import split
from offrl.data.open import find_location, is_store
from offrl.data.store.reader import Store
from offrl.data.tables.columns.names import listed
from offrl.envs.choice import EnvLike, Names
from offrl.errors import Caution, OffrlError, notify, unknown, whole_number
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.estimators.scoring import MOST_BEYOND_CUTS
from offrl.evaluation.estimate import estimate, parse_outlook
from offrl.evaluation.evaluate import evaluate
from offrl.files import PathLike
from offrl.interrupts import deferred_interrupts
from offrl.models.loading import load_model
from offrl.progress import show_progress
from offrl.replay.table import map_store
from offrl.reports.decision import decision_page
from offrl.runs.run import open_folder
from offrl.workers.pool import open_pool
from offrl.workflows.convert import convert
from offrl.workflows.improve import candidates, verdict
from offrl.workflows.improve.journal import Commands, claim_folder, record_request
from offrl.workflows.improve.segments import find_segments

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_GAMMA = 0.9
TRAINING_SHARE = 0.6  # of the episodes. The others are for the verdict alone.
FEWEST_EPISODES = 20
PICKING_REFITS = 3
JUDGING_REFITS = 8


@dataclass(frozen=True)
class _Work:
    """What all steps share."""

    out: Path
    gamma: float | None  # None with a horizon
    horizon: int | None
    seed: int
    workers: int | None
    overwrite: bool
    progress: bool
    commands: Commands


def improve(
    data: "Dataset | PathLike | pd.DataFrame",
    *,
    out: PathLike,
    gamma: float | None = None,
    horizon: int | None = None,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Names | None = None,
    obs_keys: Names | None = None,
    accept: Sequence[str] = (),
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Learn a policy from a log, and say whether it would beat the one that made the log, into the folder `out`.

    `data` is a store, or anything that `convert` reads with its `options`. A value is the return discounted by `gamma`,
    0.9 by default, or else the total over `horizon` decisions. With `env`, the policy is also played. `accept` lists
    the codes of warnings that you have ruled out. Calling it again does only what is missing.

    Return the `verdict` (`"better"`, `"not-better"`, `"unclear"` or `"cannot-tell"`), its `summary`, the `lift` with
    `lift_low` and `lift_high`, the policy's `value`, the logging policy's as `logged`, the `warnings`, the `run` to
    deploy, and the `report`.
    """
    files.check_writable(out)
    gamma, horizon = parse_outlook(gamma, horizon)
    if horizon:
        gamma = None
    elif gamma is None:
        gamma = DEFAULT_GAMMA
    seed = whole_number("seed", seed, 0)
    work = _Work(Path(out), gamma, horizon, seed, workers, overwrite, progress, Commands(progress))
    accepted = [accept] if isinstance(accept, str) else list(accept)
    for code in accepted:
        if code not in verdict.DECISIVE:
            raise unknown("warning to accept", code, verdict.DECISIVE)
    environment = {"env": env, "env_args": env_args, "wrappers": wrappers, "obs_keys": obs_keys}
    files.check_apart(work.out, data.path if isinstance(data, Dataset) else _as_path(data))

    with files.sole_writer(work.out):
        claim_folder(work.out)
        dataset, group = _dataset(work, data, environment, options)
        findings = _check(work, dataset)
        training, judging = _split(work, dataset, group)
        logged = Logged(map_store(store_of(judging)), gamma or 0, horizon=horizon or 0)

        runs = _train(work, training, is_discrete=bool(logged.action_count))
        tried = _estimate(work, runs, training, held_out=True, refits=PICKING_REFITS)
        run = candidates.pick(tried["estimates"], runs)
        judged = _estimate(work, [run], judging, group=group, refits=JUDGING_REFITS)

        result = _conclude(work, judged, findings, accepted)
        result["played"] = None if env is None else _play(work, run, environment)
        result["candidates"] = [_only(entry, "run", "lift", "lift_low", "lift_high") for entry in tried["estimates"]]
        learned_from = len(training.episodes) - tried["episodes"]
        result["episodes"] = {"training": learned_from, "picking": tried["episodes"], "judging": judged["episodes"]}
        result["commands"] = work.commands.lines

        segments = find_segments(logged, Decisions.of_model(load_model(open_folder(run), "last", {}), logged))
        files.write_file(Path(result["report"]), decision_page(result, segments).encode(errors="replace"))
        files.write_json(work.out / "result.json", result)
    return result


def _as_path(data: object) -> Path | None:
    return Path(data) if isinstance(data, str | os.PathLike) else None


def _only(content: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: content[name] for name in names}


def _dataset(
    work: _Work, data: Any, environment: dict[str, Any], options: dict[str, Any]
) -> tuple[Dataset, str | None]:
    """Open a store, or convert anything else. Also return the column that groups its episodes, if there is one.

    Converting is done each time, as nothing less shows that the data is the same.
    """
    given = {name: value for name, value in options.items() if value is not None}
    path = _as_path(data)
    is_stored = isinstance(data, Dataset) or (path is not None and is_store(find_location(data).path))
    if is_stored and given.keys() <= {"group"}:
        dataset = data if isinstance(data, Dataset) else Dataset(data)
    else:
        work.commands.add("convert", data if path else "LOG", work.out / "data.h5", **given, **environment)
        copy = work.out / ".incoming.h5"
        files.remove(copy)
        is_repeat = (work.out / "data.h5").exists() and not work.overwrite
        if is_repeat and Path(given.get("save_mapping", copy)).exists():
            del given["save_mapping"]
        dataset = convert(data, copy, overwrite=work.overwrite, progress=work.progress, **given, **environment)

    _check_usable(work, dataset)
    request = {"dataset": dataset.fingerprint, "horizon": work.horizon, "gamma": work.gamma, "seed": work.seed}
    group = _group_column(store_of(dataset), given.get("group"))
    record_request(work.out, request | {"group": group}, work.overwrite)
    if is_stored:
        return dataset, group
    files.publish(copy, work.out / "data.h5")
    return Dataset(work.out / "data.h5"), group


def _check_usable(work: _Work, dataset: Dataset) -> None:
    header = store_of(dataset).header
    if not header.schema.has_reward:
        raise OffrlError("The data has no reward, so no policy is better than another. Name its column with --reward.")
    if header.episodes < FEWEST_EPISODES:
        raise OffrlError(
            f"The data has {header.episodes} episodes, and learning, picking and judging need at least "
            f"{FEWEST_EPISODES}. {verdict.MORE_EPISODES}"
        )
    if work.gamma == 1 and 1 - dataset.episodes["terminated"].mean() > MOST_BEYOND_CUTS:
        raise OffrlError(
            "With gamma 1 a value lasts to an episode's end, which the log does not show for those that were cut off. "
            "For a plain total over so many decisions, pass --horizon."
        )


def _group_column(store: Store, given: str | Sequence[str] | None) -> str | None:
    """Return the first column that was named as a group, now or when the store was converted."""
    account = store.header.reading()
    names = listed(given or (account["mapping"].get("group") if account else None))
    return names[0] if names else None


def _check(work: _Work, dataset: Dataset) -> list[Any]:
    """Return the warnings about the data. Where a log names its episodes, a jump is no sign of a missing end."""
    store = store_of(dataset)
    work.commands.add("check", store.address)
    names_episodes = any(tag.kind == "group" for tag in store.header.tags)
    findings = [found for found in check(dataset)["warnings"] if not (names_episodes and found["code"] == "jumps")]
    return findings + not_checked(store)


def _split(work: _Work, dataset: Dataset, group: str | None) -> tuple[Dataset, Dataset]:
    """Set aside the episodes to judge on. Those of one `group` stay together."""
    paths = work.out / "train.h5", work.out / "test.h5"
    options: dict[str, Any] = {"fraction": TRAINING_SHARE, "seed": work.seed, "group": group}
    work.commands.add("split", store_of(dataset).address, *paths, **options)
    if all(path.exists() for path in paths):
        return Dataset(paths[0]), Dataset(paths[1])
    return split(dataset, *paths, overwrite=True, **options)


def _train(work: _Work, data: Dataset, is_discrete: bool) -> list[str]:
    """Train the candidates on the local cores, and return the folders of those that finished."""
    gamma = round(1 - 1 / work.horizon, 4) if work.horizon else work.gamma
    shared = {"gamma": gamma, "holdout": candidates.HOLDOUT, "eval_every": 0, "checkpoint_every": 0}
    runs = []
    jobs = []
    for recipe in candidates.DISCRETE if is_discrete else candidates.CONTINUOUS:
        run = work.out / "candidates" / recipe.name
        options = {"data": str(data.path), "updates": recipe.updates, "seed": work.seed}
        settings = recipe.settings | shared
        work.commands.add("train", recipe.algo, out=run, **options, settings=settings)
        runs.append(str(run))
        jobs.append({"path": str(run), "algo": recipe.algo, "options": options | settings})

    with (
        open_pool(work.workers, None) as pool,
        deferred_interrupts() as stopping,
        show_progress("train", len(jobs), work.progress) as report,
    ):
        finish = candidates.finish_candidate
        results = pool.run(finish, jobs, work.out, stopping, lambda over: report(min(over, len(jobs) - 1), ""))
        if stopping.is_set():
            raise KeyboardInterrupt("Repeat the command to go on.")
        report(len(jobs), "")

    failures = {run: result["error"] for run, result in zip(runs, results, strict=True) if "error" in result}
    if len(failures) == len(runs):
        raise OffrlError(f"No candidate could be trained. {failures[runs[0]]}")
    for failed, error in failures.items():
        notify(f"{failed} is left out. {error}")
    return [run for run in runs if run not in failures]


def _estimate(work: _Work, runs: list[str], data: Dataset, **options: Any) -> dict[str, Any]:
    options |= {"gamma": work.gamma, "horizon": work.horizon, "checkpoint": "last", "seed": work.seed}
    work.commands.add("estimate", *runs, data=data.path, **options)
    return estimate(runs, data, progress=work.progress, **options)


def _play(work: _Work, run: str, environment: dict[str, Any]) -> dict[str, Any]:
    work.commands.add("evaluate", run, seed=work.seed, **environment)
    return evaluate(run, seed=work.seed, **environment)


def _conclude(work: _Work, judged: dict[str, Any], findings: list[Any], accepted: list[str]) -> dict[str, Any]:
    """Return the verdict, and all that it rests on."""
    (entry,) = judged["estimates"]
    behaviour = judged["behaviour"]
    found = [
        *findings,
        *entry["cautions"],
        *behaviour["cautions"],
        *verdict.of_episodes(judged["episodes"], judged["groups"]),
    ]
    by_code: dict[str, Caution] = {}
    for each in found:
        by_code.setdefault(each["code"], Caution(code=each["code"], message=each["message"], remedy=each["remedy"]))
    by_code.pop("cut_off", None)  # the lift allows for that
    cautions = list(by_code.values())

    obstacles = verdict.obstacles(entry, cautions, accepted)
    logged = judged["logged"]["value"]
    decision = verdict.decide(entry, logged, bool(obstacles))
    return {
        "verdict": decision,
        "summary": verdict.in_a_sentence(decision, entry, logged, obstacles),
        **_only(entry, "lift", "lift_low", "lift_high", "value"),
        "logged": logged,
        "warnings": obstacles + [caution for caution in cautions if caution not in obstacles],
        "run": entry["run"],
        "report": str(work.out / "report.html"),
        "gamma": work.gamma,
        "horizon": work.horizon,
        **_only(entry, "estimator", "estimators", "unsupported"),
        "beyond_log": behaviour["beyond_cuts"],
        "unseen": UNSEEN,
        "ab_test": {
            "episodes": verdict.episodes_to_confirm(entry["lift"], behaviour),
            "episodes_at_low": verdict.episodes_to_confirm(entry["lift_low"], behaviour),
            "steps": work.horizon or verdict.steps_to_confirm(work.gamma or 0),
        },
    }
