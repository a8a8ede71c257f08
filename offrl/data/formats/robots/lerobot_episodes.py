"""Opens the episodes of a LeRobot dataset as arrays: rows of its Parquet files, and spans of its videos."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby

import numpy as np

from offrl.data.formats.arrays import lazy, parquet
from offrl.data.formats.arrays.video import Video
from offrl.data.formats.robots.lerobot_metadata import Episode, Metadata
from offrl.data.ingest.incoming import Reading
from offrl.errors import OffrlError


class Episodes:
    """The episodes whose files have been downloaded, with the features of these `names`."""

    def __init__(self, metadata: Metadata, names: Sequence[str], reading: Reading) -> None:
        self._metadata = metadata
        self._reading = reading
        self._cameras = [name for name in names if metadata.features[name].dtype == "video"]
        self._columns = [name for name in names if name not in self._cameras]

        listed = metadata.episodes(self._cameras)
        self._listed_indices = {episode.index for episode in listed}
        self._episodes = self._downloaded(listed)
        self._note_unlisted_files(listed)
        self.rows = sum(episode.length for episode in self._episodes)
        self._frame_shapes = {
            camera: Video(path, metadata.fps).frame_shape() for camera, (path, _) in self._episodes[0].videos.items()
        }

    def _downloaded(self, listed: list[Episode]) -> list[Episode]:
        """Return the episodes that have all their files, and note the others."""
        is_present = cache(self._metadata.is_present)
        with_data = [episode for episode in listed if is_present(episode.data)]
        if not with_data:
            raise OffrlError(f"{listed[0].data} is missing, as are all other episodes. Download the dataset's data.")
        whole = [episode for episode in with_data if all(is_present(path) for path, _ in episode.videos.values())]
        if not whole:
            missing = next(path for path, _ in with_data[0].videos.values() if not is_present(path))
            raise OffrlError(
                f"{missing} is missing, and no episode has all its videos. Download them, or choose other "
                "observations with --obs, such as observation.state."
            )

        for before, after, what in [(listed, with_data, "data file"), (with_data, whole, "video")]:
            if left_out := sorted({episode.index for episode in before} - {episode.index for episode in after}):
                self._reading.notes.add(
                    f"{len(left_out):,} of the {len(listed):,} episodes are left out, because their {what} is "
                    f"missing ({', '.join(lazy.listed(map(str, left_out)))})."
                )
        return whole

    def _note_unlisted_files(self, listed: list[Episode]) -> None:
        found = set(self._metadata.folder.glob("data/*/[!.]*.parquet"))
        if unlisted := sorted(found - {episode.data for episode in listed}):
            names = ", ".join(lazy.listed(path.name for path in unlisted))
            self._reading.notes.add(f"These data files are left out, because the metadata does not list them: {names}.")

    def __iter__(self) -> Iterator[dict[str, lazy.Array]]:
        """Yield each episode's arrays by feature. No video is opened until its frames are read."""
        videos: dict[str, Video] = {}  # the latest of each camera, which the next episode may go on in
        for path, episodes in groupby(self._episodes, lambda episode: episode.data):
            file = parquet.File(path)
            spans = self._spans(file)
            columns = {name: self._column(file, name) for name in self._columns} if file.rows else {}
            timestamps = file.array("timestamp") if self._cameras else None
            for episode in episodes:
                start, stop = spans.get(episode.index, (0, 0))
                if stop - start != episode.length:
                    raise OffrlError(
                        f"{path} has {stop - start:,} rows of episode {episode.index}, and the metadata says "
                        f"{episode.length:,}. Copy or download the dataset again."
                    )
                if not episode.length:
                    continue
                arrays = {name: column.sliced(start, stop) for name, column in columns.items()}
                for camera, (video_path, offset) in episode.videos.items():
                    assert timestamps is not None
                    if camera not in videos or videos[camera].path != video_path:
                        videos[camera] = Video(video_path, self._metadata.fps)
                    times = timestamps.sliced(start, stop)
                    arrays[camera] = _frames(videos[camera], times, offset, self._frame_shapes[camera])
                yield arrays

    def _column(self, file: parquet.File, name: str) -> lazy.Array:
        feature = self._metadata.features[name]
        return file.images(name) if feature.dtype == "image" else file.array(name, feature.shape)

    def _spans(self, file: parquet.File) -> dict[int, tuple[int, int]]:
        """Return the first row of each episode in a file, and the one after its last. Check that they are in order."""
        spans: dict[int, tuple[int, int]] = {}
        last_frame = 0
        for index, start, frames in _runs(file):
            first_row, stop = spans.get(index, (start, start))
            steps = np.diff(frames, prepend=last_frame) if index in spans else np.diff(frames)
            if stop != start or not (steps > 0).all():
                raise OffrlError(
                    f"{file.path} has the rows of episode {index} out of order. "
                    'Sort them by "episode_index" and "frame_index".'
                )
            if (steps > 1).any():
                self._reading.notes.add(
                    '"frame_index" skips frames. The next row counts as the successor all the same.'
                )
            spans[index] = (first_row, start + len(frames))
            last_frame = frames[-1]

        if unlisted := sorted(spans.keys() - self._listed_indices):
            indices = ", ".join(lazy.listed(map(str, unlisted)))
            self._reading.notes.add(f"Episodes that the metadata does not list are left out ({indices}).")
        return spans


def _runs(file: parquet.File) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield stretches of rows that belong to one episode: its index, their first row, and their frame indices."""
    frame_indices = file.array("frame_index")
    start = 0
    for block in file.array("episode_index").blocks():
        for run in np.split(block, np.flatnonzero(block[1:] != block[:-1]) + 1):
            yield run[0].item(), start, frame_indices.read(start, start + len(run)).astype(np.float64)
            start += len(run)


def _frames(video: Video, timestamps: lazy.Array, offset: float, shape: tuple[int, ...]) -> lazy.Array:
    """Return the frames at an episode's timestamps, which count from second `offset` of the video."""

    def read(start: int, stop: int) -> np.ndarray:
        times = offset + timestamps.read(start, stop).astype(np.float64)
        if not np.isfinite(times).all():
            raise OffrlError(f"{timestamps.label} gives a time that is not finite. Correct it.")
        return video.read(times, shape)

    return lazy.Array(str(video.path), (len(timestamps), *shape), np.dtype(np.uint8), read)
