"""Reads the `meta` folder of a LeRobot dataset: its features, its episodes, and the files that they lie in."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from offrl.data.formats.arrays import lazy
from offrl.data.schema import limits
from offrl.errors import OffrlError

INFO = "meta/info.json"
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?[0-9]{1,2})?d)?\}")  # as in {video_key} and {episode_index:06d}
_FAULTS = (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError)  # of metadata of another form


@dataclass(frozen=True)
class Feature:
    """A column of the dataset, or a camera."""

    dtype: str  # that of NumPy, or "video", "image" or "string"
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Episode:
    """Where an episode lies. The files may not have been downloaded."""

    index: int
    length: int
    data: Path
    videos: dict[str, tuple[Path, float]]  # for each camera a file, and the second at which the episode starts in it


class Metadata:
    """The description of a dataset of version 2 or 3."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._info_path = folder / INFO
        # In Hugging Face's cache every file is a link into one folder of contents.
        self._allowed_folders = [folder.resolve(), self._info_path.resolve().parent]
        with lazy.explained(self._info_path, _FAULTS):
            limits.within(self._info_path.stat().st_size, limits.MOST_LINE_BYTES, self._info_path, "bytes of metadata")
            self._info = limits.metadata(self._info_path.read_bytes(), self._info_path)
            version = str(self._info["codebase_version"])
            self._major_version = version.removeprefix("v").partition(".")[0]
            if self._major_version not in ("2", "3"):
                raise OffrlError(f"{folder} is of LeRobot's version {version}. offrl reads versions 2 and 3.")

            limits.within(len(self._info["features"]), limits.MOST_COLUMNS, self._info_path, "features")
            self.features = {name: self._feature(name, spec) for name, spec in self._info["features"].items()}
            self.tasks = int(self._info.get("total_tasks") or 0)
            self.fps = float(self._info["fps"])
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")

    def _feature(self, name: str, spec: dict[str, Any]) -> Feature:
        shape = tuple(spec.get("shape") or ())
        if "/" in name or not all(isinstance(size, int) and size >= 0 for size in shape):
            raise ValueError(f'"{name}" with the shape {shape} is no feature')
        return Feature(str(spec["dtype"]), shape)

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        """List the episodes in order, with the videos of these cameras."""
        listed = self._episodes_of_v2(cameras) if self._major_version == "2" else self._episodes_of_v3(cameras)
        by_index: dict[int, Episode] = {}
        for episode in listed:
            if by_index.setdefault(episode.index, episode) != episode:
                raise OffrlError(f"{self.folder / 'meta'} lists two episodes as number {episode.index}. Remove one.")
        if not by_index:
            raise OffrlError(f"{self.folder / 'meta'} lists no episodes. Copy or download the dataset again.")
        return [by_index[index] for index in sorted(by_index)]

    def _episodes_of_v2(self, cameras: Sequence[str]) -> Iterator[Episode]:
        """Yield episodes that have a file of their own, and a video for each camera."""
        path = self.folder / "meta/episodes.jsonl"
        with lazy.explained(self._info_path, _FAULTS):
            chunk_size = max(int(self._info["chunks_size"]), 1)
        with lazy.explained(path, _FAULTS), path.open("rb") as content:
            while line := content.readline(limits.MOST_LINE_BYTES + 1):
                if not line.strip():
                    continue
                entry = limits.metadata(line, path)
                index = int(entry["episode_index"])
                place = {"episode_index": index, "episode_chunk": index // chunk_size}
                videos = {camera: (self._path("video_path", video_key=camera, **place), 0.0) for camera in cameras}
                yield Episode(index, int(entry["length"]), self._path("data_path", **place), videos)

    def _episodes_of_v3(self, cameras: Sequence[str]) -> Iterator[Episode]:
        """Yield episodes that share their files with others."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        def place(entry: dict[str, Any], prefix: str) -> dict[str, int]:
            return {name: int(entry[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}

        def video(entry: dict[str, Any], camera: str) -> tuple[Path, float]:
            file = self._path("video_path", video_key=camera, **place(entry, f"videos/{camera}"))
            return file, float(entry[f"videos/{camera}/from_timestamp"])

        for path in sorted(self.folder.glob("meta/episodes/*/[!.]*.parquet")):
            with lazy.explained(path, (*_FAULTS, pa.ArrowException)), pq.ParquetFile(path) as file:
                # Only plain numbers, as a value of an extension type may be unpickled when it is looked at.
                columns = [field.name for field in file.schema_arrow if pa.types.is_primitive(field.type)]
                for batch in file.iter_batches(columns=columns, use_threads=False):
                    for entry in batch.to_pylist():
                        data = self._path("data_path", **place(entry, "data"))
                        videos = {camera: video(entry, camera) for camera in cameras}
                        yield Episode(int(entry["episode_index"]), int(entry["length"]), data, videos)

    def _path(self, key: str, **values: int | str) -> Path:
        """Fill in one of the path templates. `str.format` is not used, as it would follow attributes too."""
        template = self._info.get(key)
        label = f'{self._info_path}: "{key}"'
        if not isinstance(template, str) or set("{}\0") & set(_PLACEHOLDER.sub("", template)):
            raise OffrlError(
                f"{label} is {template!r}. It must be a path with plain placeholders, such as {{name:03d}}."
            )

        def fill(placeholder: re.Match[str]) -> str:
            if placeholder[1] not in values:
                raise OffrlError(f"{label} has {placeholder[0]}, and can have only {', '.join(values)}. Correct it.")
            return format(values[placeholder[1]], placeholder[2] or "")

        relative = PurePosixPath(_PLACEHOLDER.sub(fill, template))
        if relative.is_absolute() or ".." in relative.parts:
            raise OffrlError(f"{label} leads to {relative}, outside the dataset. offrl reads only what is inside it.")
        return self.folder / relative

    def is_present(self, path: Path) -> bool:
        """Say whether one of the dataset's files has been downloaded. Raise if it is a link to somewhere else."""
        with lazy.explained(path, (OSError,)):
            if not path.is_file():
                return False
        if not any(path.resolve().is_relative_to(folder) for folder in self._allowed_folders):
            raise OffrlError(f"{path} is a link that leads outside the dataset. Put the file itself there.")
        return True
