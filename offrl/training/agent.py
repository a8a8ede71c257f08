"""A learner for people who own the loop."""

import itertools
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete

from offrl import files
from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import BadValueError, as_numbers, check_is_bare, checked
from offrl.engines.choose import checked_device
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike
from offrl.learners.learner import Progress
from offrl.learners.registry import AlgoLike, find_algorithm
from offrl.models.acting.actor import Actor
from offrl.models.model import check_action_space
from offrl.models.ranges import ranges_content, save_ranges
from offrl.models.settings import Settings, defaults_for_parts, resolve, split_parts
from offrl.models.threads import Threads, default_threads
from offrl.nets.devices import CPU, seeded
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.creating import drop_previous, new_folder
from offrl.runs.metrics import MetricsFile
from offrl.runs.record import Record
from offrl.runs.run import Run, open_folder
from offrl.seeds import derive_seed
from offrl.training.build import Resources, build
from offrl.training.experience import ReplayExperience
from offrl.training.explorer import Decision
from offrl.training.warm_start import warm_start

STEPS_BETWEEN_CHECKS = 100  # for divergence
OPEN_ENDED = {"lr_end_factor": 1.0}  # an agent may live for any number of steps, so its learning must not fade out


@dataclass(frozen=True, slots=True)
class _Pending:
    """A step whose outcome has not come yet."""

    state: Columns
    decision: Decision
    explored: bool


