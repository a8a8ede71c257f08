"""The table of formats."""

import numpy as np

import offrl
from offrl.data.formats import detect, flat
from offrl.data.formats.arrays import lazy


def test_one_entry_in_the_table_adds_a_format(tmp_path, monkeypatch):
    names = ["obs", "action", "reward", "terminated"]

    def read(path, reading):
        arrays = dict(zip(names, np.loadtxt(path), strict=True))
        return flat.read(reading, "toy", names, lambda name: lazy.from_numpy(name, arrays[name]))

    def write(store, draft, path):
        np.savetxt(draft, [store.read(name) for name in names])

    monkeypatch.setitem(detect.FORMATS, "toy", detect.Format(read, write, matches=lambda path: path.suffix == ".toy"))
    data = offrl.from_arrays(tmp_path / "in.h5", obs=[0.5, 1.5], action=[0.1, 0.2], reward=[1, 2], terminated=[0, 1])
    offrl.convert(data, tmp_path / "out.toy", to="toy")
    again = offrl.convert(tmp_path / "out.toy", tmp_path / "again.h5", episode_end="terminated")
    np.testing.assert_equal(again.transitions(), data.transitions())
    assert offrl.info(again)["reading"]["format"] == "toy"
