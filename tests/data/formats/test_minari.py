import io
import json
import shutil

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import offrl
from offrl import OffrlError
from offrl.data.dataset import store_of
from offrl.data.schema import limits
from offrl.data.schema.schema import EnvRecord

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
DISCRETE = {"type": "Discrete", "n": 2, "start": 0}
FRAME = {"type": "Box", "dtype": "uint8", "shape": [32, 32], "low": 0, "high": 255}
PAIR = {
    "type": "Tuple",
    "subspaces": [{"type": "Box", "dtype": "float64", "shape": [2, 1], "low": -np.inf, "high": np.inf}, DISCRETE],
}


def jpeg(shade, size=32):
    content = io.BytesIO()
    Image.new("L", (size, size), shade).save(content, "JPEG")
    return content.getvalue()


def write(root, stored="hdf5", episodes=2, frames=None, **metadata):
    """Episodes of 3 steps, of which the even ones terminate. obs[0] is 100 x episode + step."""
    (folder := root / "data").mkdir(parents=True)
    usual = {"total_episodes": episodes, "total_steps": 3 * episodes, "data_format": stored}
    usual |= {"observation_space": json.dumps(FRAME if frames else PAIR), "action_space": json.dumps(DISCRETE)}
    (folder / "metadata.json").write_text(json.dumps(usual | metadata))
    for index in range(episodes):
        place, side = (100.0 * index + np.arange(4)).repeat(2), np.array([0, 1, 0, 1])
        mask, last = np.array([1, 0, 1, 1, 1, 1, 0, 1], np.int8), np.arange(4) == 2
        steps = {"actions": side, "rewards": np.full(4, float(index))}
        steps |= {"terminations": last & (index % 2 == 0), "truncations": last & (index % 2 == 1)}
        if stored == "hdf5":
            with h5py.File(folder / "main_data.hdf5", "a") as file:
                group = file.create_group(f"episode_{index}")
                group.update({name: values[:3] for name, values in steps.items()})
                group.update({"infos/action_mask": mask.reshape(4, 2), "infos/other": side})
                if frames:
                    rows = [np.frombuffer(frame, np.uint8) for frame in frames]
                    ragged = h5py.vlen_dtype(np.uint8) if len(set(map(len, rows))) > 1 else None
                    group.create_dataset("observations", data=rows, dtype=ragged)
                else:
                    group.update({"observations/_index_0": place.reshape(4, 2, 1), "observations/_index_1": side})
            continue
        pair = pa.StructArray.from_arrays([pa.FixedSizeListArray.from_arrays(place, 2), side], ["0", "1"])
        infos = pa.StructArray.from_arrays([pa.FixedSizeListArray.from_arrays(mask, 2), side], ["action_mask", "other"])
        table = pa.table(steps | {"observations": frames or pair, "infos": infos})
        (folder / str(index)).mkdir()
        if stored == "parquet":
            pq.write_table(table, folder / str(index) / "part-0.parquet", row_group_size=3)
        else:
            with pa.ipc.new_file(folder / str(index) / "part-0.arrow", table.schema) as file:
                file.write_table(table, max_chunksize=3)
    return root


@pytest.mark.parametrize("stored", ["hdf5", "arrow", "parquet"])
def test_tuples_masks_and_episodes_in_numeric_order(stored, tmp_path, convert, small_blocks):
    data = convert(write(tmp_path / "in-v0", stored, episodes=11))
    rows, expected = data.transitions(), [100 * episode + step for episode in range(11) for step in range(3)]
    assert rows["obs"][0][:, 1, 0].tolist() == expected
    assert (rows["next_obs"][0] == rows["obs"][0] + 1).all()
    assert rows["next_action_mask"][:3].tolist() == [[1, 1], [1, 1], [0, 1]]
    assert data.episodes["terminated"].tolist() == [episode % 2 == 0 for episode in range(11)]
    assert offrl.info(data)["reading"]["unused"] == ["infos/other"]


@pytest.mark.parametrize(("stored", "tail"), [("hdf5", b""), ("hdf5", b"\0"), ("arrow", b""), ("parquet", b"")])
def test_jpeg_frames(stored, tail, tmp_path, convert):
    frames = [jpeg(shade).ljust(400, b"\0") for shade in (0, 80, 160, 240)]
    rows = convert(write(tmp_path / "in", stored, frames=[frames[0] + tail, *frames[1:]])).transitions()
    assert rows["next_obs"].mean(axis=(1, 2)).tolist() == [80, 160, 240] * 2


@pytest.mark.parametrize(
    ("frame", "message"), [(jpeg(0, 64), "64 by 64 pixels"), (b"text", "not a JPEG")], ids=["size", "text"]
)
def test_bad_frames(frame, message, tmp_path, convert):
    with pytest.raises(OffrlError, match=f'"episode_0/observations" row 3 .*{message}'):
        convert(write(tmp_path / "in", frames=[jpeg(0)] * 3 + [frame]))