class Agent:
    """Acts and learns one step at a time, inside your loop: `begin`, `step` as often as needed, `end`.

    `steps` is the length of the schedules; the agent goes on after it. With `masks`, every call takes an
    `action_mask`. Other keyword arguments are settings and your own parts, as for `train`.

    Set `learning` or `exploring` to False at any time. Without learning, nothing is stored and no weight changes.
    Without exploring, actions are greedy.
    """

    def __init__(
        self,
        algo: AlgoLike,
        observation_space: Space,
        action_space: Space,
        *,
        masks: bool = False,
        steps: int = 50_000,
        seed: int = 0,
        device: str | torch.device = "cpu",
        engine: str = "auto",
        **settings: Any,
    ) -> None:
        algorithm = find_algorithm(algo)
        algorithm.check_goes_online()
        if not (isinstance(observation_space, Space) and isinstance(action_space, Space)):
            raise OffrlError("An Agent takes two Gymnasium spaces, such as env.observation_space and env.action_space.")
        algorithm = algorithm.for_actions(action_space)
        given, parts = split_parts(algorithm, settings)
        check_action_space(algorithm, action_space)
        if masks and not isinstance(action_space, Discrete):
            raise OffrlError("masks=True needs a Discrete action space.")
        resources = Resources(algorithm=algorithm, parts=parts)
        record = _make_record(
            resources,
            resolve(algorithm, OPEN_ENDED, defaults_for_parts(algorithm, parts), given),
            Schema(observation_space, action_space, masks),
            steps=steps,
            seed=seed,
            device=device,
            engine=engine,
        )
        self._begin_learning(record, resources)

    @classmethod
    def load(
        cls,
        run: Run | PathLike,
        *,
        algo: AlgoLike | None = None,
        checkpoint: str | int = "last",
        steps: int = 50_000,
        seed: int = 0,
        device: str | torch.device = "cpu",
        engine: str = "auto",
        **settings: Any,
    ) -> "Agent":
        """Start an agent from any run's weights and normalisers, as `finetune` does, with an empty buffer."""
        folder = open_folder(run)
        before = folder.record
        source = folder.as_source(checkpoint)
        algorithm, resolved, parts = warm_start(folder, source["checkpoint"], algo, settings, OPEN_ENDED)
        resources = Resources(algorithm=algorithm, parts=parts)
        record = _make_record(resources, resolved, before.schema, steps=steps, seed=seed, device=device, engine=engine)

        agent = cls.__new__(cls)
        agent._begin_learning(replace(record, source=source, env=before.env, inferred=before.inferred), resources)
        if before.mode == "agent" and before.algo == record.algo:
            agent._own_folders.append(_identity(folder.path))
            agent._first_clock = folder.checkpoints.find("last")
        return agent

    def _begin_learning(self, record: Record, resources: Resources) -> None:
        built = build(record, resources)
        assert built.explorer is not None and built.experience is not None
        self._record = built.record
        self._model = built.model
        self._updater = built.updater
        self._explorer = built.explorer
        self._experience = built.experience
        self._greedy = Actor(built.model, 1, built.record.engine, seed=derive_seed(record.seed, "greedy draws"))
        self._greedy.acting_state = built.explorer.actor.acting_state  # either may act at any step
        self._observed = list(record.schema.observed())
        self._parts = dict(resources.parts)
        self._ranges = ranges_content(record, None)
        self._threads = Threads(record.threads)

        self._pending: _Pending | None = None
        self._steps = 0
        self._draws_seeds = itertools.count(derive_seed(record.seed, "torch"))
        self._largest_reward = 0.0
        self._own_folders: list[tuple[int, int] | None] = []  # the runs that `save` may add a checkpoint to
        self._first_clock = 0
        self.learning = True
        self.exploring = True

    def begin(self, obs: Any, action_mask: Any = None) -> Any:
        """Start an episode, and get its first action. An episode that is still open counts as cut off."""
        state = self._checked({"obs": obs, "action_mask": action_mask})
        if self._pending:
            self._experience.cut(np.ones(1, bool))
        with self._threads, self._drawing():
            return self._act(state, last_step=None)

    def step(self, reward: float, obs: Any, action_mask: Any = None) -> Any:
        """Give what the last action led to, and get the next action."""
        with self._threads, self._drawing():
            step = self._observe(reward, obs, action_mask, terminated=False, truncated=False)
            return self._act({name: step[f"next_{name}"] for name in self._observed}, step)

    def end(self, reward: float, obs: Any, *, terminated: bool, action_mask: Any = None) -> None:
        """Give what the episode's last action led to. `terminated` is False if it was only cut off, as by a clock."""
        with self._threads, self._drawing():
            self._observe(reward, obs, action_mask, terminated=bool(terminated), truncated=not terminated)
        self._pending = None

    def add(
        self,
        *,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        action_mask: Any = None,
        next_action_mask: Any = None,
        propensity: Any = None,
    ) -> None:
        """Add many transitions to the buffer, as `Dataset.transitions` gives them. They count towards the warm-up.

        `propensity` is ignored.
        """
        replay = self._replay("add")
        given = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": np.zeros(np.shape(terminated), bool) if truncated is None else truncated,
            "action_mask": action_mask,
            "next_action_mask": next_action_mask,
        }
        steps = self._checked(given, many=True)
        replay.cut(np.ones(1, bool))
        replay.extend(steps)
        replay.cut(np.ones(1, bool))
        self._largest_reward = max(self._largest_reward, abs(steps["reward"]).max(initial=0))

    def learn(self, updates: int) -> dict[str, float]:
        """Run updates on the buffer now. Return the mean of each metric since `learn` or `save` was last called."""
        replay = self._replay("learn")
        if not len(replay):
            raise OffrlError("The buffer is empty. Play or add some transitions first.")
        with self._threads:
            replay.learn(whole_number("updates", updates), self._steps / self._record.steps)
        return self._metrics()

    def save(self, out: PathLike, *, overwrite: bool = False) -> Run:
        """Write a run folder, for `load_policy`, `evaluate`, `finetune` or `Agent.load`. The buffer is not saved.

        Saving again to the same folder, or to the one that this agent was saved to and loaded from, adds a checkpoint.
        """
        folder = Path(out).resolve()
        metrics = self._metrics()
        counts = {"updates": self._updater.updates, "steps": self._steps}
        checkpoints = Checkpoints(folder)
        metrics_file = MetricsFile(folder)
        with files.naming_when_full(folder), files.sole_writer(folder), ExitStack() as stack:
            if _identity(folder) in self._own_folders:
                metrics_file.reopen()
            else:
                stack.enter_context(new_folder(self._record, Path(out), overwrite))
                save_ranges(folder, self._ranges)
                metrics_file.restore(None)
            clock = max(self._first_clock + self._steps, checkpoints.index().get("last", -1) + 1)
            details = counts | {"eval_return": None}
            checkpoints.save(clock, self._model.state_dict(), details, None, last=clock, finished=True)
            checkpoints.rotate(checkpoints.numbers(), self._record.settings["keep_checkpoints"], pinned=clock)
            metrics_file.append({"clock": clock, "phase": "online", **counts, **metrics})
            self._own_folders.append(_identity(folder))
            drop_previous(folder)
        return Run(out, self._parts | {"algo": self._model.algorithm.learner})

    def _drawing(self) -> AbstractContextManager[None]:
        """Return a context in which a user's learner draws from the agent's seed, also in `explore` and `assess`."""
        return nullcontext() if self._model.algorithm.is_built_in else seeded(CPU, next(self._draws_seeds))

    def _metrics(self) -> dict[str, float]:
        means = self._updater.healthy_means(self._largest_reward)
        self._updater.totals.clear()
        return means

    def _replay(self, method: str) -> ReplayExperience:
        if not isinstance(self._experience, ReplayExperience):
            raise OffrlError(f"{self._record.algo} learns only from its own latest steps, so it has no {method}().")
        return self._experience

    def _act(self, state: Columns, last_step: Columns | None) -> Any:
        fresh = np.array([last_step is None])
        seen = self._explorer.actor.see(state, fresh, last_step)
        if self.exploring:
            progress = Progress(self._steps, self._record.steps)
            at_random = self.learning and self._experience.wants_random()
            decision = self._explorer.decide(seen, fresh, progress, at_random, self._experience.recent)
        else:
            action = self._model.actions.greedy(self._greedy.scores(seen))
            actions = self._model.actions.to_env(action)
            decision = Decision(seen, action, actions, actions)
        self._pending = _Pending(state, decision, self.exploring)
        parts = {name: part[0].copy() for name, part in decision.actions.items()}
        return spaces.unflatten(self._model.schema.action_space, parts, "action")

    def _observe(self, reward: float, obs: Any, action_mask: Any, *, terminated: bool, truncated: bool) -> Columns:
        """Complete the pending step and learn from it. Return its columns."""
        pending = self._pending
        if pending is None:
            raise OffrlError("No episode is open. Call begin() first.")
        outcome = {"next_obs": obs, "next_action_mask": action_mask, "reward": reward}
        step = self._checked(outcome | {"terminated": terminated, "truncated": truncated})
        step |= pending.state | pending.decision.logged | {"valid": np.ones(1, bool)}
        if self.learning and (pending.explored or not self._model.algorithm.is_on_policy):
            self._steps += 1
            self._largest_reward = max(self._largest_reward, abs(step["reward"][0]))
            self._experience.add(step, pending.decision, Progress(self._steps, self._record.steps))
            if self._steps % STEPS_BETWEEN_CHECKS == 0:
                self._updater.healthy_means(self._largest_reward)
        else:
            self._experience.cut(np.ones(1, bool))
        return step

    def _checked(self, given: dict[str, Any], many: bool = False) -> Columns:
        """Return the caller's values for one step, or for `many`, as columns that fit the spaces."""
        columns = {
            name: np.array(as_numbers(name, value if many else [value]), ndmin=1)
            for name, value in self._flattened(given, many).items()
        }
        lengths = {len(column) for column in columns.values()}
        if len(lengths) > 1:
            raise OffrlError(f"The arrays differ in length: {sorted(lengths)}. Pass a row for each transition.")
        try:
            return checked(self._model.schema, columns, np.arange(lengths.pop()))
        except BadValueError as error:
            if many:
                raise
            raise OffrlError(f'"{error.column.removeprefix("next_")}" {error.problem}.') from None

    def _flattened(self, given: dict[str, Any], many: bool) -> dict[str, Any]:
        schema = self._model.schema
        flat: dict[str, Any] = {}
        for name, value in given.items():
            if name.endswith("obs"):
                check_is_bare(schema.observation_space, value)
                flat |= spaces.flatten(schema.observation_space, value, name)
            elif name == "action":
                flat |= spaces.flatten(schema.action_space, value, name)
            elif not name.endswith("action_mask"):
                flat[name] = value
            elif schema.has_mask:  # one that is left out allows everything
                rows = np.shape(given["reward"]) if many else ()
                flat[name] = np.ones((*rows, self._model.actions.size)) if value is None else value
            elif value is not None:
                raise OffrlError("This agent takes no action_mask. Make it with masks=True.")
        return flat


def _make_record(
    resources: Resources,
    settings: Settings,
    schema: Schema,
    *,
    steps: int,
    seed: int,
    device: str | torch.device,
    engine: str,
) -> Record:
    if settings.loop.tensorboard or settings.loop.stop_return is not None or settings.loop.eval_every:
        notify("An Agent has no loop of its own, so it ignores tensorboard, stop_return and eval_every.")
    return Record(
        algo=resources.algorithm.name,
        mode="agent",
        steps=whole_number("steps", steps),
        seed=whole_number("seed", seed, 0),
        settings=settings.flat(),
        parts=resources.algorithm.own_code(resources.parts),
        schema=schema,
        device=checked_device(device, engine),
        engine=engine,
        threads=default_threads(schema, settings.learner),
    )


def _identity(folder: Path) -> tuple[int, int] | None:
    """Tell a run from another that has since taken its place."""
    if not (folder / "run.json").exists():
        return None
    status = (folder / "run.json").stat()
    return status.st_ino, status.st_mtime_ns
