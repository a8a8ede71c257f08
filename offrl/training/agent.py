"""A learner for people who own the loop."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from offrl import files
from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import BadValueError, as_numbers, checked
from offrl.engines.choose import choose_device
from offrl.errors import OffrlError, notify, whole_number
from offrl.files import PathLike
from offrl.learners.learner import Progress
from offrl.learners.registry import AlgoLike, Algorithm, find_algorithm
from offrl.models.actor import Actor
from offrl.models.model import Model
from offrl.models.settings import RolloutSettings, Settings, resolve, split_parts
from offrl.models.threads import Threads
from offrl.models.updater import Updater
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.folder import drop_previous, new_folder
from offrl.runs.metrics import MetricsFile
from offrl.runs.record import Plan
from offrl.runs.run import Run, as_run, origin_record, plan_of
from offrl.training.experience import Experience, ReplayExperience, RolloutExperience
from offrl.training.explorer import Decision, Explorer
from offrl.training.finetune import warm_start
from offrl.training.request import check_engine, check_goes_online, default_threads

OPEN_ENDED = {"lr_end_factor": 1.0}  # an agent may live for any number of steps, so its learning must not fade out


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
        check_goes_online(algorithm)
        if not (isinstance(observation_space, Space) and isinstance(action_space, Space)):
            raise OffrlError("An Agent takes two Gymnasium spaces, such as env.observation_space and env.action_space.")
        given, parts = split_parts(algorithm, settings)
        schema = Schema(observation_space, action_space, masks)
        self._build(algorithm, resolve(algorithm, OPEN_ENDED, given), parts, schema, steps, seed, device, engine, None)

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
        """An agent that starts from any run's weights and normalisers, as `finetune` does, with an empty buffer."""
        run, agent = as_run(run), cls.__new__(cls)
        source = origin_record(run, Checkpoints(run.path).find(checkpoint))
        agent._build(
            *warm_start(run, algo, settings, OPEN_ENDED), plan_of(run).schema, steps, seed, device, engine, source
        )
        agent._plan = replace(agent._plan, env=plan_of(run).env, inferred=plan_of(run).inferred)
        if plan_of(run).mode == "agent" and plan_of(run).algo == agent._plan.algo:
            agent._own_folders.append(_identity(run.path))
            agent._first_clock = Checkpoints(run.path).find("last")
        return agent

    def _build(
        self,
        algorithm: Algorithm,
        settings: Settings,
        parts: Mapping[str, Any],
        schema: Schema,
        steps: int,
        seed: int,
        device: str | torch.device,
        engine: str,
        source: dict[str, Any] | None,
    ) -> None:
        if settings.loop.tensorboard or settings.loop.stop_return is not None or settings.loop.eval_every:
            notify("An Agent has no loop of its own, so it ignores tensorboard, stop_return and eval_every.")
        steps, seed = whole_number("steps", steps), whole_number("seed", seed, 0)
        check_engine(engine, device)
        self._model = model = Model(algorithm, schema, settings.learner, parts, seed)
        if schema.has_mask and not model.learner.task.discrete:
            raise OffrlError("masks=True needs a Discrete action space.")
        if source:
            model.load(Checkpoints(Path(source["run"])).weights(source["checkpoint"]), source["run"])
        device = choose_device(device, engine, model, settings.learner.batch_size)
        self._updater = updater = Updater(model.to(device), settings, engine, seed)
        self._explorer = Explorer(model, 1, updater.engine.name, seed)
        self._greedy = Actor(model, 1, updater.engine.name)
        self._experience: Experience
        if isinstance(feed := settings.feed, RolloutSettings):  # one lane has to gather what several would
            feed = replace(feed, rollout_steps=feed.rollout_steps * feed.num_envs)
            self._experience = RolloutExperience(model, updater, feed, 1, seed=seed, is_warm=bool(source))
        else:
            self._experience = ReplayExperience(
                model, updater, feed, schema, steps=steps, seed=seed, is_warm=bool(source)
            )
        self._plan = Plan(
            algo=algorithm.name,
            mode="agent",
            steps=steps,
            seed=seed,
            settings=settings.flat(),
            parts=algorithm.own_code(parts),
            schema=schema,
            source=source,
            device=str(model.device),
            engine=updater.engine.name,
            threads=default_threads(schema, settings.learner),
        )
        self._parts, self._threads = dict(parts), Threads(self._plan.threads)
        self._pending: tuple[Columns, Decision, bool] | None = None  # a state, what was done there, and if by exploring
        self._steps, self._largest_reward = 0, 0.0
        self._own_folders: list[tuple[int, int] | None] = []
        self._first_clock = 0
        self.learning = self.exploring = True

    def begin(self, obs: Any, action_mask: Any = None) -> Any:
        """Start an episode, and get its first action. An episode that is still open counts as cut off."""
        state = self._checked({"obs": obs, "action_mask": action_mask})
        if self._pending:
            self._experience.cut(np.ones(1, bool))
        with self._threads:
            return self._act(state, is_first=True)

    def step(self, reward: float, obs: Any, action_mask: Any = None) -> Any:
        """Give what the last action led to, and get the next action."""
        with self._threads:
            return self._act(self._observe(reward, obs, action_mask, False, False), is_first=False)

    def end(self, reward: float, obs: Any, *, terminated: bool, action_mask: Any = None) -> None:
        """Give what the episode's last action led to. `terminated` is False if it was only cut off, as by a clock."""
        with self._threads:
            self._observe(reward, obs, action_mask, bool(terminated), not terminated)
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
        given = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "terminated": terminated}
        given |= {"truncated": np.zeros(np.shape(terminated), bool) if truncated is None else truncated}
        steps = self._checked(given | {"action_mask": action_mask, "next_action_mask": next_action_mask}, many=True)
        replay.cut(np.ones(1, bool))
        replay.extend(steps)
        replay.cut(np.ones(1, bool))
        self._largest_reward = max(self._largest_reward, abs(steps["reward"]).max(initial=0))

    def learn(self, updates: int) -> dict[str, float]:
        """Run updates on the buffer now. Returns the mean of each metric since `learn` or `save` was last called."""
        if not len(replay := self._replay("learn")):
            raise OffrlError("The buffer is empty. Play or add some transitions first.")
        with self._threads:
            replay.learn(whole_number("updates", updates), self._steps / self._plan.steps)
        return self._metrics()

    def save(self, out: PathLike, *, overwrite: bool = False) -> Run:
        """Write a run folder, for `load_policy`, `evaluate`, `finetune` or `Agent.load`. The buffer is not saved.

        Saving again to the same folder, or to the one that this agent was saved to and loaded from, adds a checkpoint.
        """
        folder, metrics = Path(out).resolve(), self._metrics()
        counts, checkpoints = {"updates": self._updater.updates, "steps": self._steps}, Checkpoints(folder)
        with files.sole_writer(folder), ExitStack() as stack:
            table = MetricsFile(folder)
            if _identity(folder) in self._own_folders:
                table.reopen()
            else:
                stack.enter_context(new_folder(self._plan, Path(out), overwrite))
                table.restore(None)
            clock = max(self._first_clock + self._steps, checkpoints.index().get("last", -1) + 1)
            details = counts | {"eval_return": None}
            checkpoints.save(clock, self._model.state_dict(), details, None, last=clock, finished=True)
            checkpoints.rotate(checkpoints.numbers(), self._plan.settings["keep_checkpoints"], clock)
            table.append({"clock": clock, "phase": "online", **counts, **metrics})
            self._own_folders.append(_identity(folder))
            drop_previous(folder)
        return Run(out, self._parts | {"algo": self._model.algorithm.learner})

    def _metrics(self) -> dict[str, float]:
        means = self._updater.healthy_means(self._largest_reward)
        self._updater.clear()
        return means

    def _replay(self, method: str) -> ReplayExperience:
        if not isinstance(self._experience, ReplayExperience):
            raise OffrlError(f"{self._plan.algo} learns only from its own latest steps, so it has no {method}().")
        return self._experience

    def _act(self, state: Columns, is_first: bool) -> Any:
        fresh, experience, actions = np.array([is_first]), self._experience, self._model.actions
        if self.exploring:
            progress, at_random = Progress(self._steps, self._plan.steps), self.learning and experience.wants_random()
            decision = self._explorer.decide(state, fresh, progress, at_random, experience.recent)
        else:
            seen = self._explorer.actor.see(state, fresh)
            action = actions.greedy(self._greedy.scores(seen))
            decision = Decision(seen, action, {"action": actions.to_env(action)})
        self._pending = state, decision, self.exploring
        return decision.logged["action"][0].copy()

    def _observe(self, reward: float, obs: Any, action_mask: Any, terminated: bool, truncated: bool) -> Columns:
        if self._pending is None:
            raise OffrlError("No episode is open. Call begin() first.")
        (state, decision, explored), ended = self._pending, {"terminated": terminated, "truncated": truncated}
        step = self._checked({"next_obs": obs, "next_action_mask": action_mask, "reward": reward, **ended})
        if self.learning and (explored or not self._model.algorithm.is_on_policy):
            self._steps += 1
            self._largest_reward = max(self._largest_reward, abs(step["reward"][0]))
            step |= state | decision.logged | {"valid": np.ones(1, bool)}
            self._experience.add(step, decision, Progress(self._steps, self._plan.steps))
            if self._steps % 100 == 0:
                self._updater.healthy_means(self._largest_reward)
        else:
            self._experience.cut(np.ones(1, bool))
        return {name: step[f"next_{name}"] for name in state}

    def _checked(self, given: dict[str, Any], many: bool = False) -> Columns:
        schema = self._model.schema
        flat: dict[str, Any] = {}
        for name, value in given.items():
            if name.endswith("obs"):
                flat |= spaces.flatten(schema.observation_space, value, name)
            elif not name.endswith("action_mask"):
                flat[name] = value
            elif schema.has_mask:  # one that is left out allows everything
                rows = np.shape(given["reward"]) if many else ()
                flat[name] = np.ones((*rows, self._model.actions.size)) if value is None else value
            elif value is not None:
                raise OffrlError("This agent takes no action_mask. Make it with masks=True.")
        columns = {
            name: np.array(as_numbers(name, value if many else [value]), ndmin=1) for name, value in flat.items()
        }
        if len(lengths := {len(column) for column in columns.values()}) > 1:
            raise OffrlError(f"The arrays differ in length: {sorted(lengths)}. Pass a row for each transition.")
        try:
            return checked(schema, columns, np.arange(lengths.pop()))
        except BadValueError as error:
            if many:
                raise
            raise OffrlError(f'"{error.column.removeprefix("next_")}" {error.problem}.') from None


def _identity(folder: Path) -> tuple[int, int] | None:
    """Tells a run from another that has since taken its place."""
    status = (folder / "run.json").stat() if (folder / "run.json").exists() else None
    return status and (status.st_ino, status.st_mtime_ns)
