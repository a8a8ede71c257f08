"""RLlib's logs, laid out as its `OfflineSingleAgentEnvRunner` and `JsonWriter` write them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import offrl

STEPS = {
    "eps_id": ["a1", "a1"],
    "agent_id": [None, None],
    "obs": [[1.0, 0, 0], [2.0, 0, 0]],
    "actions": [0, 1],
    "rewards": [1.0, 2.0],
    "new_obs": [[2.0, 0, 0], [3.0, 0, 0]],
    "terminateds": [False, True],
    "truncateds": [False, False],
    "action_logp": [-0.5, -0.25],
}
PACKED = "BCJNGGhAmgAAAAAAAAA="


class Pickled(pa.ExtensionType):
    """Stands in for Ray's type of that name, whose cells load their pickles when they are looked at."""

    def __init__(self):
        super().__init__(pa.large_binary(), "ray.data.arrow_pickled_object")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


OBJECTS = pa.ExtensionArray.from_storage(Pickled(), pa.array([b"\x80\x04K\x01."] * 2, pa.large_binary()))


def parquet(path, columns):
    pq.write_table(pa.table(columns), path / "run.parquet")
    return path / "run.parquet"


def test_steps_in_parquet_convert_and_unused_pickles_are_left_alone(convert, tmp_path):
    rows = convert(parquet(tmp_path, STEPS | {"infos": OBJECTS})).transitions()
    assert (rows["obs"].tolist(), rows["next_obs"].tolist()) == (STEPS["obs"], STEPS["new_obs"])
    assert (rows["action"].tolist(), rows["terminated"].tolist()) == ([0, 1], [False, True])


@pytest.mark.parametrize("name", ["obs", "actions"])
@pytest.mark.parametrize(
    "column", [[PACKED] * 2, OBJECTS, pa.StructArray.from_arrays([OBJECTS], ["part"])], ids=range(3)
)
def test_a_pickled_column_is_refused_by_name(convert, tmp_path, name, column):
    with pytest.raises(offrl.OffrlError, match=f'"{name}" is a pickle, which offrl never loads'):
        convert(parquet(tmp_path, STEPS | {name: column}))


def test_rays_objects_are_refused_too_where_their_type_is_known(convert, tmp_path, monkeypatch):
    monkeypatch.setattr("offrl.data.tables.readers.rllib._RAY_PICKLE", "arrow.json")  # a type that Arrow knows
    with pytest.raises(offrl.OffrlError, match='"obs" is a pickle'):
        convert(parquet(tmp_path, STEPS | {"obs": pa.array(["1", "2"], pa.json_())}))


def test_packed_episodes_are_refused_with_the_settings_to_change(convert, tmp_path):
    with pytest.raises(offrl.OffrlError, match="output_write_episodes=False"):
        convert(parquet(tmp_path, {"item": [b"\x81\xa3id_\xa1a"]}))


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_continuous_actions_are_kept_as_logged_with_a_warning(tmp_path, kind):
    steps = STEPS | {"actions": [[0.25], [-0.5]]}
    (tmp_path / "run.json").write_text(json.dumps(steps))
    parquet(tmp_path, steps)
    with pytest.warns(offrl.OffrlWarning, match="scale of -1 to 1"):
        data = offrl.convert(tmp_path / f"run.{kind}", tmp_path / "d.h5", env="Pendulum-v1", progress=False)
    assert data.transitions()["action"].tolist() == [[0.25], [-0.5]]
    assert "normalize_actions" in str(offrl.info(data)["reading"]["notes"])
