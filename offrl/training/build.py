"""Building everything that a plan needs, and running it. Nothing is written until the model is built."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.data.schema.schema import Schema
from offrl.data.store.writer import Writer
from offrl.engines.choose import choose_device
from offrl.envs.make import Envs
from offrl.envs.recorder import Recorder
from offrl.envs.steppers import SerialStepper, Stepper, VectorStepper
from offrl.errors import OffrlError, notify
from offrl.learners.registry import Algorithm
from offrl.models.actor import Actor
from offrl.models.model import Model
from offrl.models.playing import play
from offrl.models.ranges import fit_normalizer, save_features
from offrl.models.settings import ReplaySettings, RolloutSettings, Settings, resolve
from offrl.models.threads import Threads
from offrl.models.updater import Updater
from offrl.nets.ranks import Ranks
from offrl.replay.table import Table, map_store
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.folder import new_folder
from offrl.runs.record import Plan
from offrl.seeds import derive_seed
from offrl.training import trackers
from offrl.training.distributed import updater as parallel
from offrl.training.distributed.rendezvous import meet
from offrl.training.experience import Experience, ReplayExperience, RolloutExperience
from offrl.training.explorer import Explorer
from offrl.training.loop import Loop
from offrl.training.phases import Offline, Online, Phase, largest_reward
from offrl.training.validation import Validation, held_out


@dataclass(frozen=True)
class Materials:
    """The live objects that a plan only names."""

    algorithm: Algorithm
    parts: Mapping[str, Any]
    data: Dataset | None
    envs: Envs | None
    callback: trackers.Tracker | None
    progress: bool


def launch(plan: Plan, out: Path, using: Materials, *, overwrite: bool = False, resumes: bool = False) -> None:
    settings = resolve(using.algorithm, plan.settings)
    with meet(out) as ranks, ExitStack() as stack:
        plan = _for_ranks(plan, ranks, out, resumes)
        parallel.check_plan(plan, ranks)
        using = using if ranks.leads else replace(using, progress=False)
        if resumes and ranks.leads:  # before reading checkpoints, which a live run would be replacing
            stack.enter_context(files.sole_writer(out))
        if using.progress:
            print(f"Preparing {plan.algo}. The first run after installing also compiles code.", file=sys.stderr)
        stack.enter_context(Threads(plan.threads))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(derive_seed(plan.seed, "torch"))

        checkpoints = Checkpoints(out)
        last = checkpoints.index().get("last") if resumes else None
        table = None if using.data is None else map_store(store_of(using.data))
        model = Model(using.algorithm, plan.schema, settings.learner, using.parts, plan.seed)
        _initialize(model, plan, table, None if last is None else (out, last))
        device = choose_device(plan.device, plan.engine, model, settings.learner.batch_size)
        parallel.start_alike(model, device, {"the checkpoint": last, "having an environment": bool(using.envs)}, ranks)
        usual = model.to(device), settings, plan.engine, plan.seed
        updater = Updater(*usual) if ranks.size == 1 else parallel.SharedUpdater(*usual, ranks)
        plan = replace(plan, device=str(device), engine=updater.engine.name)
        evaluate = _evaluation(plan, settings, model, using.envs)
        plan = replace(plan, evaluates=evaluate is not None)

        phases: list[Phase] = []
        judges = [evaluate] if evaluate else []
        if plan.updates:
            assert table is not None and isinstance(settings.feed, ReplaySettings)
            aside = held_out(plan, len(table.ends))
            phases.append(
                Offline(
                    model, updater, table, settings.feed, plan.updates, plan.seed, None if aside is None else ~aside
                )
            )
            if aside is not None and settings.loop.eval_every != 0:
                judges.append(Validation(model, updater, table, aside, settings, plan.seed))
            if aside is not None and using.progress:
                print(
                    f"Holding out {aside.sum():,} of {len(aside):,} episodes (--set holdout=0 trains on all).",
                    file=sys.stderr,
                )
        if plan.steps:
            assert using.envs is not None
            stepper = _stepper(using.envs, settings, derive_seed(plan.seed, "episodes"))
            phases.append(online := _online(plan, settings, model, updater, stepper, table))

        if not resumes and ranks.leads:
            stack.enter_context(files.sole_writer(out))
            stack.enter_context(new_folder(plan, out, overwrite))
            save_features(out, plan, table)
        parallel.check_shared(out, ranks)
        if plan.save_data:
            schema = replace(stepper.schema, has_propensity=model.learner.task.discrete)
            online.recorder = Recorder(stack.enter_context(_writer(plan, schema)), stepper.lanes)
            stack.callback(online.recorder.commit)  # an open episode waits in the checkpoint, for `resume`
        followers = [using.callback] if using.callback else []
        if settings.loop.tensorboard and ranks.leads:
            followers.append(stack.enter_context(trackers.tensorboard(out, 0 if last is None else last + 1)))
        loop = Loop(out, model, updater, phases, settings.loop, judges, followers, plan.evaluates, ranks)
        loop.run(None if last is None else checkpoints.state(last), using.progress)


def _for_ranks(plan: Plan, ranks: Ranks, out: Path, resumes: bool) -> Plan:
    if resumes and plan.ranks != ranks.size and not plan.steps:
        notify(
            f"The number of ranks was {plan.ranks} when {out} began and is now {ranks.size}, so rounding will differ."
        )
    if resumes and ranks.size > 1:
        plan = replace(plan, engine="eager", device=str(parallel.own_device(torch.device(plan.device).type, ranks)))
    return replace(plan, ranks=ranks.size)


def _initialize(model: Model, plan: Plan, table: Table | None, resumed: tuple[Path, int] | None) -> None:
    if start := resumed or (plan.source and (Path(plan.source["run"]), plan.source["checkpoint"])):
        folder, number = start
        model.load(Checkpoints(folder).weights(number), folder, exactly=resumed is not None)
        if model.untrained:
            notify(f"{folder} has no weights for the {' and '.join(model.untrained)}: training starts them afresh.")
    elif table is not None:
        for name, normalizer in model.preprocess.normalizers():
            fit_normalizer(normalizer, table, name)


def _evaluation(
    plan: Plan, settings: Settings, model: Model, envs: Envs | None
) -> Callable[[], dict[str, float]] | None:
    if envs and envs.vector and not envs.record and settings.loop.eval_every != 0:
        notify("Training without evaluation, which needs a single environment. Pass an id or a function to get it.")
        envs = None
    if envs is None or settings.loop.eval_every == 0:
        if settings.loop.stop_return is not None:
            raise OffrlError("stop_return needs evaluations. Pass --env, and leave eval_every above 0.")
        return None
    actor, env, seed = Actor(model, 1, plan.engine), envs.take(1)[0], derive_seed(plan.seed, "validation")

    def evaluate() -> dict[str, float]:
        returns, _ = play(actor, env, settings.loop.eval_episodes, seed)
        return {"eval_return": float(returns.mean()), "eval_return_std": float(returns.std())}

    return evaluate


def _stepper(envs: Envs, settings: Settings, seed: int) -> Stepper:
    if not isinstance(settings.feed, RolloutSettings):
        if envs.vector:
            raise OffrlError("Only ppo steps a vector environment. Pass a single one, its id or a function.")
        return SerialStepper(envs.take(1), seed)
    if envs.vector and envs.vector.num_envs != settings.feed.num_envs:
        raise OffrlError(f"The run steps {settings.feed.num_envs} environments. Pass a vector one with as many.")
    return VectorStepper(envs.vector, seed) if envs.vector else SerialStepper(envs.take(settings.feed.num_envs), seed)


def _online(
    plan: Plan, settings: Settings, model: Model, updater: Updater, stepper: Stepper, table: Table | None
) -> Online:
    feed, is_warm = settings.feed, plan.mode != "online"
    experience: Experience
    if isinstance(feed, RolloutSettings):
        experience = RolloutExperience(model, updater, feed, stepper.lanes, seed=plan.seed, is_warm=is_warm)
    else:
        experience = ReplayExperience(
            model,
            updater,
            replace(feed, buffer_size=min(feed.buffer_size, plan.steps)),
            stepper.schema,
            steps=plan.steps,
            seed=plan.seed,
            is_warm=is_warm,
            dataset=table,
            offline_fraction=plan.offline_fraction,
        )
        if is_warm and plan.steps <= experience.wait:
            notify(
                f"{plan.steps:,} steps do not fill a batch's {experience.wait} online rows, so none is learned from."
            )
    online = Online(model, stepper, Explorer(model, stepper.lanes, plan.engine, plan.seed), experience, plan.steps)
    online.largest_reward = 0.0 if plan.updates else largest_reward(table)  # an offline phase knows it already
    return online


def _writer(plan: Plan, schema: Schema) -> Writer:
    """For the store of what is experienced. A resumed run adds to the one that it began."""
    assert plan.save_data is not None
    path, source = Path(plan.save_data["path"]), {"made_by": "train", "algo": plan.algo, "run": plan.save_data["run"]}
    try:
        is_ours = store_of(Dataset(path)).header.provenance[0].get("run") == source["run"]
    except OffrlError:
        is_ours = False
    how = {"append": is_ours, "overwrite": plan.save_data["overwrite"] and not is_ours}
    return Writer(path, schema, source=source, expected_rows=plan.steps, env=plan.env, **how)
