"""LeRobot's datasets of versions 2 and 3, written here as LeRobot lays them out, and a real one."""

import io
import json
import shutil
import sys
import tracemalloc

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box
from PIL import Image

import offrl
from offrl import OffrlError

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
CAMERA = "observation.images.top"
STATE = "observation.state"
FPS = 2
LENGTHS = (4, 14, 3)
TEMPLATES = {
    2: {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
    3: {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}


def picture(index, size=(16, 24)):
    """The frame of a row: its green is 10 x the row's index in the dataset, and it has more blue than red."""
    return np.full((*size, 3), (40, 10 * index % 256, 160), np.uint8)


def write_video(path, indices, size=(16, 24)):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"g": "4", "crf": "5", "preset": "veryfast"})
        stream.height, stream.width = size
        for index in indices:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(index, size), format="rgb24")))
        container.mux(stream.encode())


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5)


def png(index):
    content = io.BytesIO()
    Image.fromarray(picture(index)).save(content, "PNG")
    return {"bytes": content.getvalue(), "path": f"frame_{index}.png"}


def make(folder, version, camera="video", lengths=LENGTHS, size=(16, 24)):
    """The state is (episode, frame). Episode 1 succeeds, and `next.done` is set in every episode's last two rows."""
    rows = []
    for episode, length in enumerate(lengths):
        for frame in range(length):
            row = {"episode_index": episode, "frame_index": frame, "timestamp": frame / FPS, "index": len(rows)}
            row |= {STATE: [float(episode), float(frame)], "action": [len(rows) / 10, -1.0]}
            row |= {"next.reward": float(frame), "next.done": frame >= length - 2}
            row |= {"next.success": episode == 1 and frame >= length - 2}
            rows.append(row | ({CAMERA: png(len(rows))} if camera == "image" else {}))

    features = {name: {"dtype": "float32", "shape": [np.size(value)]} for name, value in rows[0].items()}
    features[CAMERA] = {"dtype": camera, "shape": [3, *size]}
    info = {"codebase_version": f"v{version}.0", "fps": FPS, "chunks_size": 2, "features": features}
    (folder / "meta").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps(info | TEMPLATES[version]))

    def write_files(data_rows, video_rows, data_place, video_place):
        write_table(folder / TEMPLATES[version]["data_path"].format(**data_place), data_rows)
        if camera == "video":
            path = folder / TEMPLATES[version]["video_path"].format(video_key=CAMERA, **video_place)
            write_video(path, [row["index"] for row in video_rows], size)

    def rows_of(*episodes):
        return [row for row in rows if row["episode_index"] in episodes]

    entries = [{"episode_index": episode, "length": length} for episode, length in enumerate(lengths)]
    if version == 2:
        (folder / "meta/episodes.jsonl").write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
        for episode in range(len(lengths)):
            place = {"episode_index": episode, "episode_chunk": episode // 2}
            write_files(rows_of(episode), rows_of(episode), place, place)
        return folder

    # Data and videos roll over into a second file at different episodes.
    for file, (in_data, in_video) in enumerate([((0, 1), (0,)), ((2,), (1, 2))]):
        place = {"chunk_index": 0, "file_index": file}
        write_files(rows_of(*in_data), rows_of(*in_video), place, place)
    for entry, data, video, start in zip(entries, [0, 0, 1], [0, 1, 1], [0, 0, lengths[1] / FPS], strict=True):
        entry |= {"data/chunk_index": 0, "data/file_index": data, f"videos/{CAMERA}/from_timestamp": float(start)}
        entry |= {f"videos/{CAMERA}/chunk_index": 0, f"videos/{CAMERA}/file_index": video}
    write_table(folder / "meta/episodes/chunk-000/file-000.parquet", entries)
    return folder


@pytest.fixture
def v2(tmp_path):
    return make(tmp_path / "robot", 2)


def edit_info(folder, **changes):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_rows(folder, change):
    path = folder / "data/chunk-000/episode_000000.parquet"
    write_table(path, change(pq.read_table(path).to_pylist()))


def notes(data):
    return " ".join(offrl.info(data)["reading"]["notes"])


def frame_indices(frames):
    return np.rint(frames[..., 1].mean(axis=(1, 2)) / 10).tolist()


@pytest.mark.parametrize("camera", ["video", "image"])
@pytest.mark.parametrize("version", [2, 3])
def test_each_row_gets_its_frame_and_only_a_success_terminates(version, camera, tmp_path, convert, small_blocks):
    data = convert(make(tmp_path / "robot", version, camera))
    rows = data.transitions()
    kept = [0, 1, 2, *range(4, 18), 18, 19]
    assert data.episodes[["length", "terminated"]].values.tolist() == [[3, False], [14, True], [2, False]]
    assert rows["action"][:, 0] == pytest.approx(np.array(kept) / 10)
    assert rows["reward"].tolist() == rows["obs"][STATE][:, 1].tolist() == [0, 1, 2, *range(14), 0, 1]
    assert frame_indices(rows["obs"][CAMERA]) == kept
    assert frame_indices(rows["next_obs"][CAMERA][[2, -1]]) == [3, 20]
    assert rows["obs"][CAMERA][5] == pytest.approx(picture(6).astype(float), abs=4)
    assert "reward in their last row" in notes(data)
    assert offrl.info(data)["reading"]["unused"] == ["next.done"]


def test_an_episode_is_found_in_the_middle_of_a_video(tmp_path, convert):
    folder = make(tmp_path / "robot", 3)
    (folder / "data/chunk-000/file-000.parquet").unlink()
    data = convert(folder, obs="*.top")
    assert frame_indices(data.transitions()["obs"]) == [18, 19]
    assert "2 of the 3 episodes are left out, because their data file is missing (0, 1)" in notes(data)


def test_options_say_how_episodes_end(v2, convert):
    assert convert(v2, obs=STATE, episode_end="terminated").episodes["length"].tolist() == [4, 14, 3]
    assert convert(v2, obs=STATE, time_limit=14).episodes["terminated"].tolist() == [True, False, True]


def test_the_state_needs_no_video_and_no_decoder(v2, convert, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(OffrlError, match="needs PyAV unless --obs leaves it out. Run `pip install av`"):
        convert(v2)
    shutil.rmtree(v2 / "videos")
    with pytest.raises(OffrlError, match="episode_000000.mp4 is missing.*--obs"):
        convert(v2)
    assert convert(v2, obs=STATE).observation_space == Box(-np.inf, np.inf, (2,), np.float64)


def test_what_is_left_out_is_named(v2, convert):
    (v2 / f"videos/chunk-000/{CAMERA}/episode_000001.mp4").unlink()
    listing = v2 / "meta/episodes.jsonl"
    listing.write_text("\n".join(listing.read_text().splitlines()[:2]))
    data = convert(v2)
    assert len(data) == 3
    assert "because their video is missing (1)" in notes(data)
    assert "does not list them: episode_000002.parquet" in notes(data)


def test_a_saved_mapping_reads_the_same(v2, convert, tmp_path):
    first = convert(v2, obs="observation.*", action=["action", STATE], image_size="8x12", save_mapping=tmp_path / "m")
    assert first.observation_space[CAMERA].shape == (8, 12, 3)
    assert first.transitions()["action"][1].tolist() == [0.1, -1, 0, 1]
    fingerprint = first.fingerprint
    assert convert(v2, mapping=tmp_path / "m").fingerprint == fingerprint


def test_large_frames_are_shrunk_a_few_at_a_time(tmp_path, convert):
    folder = make(tmp_path / "robot", 2, lengths=[70], size=(480, 640))  # 65 MB of pixels
    tracemalloc.start()
    convert(folder, image_size=16)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40e6


def test_links_are_followed_only_into_the_cache_of_hugging_face(v2, convert, tmp_path):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    for number, file in enumerate([v2 / "data/chunk-000/episode_000000.parquet", v2 / "meta/info.json"]):
        if number:
            with pytest.raises(OffrlError, match="is a link that leads outside"):
                convert(v2)
        file.symlink_to(file.rename(blobs / str(number)))
    assert len(convert(v2)) == 19


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_path": "../other/{episode_index}.parquet"}, "outside the dataset"),
        ({"video_path": "/{video_key}.mp4"}, "outside the dataset"),
        ({"data_path": "{episode_index.__class__}"}, "plain placeholders"),
        ({"data_path": "{episode_index:0999999999d}"}, "plain placeholders"),
        ({"data_path": "{other}"}, "can have only episode_index, episode_chunk"),
        ({"video_path": None}, '"video_path" is None'),
        ({"codebase_version": "v1.6"}, "reads versions 2 and 3"),
        ({"fps": 0}, "fps is 0"),
        ({"features": {"action": {"shape": [2]}}}, "info.json cannot be read: it has no 'dtype'"),
    ],
)
def test_bad_metadata_is_refused(change, message, v2, convert):
    edit_info(v2, **change)
    with pytest.raises(OffrlError, match=message):
        convert(v2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[:3], "has 3 rows of episode 0, and the metadata says 4"),
        (lambda rows: rows[::-1], "out of order"),
        (lambda rows: [*rows[:3], rows[3] | {STATE: [1.0, None]}], "row 3 has an empty value"),
        (lambda rows: [*rows[:2], rows[2] | {STATE: [1.0]}, rows[3] | {STATE: [1.0] * 3}], "different lengths"),
        (lambda rows: [row | {"action": [1.0]} for row in rows], r"says the shape \(2,\)"),
        (lambda rows: [*rows[:3], rows[3] | {"timestamp": 2.0}], "no frame at 2.000 s"),
    ],
)
def test_bad_rows_are_refused(change, message, v2, convert):
    edit_rows(v2, change)
    with pytest.raises(OffrlError, match=message):
        convert(v2)


