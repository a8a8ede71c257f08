"""Building everything that a plan needs, and running it. Nothing is written until all of it is built."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.data.writer import Writer
from offrl.envs.make import Envs
from offrl.envs.recorder import Recorder
from offrl.envs.steppers import SerialStepper
from offrl.errors import OffrlError
from offrl.learners.registry import find_algorithm
from offrl.replay.table import map_store
from offrl.seeds import derive_seed
from offrl.training.actor import Actor
from offrl.training.interaction import Interaction
from offrl.training.loop import Loop
from offrl.training.model import Model
from offrl.training.phases import Offline, Online, Phase
from offrl.training.plan import Plan
from offrl.training.rollouts import play
from offrl.training.settings import resolve
from offrl.training.updater import Updater


def check_out(out: Path, overwrite: bool, data: Path | None) -> None:
    """Only an empty folder may be written to, or with `overwrite` a run folder that does not hold the data."""
    if data is not None and data.resolve().is_relative_to(out.resolve()):
        raise OffrlError(f"Writing to {out} would destroy {data}, which this run reads. Choose another --out.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not overwrite:
        raise OffrlError(f"{out} exists. Choose another name, or pass --overwrite to replace it.")
    if not (out / "run.json").is_file():
        raise OffrlError(f"{out} is not a run folder, so offrl will not replace it. Choose another name.")


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """For PyTorch, and for the BLAS that the tape calls."""
    import scipy.linalg.cython_blas  # noqa: F401 (its thread pool has to exist before it can be limited)

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with threadpool_limits(threads, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


def launch(
    plan: Plan,
    out: Path,
    *,
    parts: Mapping[str, Any],
    data: Dataset | None,
    envs: Envs | None,
    weights: Mapping[str, Tensor] | None,
    overwrite: bool,
    progress: bool,
) -> None:
    """`weights` are those of the run that is fine-tuned."""
    algorithm = find_algorithm(plan.algo)
    settings = resolve(algorithm, plan.settings)
    with ExitStack() as stack:
        stack.enter_context(limited_threads(plan.threads))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(derive_seed(plan.seed, "torch"))

        eval_env = envs.take(1)[0] if envs and settings.loop.eval_every != 0 else None
        stepper = SerialStepper(envs.take(1), derive_seed(plan.seed, "episodes")) if envs and plan.steps else None
        table = map_store(store_of(data)) if data is not None else None
        model = Model(algorithm, plan.schema, settings.learner, parts, plan.seed)
        if weights is not None:
            model.load(weights, plan.source["run"] if plan.source else out)
        elif table is not None:
            for name, normalizer in model.preprocess.normalizers():
                for rows in table.columns[name].blocks():
                    normalizer.observe(rows)
        model.to(plan.device)
        updater = Updater(model, plan.engine, wants_errors=settings.replay.sampler == "prioritized")
        plan = replace(plan, engine=updater.engine.name)

        phases: list[Phase] = []
        interaction = None
        if plan.updates:
            assert table is not None
            phases.append(Offline(updater, table, settings, plan.updates, derive_seed(plan.seed, "offline")))
        if stepper:
            interaction = Interaction(model, stepper, plan.steps, plan.engine, plan.seed)
            key, is_warm = derive_seed(plan.seed, "online") >> 1, plan.mode != "online"
            fraction = plan.offline_fraction
            phases.append(
                Online(
                    model,
                    updater,
                    interaction,
                    settings,
                    key,
                    is_warm=is_warm,
                    dataset=table,
                    offline_fraction=fraction,
                )
            )
        actor = Actor(model, 1, plan.engine) if eval_env else None

        def evaluate() -> dict[str, float]:
            assert actor and eval_env
            returns, _ = play(actor, eval_env, settings.loop.eval_episodes, derive_seed(plan.seed, "validation"))
            return {"eval_return": float(returns.mean()), "eval_return_std": float(returns.std())}

        logged = max((abs(rows).max() for rows in table.columns["reward"].blocks()), default=0) if table else 0

        def largest_reward() -> float:
            return max(logged, interaction.largest_reward if interaction else 0)

        stack.enter_context(files.sole_writer(out))
        check_out(out, overwrite, None)  # again: another run may have taken it meanwhile
        draft = files.beside(out.resolve(), "draft")
        files.remove(draft)
        draft.mkdir()
        plan.write(draft)
        files.publish(draft, out.resolve())
        if plan.save_data and interaction:
            schema = replace(interaction.schema, has_propensity=model.learner.task.discrete)
            source = {"made_by": "train", "algo": plan.algo, "seed": plan.seed}
            writer = Writer(
                Path(plan.save_data), schema, source=source, expected_rows=plan.steps, env=plan.env, overwrite=overwrite
            )
            interaction.recorder = Recorder(stack.enter_context(writer), lanes=1)
            stack.callback(interaction.recorder.finish)
        Loop(out, model, updater, phases, settings.loop, evaluate if actor else None, largest_reward).run(progress)
