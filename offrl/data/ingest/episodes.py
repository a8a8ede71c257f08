"""From a reader's rows to whole episodes: where each ends, how it ends, and what its final observation is."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import limits
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError, notify

FLAGS = ("terminated", "truncated", "done")
LOOKAHEAD = 3  # a row's fate depends on no later row than this


class UnclearEndingError(OffrlError):
    """The source does not tell termination from a time limit, and no option does."""


def _before(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[False], values[:-1]])


def _after(values: np.ndarray, last: bool = False) -> np.ndarray:
    return np.concatenate([values[1:], [last]])


def _flag(block: Columns, *names: str) -> np.ndarray:
    """Whether any of these is set. One that the block lacks is not."""
    return np.logical_or.reduce([np.zeros(len(block["row"]), bool), *(block[name] for name in names if name in block)])


def _pile_up(lengths: np.ndarray, least: int) -> str:
    """Words for a message, if at least `least` episodes share the greatest length."""
    longest = int((lengths == lengths.max(initial=2)).sum())
    return f" ({longest} of the first {len(lengths)} have exactly {lengths.max()} steps)" if longest >= least else ""


def _differs_from_following(block: Columns, name: str) -> np.ndarray:
    """Where the stated successor in an observed column is not the following row."""
    unequal = block[f"next_{name}"][:-1] != block[name][1:]
    return np.append(unequal.any(axis=tuple(range(1, unequal.ndim))), False)


class _Edges(NamedTuple):
    """For each row: whether its episode starts or ends there, and where its successor is."""

    starts: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    has_next: np.ndarray  # its `next_` values are real
    trailed: np.ndarray  # the following row holds only the final observation

    def orphans(self) -> tuple[np.ndarray, np.ndarray]:
        """Cut-off rows with no successor, and those of them that are all of their episode."""
        orphans = self.truncated & ~self.terminated & ~self.has_next & ~self.trailed
        return orphans, orphans & (self.starts | _before(self.terminated | self.truncated))


def _with_finals(schema: Schema, block: Columns, usable: np.ndarray, edges: _Edges) -> tuple[Columns, Columns]:
    """The `usable` rows and their episodes' final observations.

    A cut-off row with no successor is no transition. Its observation closes the episode instead.
    """
    orphans, alone = edges.orphans()
    promoted = _after(orphans & ~alone)
    usable, truncated = usable & ~orphans, edges.truncated | promoted
    last = np.flatnonzero(usable & (edges.terminated | truncated))
    follows, stated = (edges.trailed | promoted)[last], edges.has_next[last]
    finals = {name: _final(block, name, last, follows, stated) for name in schema.observed()}
    rows = {name: block[name] for name in [*schema.row_types(), "row"] if name in block}
    rows |= {"terminated": edges.terminated, "truncated": truncated}
    count = np.count_nonzero(usable)
    kept = slice(count) if usable[:count].all() else usable  # a slice copies nothing
    return {name: part[kept] for name, part in rows.items()}, finals


def _final(block: Columns, name: str, last: np.ndarray, follows: np.ndarray, stated: np.ndarray) -> np.ndarray:
    """Nothing is learned from the state after a termination, so failing all else the last one stands in."""
    values = block[name][last + follows]
    if (successors := block.get(f"next_{name}")) is not None:
        values = values.astype(np.result_type(values, successors), copy=False)
        values[stated] = successors[last[stated]]
    elif name == "action_mask":
        values[stated & ~follows] = 1
    return values


def assemble_arrays(schema: Schema, columns: Columns) -> tuple[Columns, Columns]:
    """`(rows, finals)` for `from_arrays`. Its flags are taken as complete, so a jump is an error and not a cut."""
    terminated, truncated = columns["terminated"], columns["truncated"].copy()
    truncated[-1:] |= ~terminated[-1:]
    stated = [name for name in schema.observed() if f"next_{name}" in columns]
    for name in stated:
        if (jumps := np.flatnonzero(_differs_from_following(columns, name) & ~terminated & ~truncated)).size:
            raise OffrlError(
                f'Row {jumps[0]}: "next_{name}" is not the following row\'s "{name}", yet no flag ends '
                f"the episode there ({len(jumps)} such rows). Put the rows in order, or set truncated."
            )
    every = np.ones(len(terminated), bool)
    starts = ~_before(~terminated & ~truncated)
    edges = _Edges(starts, terminated, truncated, has_next=every & bool(stated), trailed=~every)
    orphans, alone = edges.orphans()
    if orphans.any():
        if orphans.all():
            raise OffrlError(
                "No transition is left: every row is the last of a cut-off episode, and so has no successor. "
                "Pass next_obs, or set terminated where an episode truly ends."
            )
        lone = f" {alone.sum()} of them had no other row, and are left out." if alone.any() else ""
        notify(
            f"Without next_obs, the last row of each of {orphans.sum()} cut-off episodes became its final "
            f"observation, and that row's action and reward are not stored.{lone}"
        )
    return _with_finals(schema, columns, every, edges)


class Assembler:
    """Iterates over `(rows, finals)` as a `Writer` takes them. `rows["row"]` has their numbers in the source."""

    def __init__(self, incoming: Incoming, reading: Reading) -> None:
        self._incoming, self._reading = incoming, reading
        self._compared = [name for name in incoming.schema.observed() if name != "action_mask"]
        self._has_hinted = False
        self._earlier_steps = 0  # of an episode so long that its start has been passed on already

    def __iter__(self) -> Iterator[tuple[Columns, Columns]]:
        waiting: list[Columns] = []
        count = size = 0
        for block in self._incoming.blocks:
            rows = len(block["reward"])
            waiting += [{"row": np.arange(count, count + rows)} | block] if rows else []
            count, size = count + rows, size + sum(part.nbytes for part in block.values())
            if size >= limits.BLOCK_BYTES // 2:
                rest = yield from self._assemble(waiting, is_last=False)
                # Counting what is held against the next round keeps a long wait from being joined over and over.
                waiting, size = [rest], -sum(part.nbytes for part in rest.values())
        if waiting:
            yield from self._assemble(waiting, is_last=True)

    def _assemble(self, blocks: list[Columns], is_last: bool) -> Generator[tuple[Columns, Columns], None, Columns]:
        """Yield the rows whose fate is certain, and return the others."""
        block = {name: np.concatenate([part[name] for part in blocks]) for name in blocks[0]}
        starts, steps = self._starts(block)
        count = len(starts)
        stop = count if is_last else int(np.flatnonzero(starts)[-1])
        if stop == 0 and not self._reading.options.drop_incomplete:
            stop = max(count - LOOKAHEAD, 0)
        if stop:
            yield self._transitions(block, starts, steps, stop)
            self._earlier_steps = 0 if is_last else int(steps[stop]) - 1
        return {name: part[stop:] for name, part in block.items()}

    def _limit(self, block: Columns) -> int | None:
        """A source that flags its own time limits knows better."""
        return None if "truncated" in block and ("terminated" in block or "done" in block) else self._reading.limit

    def _starts(self, block: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Which rows begin an episode, and each row's step in its episode, counted from 1."""
        flagged, obs_only, limit = _flag(block, *FLAGS), _flag(block, "obs_only"), self._limit(block)
        has_ids, index = "first" in block, np.arange(len(flagged))
        only_sign = not has_ids and (limit is not None or not any(name in block for name in FLAGS))
        closes = obs_only & (_before(flagged) | only_sign)
        starts = _flag(block, "first") | (_before(flagged) & ~obs_only) | _before(closes) | (index == 0)

        def count_steps() -> np.ndarray:
            begun = np.maximum.accumulate(np.where(starts, index, 0))
            return index - begun + 1 + self._earlier_steps * (begun == 0)

        if limit and not has_ids:
            starts |= ((count_steps() - 1) % limit == 0) & ~obs_only
        return starts, count_steps()

    def _transitions(self, block: Columns, starts: np.ndarray, steps: np.ndarray, stop: int) -> tuple[Columns, Columns]:
        reading, numbers, obs_only = self._reading, block["row"], _flag(block, "obs_only")
        closes = _after(starts, True)
        usable = self._usable(block, starts, obs_only & ~closes, np.arange(len(starts)) < stop)
        reading.remark("an episode's only row, with no action", numbers[usable & obs_only & starts], dropped=True)
        usable &= ~obs_only
        trailed = _after(obs_only) & ~closes  # the following row holds the final observation
        ends = usable & (closes | trailed)
        terminated, truncated = self._endings(block, ends, trailed, steps, usable)

        has_next = block.get("has_next", np.full(len(ends), any(name.startswith("next_obs") for name in block)))
        if (checkable := usable & has_next & ~ends).any():
            jumps = checkable & np.any([_differs_from_following(block, name) for name in self._compared], axis=0)
            reading.remark(
                "its next observation is not the following row's, so the episode is cut there", numbers[jumps]
            )
            truncated |= jumps

        edges = _Edges(starts, terminated, truncated, has_next, trailed)
        orphans, alone = edges.orphans()
        what = "the last row of a cut-off episode has no successor, and became its final observation"
        reading.remark(what, numbers[orphans & ~alone], dropped=True)
        reading.remark("a cut-off episode's only row, with no successor", numbers[alone], dropped=True)
        return _with_finals(self._incoming.schema, block, usable, edges)

    def _usable(self, block: Columns, starts: np.ndarray, holes: np.ndarray, certain: np.ndarray) -> np.ndarray:
        if not self._reading.options.drop_incomplete and (holes & certain).any():
            raise self._reading.error(
                block["row"][holes.argmax()],
                "the action is empty in mid-episode. Fill it, or pass --drop-incomplete to skip those episodes.",
            )
        episode = np.cumsum(starts)
        spoilt = certain & np.isin(episode, episode[holes & certain | _flag(block, "incomplete")])
        self._reading.remark("in an episode that lacks a value", block["row"][spoilt], dropped=True)
        return certain & ~spoilt

    def _endings(
        self, block: Columns, ends: np.ndarray, trailed: np.ndarray, steps: np.ndarray, usable: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`terminated` and `truncated`, with one or both set at each of `ends`."""
        terminated, truncated, done = (
            ends & (flag | trailed & _after(flag)) for flag in (_flag(block, name) for name in FLAGS)
        )
        if "first" in block:
            inside = _after(~block["first"]) & ~trailed & ends
            self._reading.remark("a flag ends the episode, and its id goes on as a new one", block["row"][inside])
        if (limit := self._limit(block)) and (over := usable & (steps > limit)).any():
            problem = f"its episode goes on past the time limit of {limit}. Pass the right one as --time-limit."
            raise self._reading.error(block["row"][over.argmax()], problem)

        if "terminated" in block:
            if self._reading.options.episode_end == "terminated":
                terminated |= ends & ~truncated & (steps != limit)
            return terminated, truncated | (ends & ~terminated)
        if "done" in block and "truncated" in block:
            return done & ~truncated, truncated | (ends & ~done)
        unclear = (done if "done" in block else ends & ~truncated) & (steps != limit)
        if limit and not {"first", "done"} & block.keys():
            unclear &= trailed  # or else nothing ended it: the log just stops
        meaning = self._meaning(limit, steps[unclear])
        if meaning is None and unclear.any():
            raise self._unclear(steps[ends], bool({"first", *FLAGS} & block.keys()))
        terminated = unclear & (meaning == "terminated")
        return terminated, ends & ~terminated

    def _meaning(self, limit: int | None, lengths: np.ndarray) -> str | None:
        """How episodes of these lengths ended, whose flags do not say. None if nothing else says either."""
        if self._incoming.done_means and not limit and not self._has_hinted and (hint := _pile_up(lengths, 5)):
            self._has_hinted = True
            self._reading.note(
                f"All flagged episodes count as terminated{hint}. If that is a limit, pass --time-limit."
            )
        return self._incoming.done_means or self._reading.options.episode_end or ("terminated" if limit else None)

    def _unclear(self, lengths: np.ndarray, has_episodes: bool) -> OffrlError:
        if not has_episodes and len(lengths) == 1:
            return OffrlError(
                f"{self._reading.name} does not say where episodes end. Pass --episode or --terminated with a column, "
                "--one-step if each row is a whole episode, or --episode-end truncated if all rows are one."
            )
        hint = _pile_up(lengths, 2)
        return UnclearEndingError(
            f"{self._reading.name} does not say whether its episodes terminated or hit a time limit{hint}. "
            "Pass --time-limit N, --env ENV, or --episode-end terminated|truncated to `offrl convert`."
        )