def test_a_video_must_be_a_whole_mp4(v2, convert):
    video = v2 / f"videos/chunk-000/{CAMERA}/episode_000000.mp4"
    shutil.copy(video, video.with_name("other.mp4"))
    for content in [video.read_bytes()[:300], b"ffconcat version 1.0\nfile other.mp4\n"]:
        video.write_bytes(content)
        with pytest.raises(OffrlError, match="episode_000000.mp4 cannot be read"):
            convert(v2)


def test_the_real_sample_has_its_known_sums(samples, convert):
    data = convert(samples / "public/lerobot_g1", obs=STATE, episode_end="terminated")
    rows = data.transitions()
    assert data.episodes["length"].tolist() == [343, 357]
    assert rows["obs"].sum(dtype=np.float64) == pytest.approx(5588.943, abs=1e-3)
    assert rows["action"].sum(dtype=np.float64) == pytest.approx(5531.248, abs=1e-3)


def test_the_real_sample_trains_bc_from_its_video(samples, convert, tmp_path):
    one_video = shutil.ignore_patterns("episode_000004.mp4")  # decoding takes most of the time
    folder = shutil.copytree(samples / "public/lerobot_g1", tmp_path / "robot", ignore=one_video)
    data = convert(folder, obs="observation.images.*", image_size="24x32")
    assert data.episodes[["length", "truncated"]].values.tolist() == [[342, True]]
    run = offrl.train("bc", data=data, out=tmp_path / "run", updates=60, batch_size=16, threads=1, progress=False)
    rows = data.transitions()
    error = np.mean((offrl.load_policy(run).act(rows["obs"]) - rows["action"]) ** 2)
    assert error < 0.7 * rows["action"].var(axis=0).mean()  # which the best constant action would have
