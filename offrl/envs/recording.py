"""The Gymnasium wrapper that records a dataset from the user's own loop."""

import math
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.store.writer import Writer, check_destination
from offrl.envs.choice import EnvChoice
from offrl.envs.make import Envs
from offrl.envs.recorder import Recorder
from offrl.envs.steppers import Stepper
from offrl.errors import OffrlError
from offrl.files import PathLike

EXPECTED_ROWS = 1 << 17  # only sizes the chunks


class RecordDataset(gym.Wrapper):
    """Writes the steps of `env` to the store `path`, with `info["action_mask"]` if a reset gives one.

    Give the chance that the policy had of taking an action as `step(action, propensity=p)`. A reset in mid-episode,
    an exception in `env` and `close` each end the open episode as truncated. Finished episodes are committed every
    two seconds, and everything at `close`, or else when the wrapper is deleted or Python exits.
    """

    def __init__(
        self,
        env: gym.Env,
        path: PathLike,
        *,
        append: bool = False,
        overwrite: bool = False,
        compress: bool | None = None,
    ) -> None:
        if isinstance(env, VectorEnv):
            raise OffrlError(
                "RecordDataset wraps a single environment, not a vector one. "
                "Wrap each of its environments, with a store for each, or pass it to offrl.collect."
            )
        if not isinstance(env, gym.Env):
            raise OffrlError(f"env must be a Gymnasium environment, not {type(env).__name__}. See gymnasium.make.")
        super().__init__(env)

        check_destination(Path(path), append=append, overwrite=overwrite)
        Schema(env.observation_space, env.action_space).check_limits()
        with Envs(EnvChoice(env)) as envs:
            options = {"env": envs.record, "append": append, "overwrite": overwrite, "compress": compress}
        self._recording = _Recording(Path(path).absolute(), options)
        self._finish = weakref.finalize(self, self._recording.finish)
        self._lane: _Lane | None = None
        self._in_episode = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._recording.check_open()
        self._in_episode = False
        self._recording.cut()
        obs, info = self.env.reset(seed=seed, options=options)
        if self._lane is None:
            self._lane = _Lane(self.observation_space, self.action_space, 1, info.get("action_mask"))
        self._lane.state = self._lane.observe(obs, info)
        self._in_episode = True
        return obs, info

    def step(
        self, action: Any, propensity: float | None = None
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take a step, and record it.

        A store has propensities if its first step gives one. NaN, or none at a later step, is an unknown one.
        """
        self._recording.check_open()
        if self._lane is None or not self._in_episode:
            raise OffrlError("No episode is under way: the last has ended, or none has begun. Call reset() first.")
        chosen = self._lane.action_columns(action, propensity)
        self._recording.prepare(self._lane.schema, propensity is not None)

        self._in_episode = False  # after a failure, the next observation might not follow from the last one
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
            step = self._lane.advance(chosen, obs, reward, terminated, truncated, info)
        except BaseException:
            self._recording.cut(commit=True)
            raise
        self._recording.add(step)
        self._in_episode = not (terminated or truncated)
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        try:
            self._finish()
        finally:
            super().close()


class _Lane(Stepper):
    """Turns what the caller's loop sees and does into a stepper's columns, for one lane.

    It copies all that it is shown, as a loop may reuse its arrays.
    """

    def observe(self, obs: Any, info: dict[str, Any]) -> Columns:
        state = self._blank()
        self._put(state, 0, obs, info)
        return state

    def action_columns(self, action: Any, propensity: float | None) -> Columns:
        """Check an action and its propensity, and return them as columns."""
        columns = {}
        parts = spaces.flatten(self.schema.action_space, action, "action")
        for name, leaf in spaces.leaves(self.schema.action_space, "action").items():
            try:
                given = np.asarray(parts[name]).reshape(1, *spaces.shape_of(leaf))
                cast = given.astype(leaf.dtype)
                fits = cast.dtype.kind == "f" or (cast == given).all()
                ids = spaces.id_range(leaf)
                if fits and ids is not None:
                    lowest, highest = ids
                    fits = ((lowest <= cast) & (cast <= highest)).all()
            except (TypeError, ValueError):
                fits = False
            if not fits:
                raise OffrlError(f'"{name}" is {parts[name]!r}, and must be in {spaces.describe(leaf)}.')
            columns[name] = cast

        if propensity is not None:
            propensity = float(propensity)
            if not (0 < propensity <= 1 or math.isnan(propensity)):
                raise OffrlError(f"propensity is {propensity}, and must be above 0 and at most 1, or NaN if unknown.")
            columns["propensity"] = np.array([propensity])
        return columns

    def advance(self, chosen: Columns, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Columns:
        """Return the whole step, given its action columns and what the environment answered."""
        successor = self.observe(obs, info)
        outcome = {"reward": np.asarray(reward).item(), "terminated": bool(terminated), "truncated": bool(truncated)}
        step = self._transition(chosen, successor, valid=self._all_lanes, **outcome)
        self.state = successor
        return step


class _Recording:
    """Holds the store and its recorder.

    It has no reference to the wrapper, so that it can finish once that is gone.
    """

    def __init__(self, path: Path, writer_options: dict[str, Any]) -> None:
        self._path = path
        self._writer_options = writer_options
        self._pid = os.getpid()
        self._recorder: Recorder | None = None
        self._cleanup = ExitStack()
        self._takes_propensity = False
        self._is_closed = False

    def check_open(self) -> None:
        if self._is_closed:
            raise OffrlError(f"The recording to {self._path} has ended. Wrap the environment again, with append=True.")

    def prepare(self, schema: Schema, has_propensity: bool) -> None:
        """Make ready for a step. The first one opens the store, as only that tells which columns it has."""
        if self._recorder is None:
            with _signals_held():
                writer = Writer(
                    self._path,
                    replace(schema, has_propensity=has_propensity),
                    source={"made_by": "RecordDataset"},
                    expected_rows=EXPECTED_ROWS,
                    **self._writer_options,
                )
                self._recorder = Recorder(self._cleanup.enter_context(writer), lanes=1)
                self._pid = os.getpid()
                self._takes_propensity = has_propensity or writer.header.schema.has_propensity
        if has_propensity and not self._takes_propensity:
            raise OffrlError(
                f"{self._path} has no propensities, because its first step gave none. "
                'Give one from the first step on, with float("nan") where it is unknown.'
            )

    def add(self, step: Columns) -> None:
        assert self._recorder is not None
        self._recorder.hold(step)
        if self._recorder.is_due:
            with self._writing():
                self._recorder.catch_up()

    def cut(self, commit: bool = False) -> None:
        """End the open episode, if there is one, as truncated."""
        if self._recorder is not None:
            self._recorder.cut()
            if commit or self._recorder.is_due:
                with self._writing():
                    self._recorder.commit()

    def finish(self) -> None:
        self._is_closed = True
        if self._recorder is not None and os.getpid() == self._pid:  # a forked child leaves the store alone
            with self._writing(), self._cleanup:
                self._recorder.finish()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Guard a write: signals wait for it, and a failure ends the recording."""
        with _signals_held():
            try:
                yield
            except BaseException:
                self._recorder = None
                self._is_closed = True
                self._cleanup.close()
                raise


@contextmanager
def _signals_held() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM after the block, to the handlers that the caller's program has."""
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if handler is not None:  # None is a handler from outside Python, which could not be put back
                previous[number] = handler

    caught: list[int] = []
    try:
        for number in previous:
            signal.signal(number, lambda number, frame: caught.append(number))
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for received in dict.fromkeys(caught):
            signal.raise_signal(received)
