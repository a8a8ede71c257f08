"""Reads LeRobot's datasets of versions 2 and 3: a folder of metadata, Parquet files and videos."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from offrl.data.formats import flat
from offrl.data.formats.arrays import lazy
from offrl.data.formats.robots import common
from offrl.data.formats.robots.lerobot_metadata import INFO, Metadata
from offrl.data.ingest.incoming import Incoming, Reading

_INDICES = ("timestamp", "frame_index", "episode_index", "index")
_REWARDS = ("next.reward", "reward")
_SUCCESS = "next.success"


def matches(path: Path) -> bool:
    return path.is_dir() and (path / INFO).is_file()


def read(path: Path, reading: Reading) -> Incoming:
    from offrl.data.formats.robots.lerobot_episodes import Episodes  # which imports Arrow

    metadata = Metadata(path)
    numeric = [name for name, feature in metadata.features.items() if feature.dtype not in ("string", "language")]
    obs = common.choose(reading, "obs", numeric, _usual_observations(metadata, numeric))
    action = common.choose(reading, "action", numeric, _usual_actions(numeric))
    columns = common.obs_columns(reading, obs)
    if reward := next((name for name in _REWARDS if name in numeric), None):
        columns["reward"] = reward
    has_success = _SUCCESS in numeric
    used = [*columns.values(), *action]
    if has_success:
        used.append(_SUCCESS)
    episodes = Episodes(metadata, used, reading)

    if not common.ends_by_option(reading):
        _note_endings(reading, has_success)
    if metadata.tasks > 1 and "task_index" not in obs:
        reading.notes.add(
            f"There are {metadata.tasks:,} tasks. For a policy to tell them apart, add task_index to --obs."
        )

    def segments() -> Iterator[lazy.Segment]:
        for arrays in episodes:
            segment = {column: arrays[name] for column, name in columns.items()}
            segment["action"] = lazy.joined([arrays[name] for name in action])
            rows = len(segment["action"])
            terminated = has_success and common.last_flag(arrays[_SUCCESS], rows)
            if reward and not terminated and not common.ends_by_option(reading):
                _note_lost_reward(reading, arrays[reward])
            yield segment | common.episode_marks(reading, rows, terminated)

    unused = flat.unused(list(metadata.features), *used, *_INDICES)
    return common.incoming(reading, "lerobot", segments, episodes.rows, {"obs": obs, "action": action}, unused)


def _usual_observations(metadata: Metadata, names: Sequence[str]) -> list[str]:
    """Return the features named `observation...`, or else the cameras and the state, as openpi names them."""
    if named := [name for name in names if name.startswith("observation")]:
        return named
    cameras = [name for name in names if metadata.features[name].dtype in ("video", "image")]
    return cameras + flat.usual_among("obs", names)


def _usual_actions(names: Sequence[str]) -> list[str]:
    return flat.usual_among("action", names) or [name for name in names if name.startswith("action.")]


def _note_endings(reading: Reading, has_success: bool) -> None:
    """Say how episodes end. `next.done` cannot tell: LeRobot sets it at time limits too, and sometimes repeats it."""
    if has_success:
        rule = f'An episode counts as terminated if "{_SUCCESS}" is set in its last row, and otherwise as cut off.'
    else:
        rule = f'There is no "{_SUCCESS}", so each episode counts as cut off.'
    reading.notes.add(f"{rule} To change that, pass --episode-end or --time-limit.")


def _note_lost_reward(reading: Reading, rewards: lazy.Array) -> None:
    """Note if a cut-off episode earns a reward in its last row, which may be the only one that it has."""
    if rewards.read(len(rewards) - 1, len(rewards)).any():
        reading.notes.add(
            "Some cut-off episodes have a reward in their last row, which is lost with that row. "
            "If they ended there, pass --episode-end terminated."
        )