def test_every_way_to_name_a_dataset(tmp_path, monkeypatch):
    root = write(tmp_path / ".minari" / "datasets" / "lab" / "toy-v0")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("MINARI_DATASETS_PATH", raising=False)
    for name in (root, root / "data", root / "data" / "main_data.hdf5", "lab/toy-v0"):
        assert len(offrl.open_dataset(name)) == 6
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root.parent))
    assert offrl.info("toy-v0")["format"] == "minari"
    with pytest.raises(OffrlError, match="does not exist"):
        offrl.open_dataset("lab/toy-v0")


def test_metadata_inside_the_hdf5_file(tmp_path, convert):
    folder = write(tmp_path / "in") / "data"
    metadata = json.loads((folder / "metadata.json").read_text())
    (folder / "metadata.json").unlink()
    with pytest.raises(OffrlError, match=r"metadata\.json is missing"):
        convert(tmp_path / "in")
    with h5py.File(folder / "main_data.hdf5", "r+") as file:
        file.attrs.update(metadata)
    assert len(convert(folder / "main_data.hdf5")) == 6


@pytest.mark.parametrize(
    ("change", "record"),
    [
        ({}, EnvRecord("Pendulum-v1")),
        (
            {"max_episode_steps": 40, "kwargs": {"g": 3.0, "render_mode": "human"}},
            EnvRecord("Pendulum-v1", {"max_episode_steps": 40, "g": 3.0}),
        ),
        ({"id": "Other-v0", "entry_point": "this:Env"}, EnvRecord("Other-v0", {"max_episode_steps": 200})),
        ({"entry_point": "this:Env"}, None),
        ({"id": "this:Pendulum-v1"}, None),
        ({"additional_wrappers": [{"name": "ClipAction"}]}, None),
    ],
)
def test_an_environment_is_recorded_only_if_its_id_names_it(change, record, tmp_path, convert):
    spec = json.dumps(json.loads(gym.spec("Pendulum-v1").to_json()) | change)
    assert store_of(convert(write(tmp_path / "in", env_spec=spec))).header.env == record


def nested(depth):
    return {"type": "Tuple", "subspaces": [nested(depth - 1)]} if depth else DISCRETE


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"observation_space": json.dumps({"type": "Text"})}, "has a Text part"),
        ({"observation_space": json.dumps(FRAME | {"shape": [10**6, 10**6]})}, "1,000,000,000,000 values"),
        ({"observation_space": json.dumps(nested(40))}, "levels of nesting"),
        ({"observation_space": "[" * 100_000}, "observation_space cannot be read"),
        ({"action_space": json.dumps({"type": "Tuple", "subspaces": [DISCRETE] * 2000})}, "parts or more"),
        ({"action_space": json.dumps({"type": "MultiBinary", "n": 3})}, "actions.*shape"),
        ({"total_episodes": 10**12}, "2.* is missing"),
        ({"total_episodes": "2"}, 'no count "total_episodes"'),
        ({"total_steps": 7}, "has 6 of its 7 steps"),
        ({"data_format": "lance"}, "data format 'lance'"),
    ],
)
@pytest.mark.parametrize("stored", ["hdf5", "arrow"])
def test_bad_metadata(stored, metadata, message, tmp_path, convert):
    with pytest.raises(OffrlError, match=message):
        convert(write(tmp_path / "in", stored, **metadata))


def test_oversized_metadata_is_not_parsed(tmp_path, convert):
    with (write(tmp_path / "in") / "data" / "metadata.json").open("r+b") as file:
        file.truncate(limits.MOST_LINE_BYTES + 1)
    with pytest.raises(OffrlError, match=r"metadata\.json has 67,108,865 bytes"):
        convert(tmp_path / "in")


@pytest.mark.parametrize(
    ("stored", "name"), [("hdf5", "main_data.hdf5"), ("arrow", "1/part-0.arrow"), ("parquet", "1/part-0.parquet")]
)
def test_half_a_file(stored, name, tmp_path, convert):
    file = write(tmp_path / "in", stored) / "data" / name
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(OffrlError, match=f"{name}.*cut short"):
        convert(tmp_path / "in")


def test_a_linked_episode_is_not_followed(tmp_path, convert):
    main = write(tmp_path / "in") / "data" / "main_data.hdf5"
    with h5py.File(main, "r+") as file:
        file.flush()
        shutil.copy(main, tmp_path / "other.h5")
        del file["episode_1"]
        file["episode_1"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "episode_1")
    with pytest.raises(OffrlError, match=r"episode_1.* is a link"):
        convert(tmp_path / "in")


def test_options_that_contradict_the_metadata(tmp_path, convert):
    with pytest.raises(OffrlError, match="Leave out --actions"):
        convert(write(tmp_path / "in"), actions="continuous")
    with pytest.raises(OffrlError, match="Pass the --env that the data came from"):
        convert(tmp_path / "in", env="CartPole-v1")


def test_episodes_in_a_file_of_another_name_are_explained(tmp_path, convert):
    loose = (write(tmp_path / "in") / "data" / "main_data.hdf5").rename(tmp_path / "episodes.hdf5")
    with pytest.raises(OffrlError, match=r"episodes\.hdf5 looks like the main_data\.hdf5 of a Minari dataset"):
        convert(loose)
