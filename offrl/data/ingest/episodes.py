"""Assembles a reader's rows into whole episodes: decides where each one ends, and how."""

from collections.abc import Generator, Iterator

import numpy as np

from offrl.data.ingest.dropped import DroppedEpisodes
from offrl.data.ingest.finals import Boundaries, differs_from_following, of_following_row, of_previous_row, split_finals
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.ingest.tagging import EpisodeTags
from offrl.data.schema import limits
from offrl.data.schema.spaces import Columns
from offrl.data.store.lost_rows import LAST_ROW, ONLY_ROW
from offrl.errors import OffrlError

FLAGS = ("terminated", "truncated", "done")
LOOKAHEAD = 3  # what becomes of a row depends on no later row than this
# How many episodes must share the greatest length, for a note or an error to point that out as a likely time limit.
_LEAST_TIES_FOR_NOTE = 5
_LEAST_TIES_FOR_ERROR = 2


class UnclearEndingError(OffrlError):
    """The source does not tell termination from a time limit, and no option does."""


class Assembler:
    """Iterates over `(rows, finals)` as a `Writer` takes them. `rows["row"]` has their numbers in the source."""

    def __init__(self, incoming: Incoming, reading: Reading) -> None:
        self._incoming = incoming
        self._reading = reading
        self._obs_columns = [name for name in incoming.schema.observed() if name != "action_mask"]
        self._dropped_episodes = DroppedEpisodes(incoming.schema.has_reward)
        self._episode_tags = EpisodeTags(incoming.tags, reading)
        self._has_hinted_at_limit = False
        self._earlier_steps = 0  # of an episode so long that its start has been passed on already

    def __iter__(self) -> Iterator[tuple[Columns, Columns]]:
        waiting: list[Columns] = []
        rows_read = 0
        new_bytes = 0
        for block in self._incoming.blocks:
            rows = len(block[self._obs_columns[0]])
            if not self._incoming.schema.has_reward:
                block = block | {"reward": np.zeros(rows)}
            if rows:
                waiting.append({"row": np.arange(rows_read, rows_read + rows)} | block)
            rows_read += rows
            new_bytes += _size_in_bytes(block)

            if new_bytes >= limits.BLOCK_BYTES // 2:
                rest = yield from self._assemble(waiting, is_last=False)
                waiting = [rest]
                # Counting what is held against the next round keeps a long wait from being joined over and over.
                new_bytes = -_size_in_bytes(rest)
        if waiting:
            yield from self._assemble(waiting, is_last=True)
        self._dropped_episodes.report(self._reading.notes)

    def _assemble(self, blocks: list[Columns], is_last: bool) -> Generator[tuple[Columns, Columns], None, Columns]:
        """Yield the rows that no later row can affect, and return the others."""
        block = {name: np.concatenate([part[name] for part in blocks]) for name in blocks[0]}
        starts = self._starts(block)
        steps = self._steps(starts)

        stop = len(starts) if is_last else int(np.flatnonzero(starts)[-1])
        if stop == 0 and not self._reading.options.drop_incomplete:
            stop = max(len(starts) - LOOKAHEAD, 0)
        if stop:
            yield self._transitions(block, starts, steps, stop)
            self._earlier_steps = 0 if is_last else int(steps[stop]) - 1
        return {name: column[stop:] for name, column in block.items()}

    def _time_limit(self, block: Columns) -> int | None:
        """Return the time limit to apply. A source that flags its own time limits knows better, and gets none."""
        flags_time_limits = "truncated" in block and ("terminated" in block or "done" in block)
        return None if flags_time_limits else self._reading.limit

    def _starts(self, block: Columns) -> np.ndarray:
        """Flag the rows that begin an episode."""
        limit = self._time_limit(block)
        has_ids = "first" in block
        has_flags = any(name in block for name in FLAGS)
        after_flag = of_previous_row(_any_set(block, *FLAGS))
        obs_only = _any_set(block, "obs_only")

        # A row with no action closes its episode after a flag, or wherever nothing else could mark the end.
        may_end_unmarked = not has_ids and (limit is not None or not has_flags)
        closes = obs_only & (after_flag | may_end_unmarked)
        starts = _any_set(block, "first") | (after_flag & ~obs_only) | of_previous_row(closes)
        starts[0] = True

        if limit and not has_ids:
            starts |= ((self._steps(starts) - 1) % limit == 0) & ~obs_only
        return starts

    def _steps(self, starts: np.ndarray) -> np.ndarray:
        """Return each row's step in its episode, counted from 1."""
        index = np.arange(len(starts))
        first_row = np.maximum.accumulate(np.where(starts, index, 0))
        return index - first_row + 1 + np.where(first_row == 0, self._earlier_steps, 0)

    def _transitions(self, block: Columns, starts: np.ndarray, steps: np.ndarray, stop: int) -> tuple[Columns, Columns]:
        """Return `(rows, finals)` for the rows before `stop`, and report those that give no transition."""
        reading = self._reading
        numbers = block["row"]
        obs_only = _any_set(block, "obs_only")
        closes = of_following_row(starts, last=True)

        usable = self._in_complete_episodes(block, starts, obs_only & ~closes, stop)
        reading.notes.remark("an episode's only row, with no action", numbers[usable & obs_only & starts], dropped=True)
        usable &= ~obs_only

        final_follows = of_following_row(obs_only) & ~closes
        ends = usable & (closes | final_follows)
        self._report_flags_within_ids(block, ends & ~final_follows)
        self._check_time_limit(block, steps, usable)
        terminated, truncated = self._endings(block, ends, final_follows, steps)

        has_successors = any(name.startswith("next_obs") for name in block)
        has_next = block.get("has_next", np.full(len(ends), has_successors))
        truncated |= self._jumps(block, usable & has_next & ~ends)

        boundaries = Boundaries(starts, terminated, truncated, has_next, final_follows)
        no_successor, alone = boundaries.without_successor()
        reading.notes.remark(LAST_ROW, numbers[no_successor & ~alone], dropped=True)
        reading.notes.remark(ONLY_ROW, numbers[alone], dropped=True)
        tag_names = [tag.array for tag in self._incoming.tags]
        rows, finals = split_finals(self._incoming.schema, block, usable, boundaries, tag_names)
        return rows, finals | self._episode_tags(rows)

    def _in_complete_episodes(self, block: Columns, starts: np.ndarray, no_action: np.ndarray, stop: int) -> np.ndarray:
        """Flag the rows before `stop` whose episode lacks no value. `no_action` marks empty actions in mid-episode."""
        before_stop = np.arange(len(starts)) < stop
        no_action = no_action & before_stop
        if no_action.any() and not self._reading.options.drop_incomplete:
            raise self._reading.error(
                block["row"][no_action.argmax()],
                "the action is empty in mid-episode. Fill it, or pass --drop-incomplete to skip those episodes.",
            )

        episode = np.cumsum(starts)
        lacks_value = no_action | _any_set(block, "incomplete")
        dropped = before_stop & np.isin(episode, episode[lacks_value])
        self._reading.notes.remark("in an episode that lacks a value", block["row"][dropped], dropped=True)
        if self._reading.options.drop_incomplete:
            is_step = before_stop & (no_action | ~_any_set(block, "obs_only"))
            self._dropped_episodes.add(episode[is_step], block["reward"][is_step], dropped[is_step])
        return before_stop & ~dropped

    def _report_flags_within_ids(self, block: Columns, ends: np.ndarray) -> None:
        if "first" in block:
            id_goes_on = ends & of_following_row(~block["first"])
            self._reading.notes.remark(
                "a flag ends the episode, and its id goes on as a new one", block["row"][id_goes_on]
            )

    def _check_time_limit(self, block: Columns, steps: np.ndarray, usable: np.ndarray) -> None:
        limit = self._time_limit(block)
        if not limit:
            return
        past_limit = usable & (steps > limit)
        if past_limit.any():
            problem = f"its episode goes on past the time limit of {limit}. Pass the right one as --time-limit."
            raise self._reading.error(block["row"][past_limit.argmax()], problem)

    def _jumps(self, block: Columns, checked: np.ndarray) -> np.ndarray:
        """Flag and report those of the `checked` rows whose stated successor is not the following row."""
        if not checked.any():
            return checked
        schema = self._incoming.schema
        jumps = checked & np.any([differs_from_following(schema, block, name) for name in self._obs_columns], axis=0)
        what = "its next observation is not the following row's, so the episode is cut there"
        self._reading.notes.remark(what, block["row"][jumps])
        return jumps

    def _endings(
        self, block: Columns, ends: np.ndarray, final_follows: np.ndarray, steps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `terminated` and `truncated`, with one or both set at each of `ends`."""

        def set_at_ends(name: str) -> np.ndarray:
            """Say of each episode whether a flag is set on its last step, or on the row of its final observation."""
            flag = _any_set(block, name)
            return ends & (flag | (final_follows & of_following_row(flag)))

        terminated = set_at_ends("terminated")
        truncated = set_at_ends("truncated")
        done = set_at_ends("done")
        limit = self._time_limit(block)
        not_at_limit = steps != limit  # every row, if there is none

        if "terminated" in block:
            if self._reading.options.episode_end == "terminated":
                terminated |= ends & ~truncated & not_at_limit
            return terminated, truncated | (ends & ~terminated)
        if "done" in block and "truncated" in block:
            return done & ~truncated, truncated | (ends & ~done)

        unclear = done if "done" in block else ends & ~truncated
        unclear = unclear & not_at_limit
        if limit and "first" not in block and "done" not in block:
            unclear &= final_follows  # or else nothing ended it: the log just stops
        self._hint_at_time_limit(limit, steps[unclear])
        meaning = self._meaning_of_unclear_ends(limit)
        if meaning is None and unclear.any():
            raise self._unclear_ending_error(block, steps[ends])
        terminated = unclear & (meaning == "terminated")
        return terminated, ends & ~terminated

    def _meaning_of_unclear_ends(self, limit: int | None) -> str | None:
        """Say how the episodes ended whose flags do not tell. Return None if nothing else tells either."""
        if self._incoming.done_means:
            return self._incoming.done_means
        if self._reading.options.episode_end:
            return self._reading.options.episode_end
        return "terminated" if limit else None

    def _hint_at_time_limit(self, limit: int | None, lengths: np.ndarray) -> None:
        """Note, once, if many of the episodes that are taken as terminated have the greatest length."""
        if limit or self._has_hinted_at_limit or not self._incoming.done_means:
            return
        if hint := _describe_longest(lengths, _LEAST_TIES_FOR_NOTE):
            self._has_hinted_at_limit = True
            self._reading.notes.add(
                f"All flagged episodes count as terminated{hint}. If that is a limit, pass --time-limit."
            )

    def _unclear_ending_error(self, block: Columns, lengths: np.ndarray) -> OffrlError:
        marks_episodes = any(name in block for name in ("first", *FLAGS))
        if not marks_episodes and len(lengths) == 1:
            return OffrlError(
                f"{self._reading.name} does not say where episodes end. Pass --episode or --terminated with a column, "
                "--one-step if each row is a whole episode, or --episode-end truncated if all rows are one."
            )
        hint = _describe_longest(lengths, _LEAST_TIES_FOR_ERROR)
        return UnclearEndingError(
            f"{self._reading.name} does not say whether its episodes terminated or hit a time limit{hint}. "
            "Pass --time-limit N, --env ENV, or --episode-end terminated|truncated to `offrl convert`."
        )


def _size_in_bytes(block: Columns) -> int:
    return sum(column.nbytes for column in block.values())


def _any_set(block: Columns, *names: str) -> np.ndarray:
    """Flag the rows where any of these columns is set. One that the block lacks is not."""
    found = np.zeros(len(block["row"]), bool)
    for name in names:
        if name in block:
            found = np.logical_or(found, block[name])
    return found


def _describe_longest(lengths: np.ndarray, least: int) -> str:
    """Return words for a message if at least `least` episodes share the greatest length, and that is above 1."""
    count = int((lengths == lengths.max(initial=2)).sum())
    if count < least:
        return ""
    return f" ({count} of the first {len(lengths)} have exactly {lengths.max()} steps)"
