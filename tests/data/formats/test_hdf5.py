"""Guards on HDF5 files, and telling them from stores."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import offrl
from offrl import OffrlError
from offrl.data.formats import d4rl
from offrl.data.formats.detect import find_format


@pytest.fixture
def lacking(save, flat):
    """A D4RL file, open for the test to add its observations."""
    with h5py.File(save("in.hdf5", flat | {"observations": None}), "r+") as file:
        yield file


def refused(file, message):
    path = file.filename
    file.close()
    with pytest.raises(OffrlError, match=f'in.hdf5: "observations" {message}'):
        offrl.open_dataset(path)


@pytest.mark.parametrize("kind", ["external", "soft"])
def test_links_are_not_followed(kind, lacking, save, flat):
    other = str(save("other.h5", flat))
    lacking["elsewhere"] = h5py.ExternalLink(other, "observations")
    lacking["observations"] = h5py.SoftLink("elsewhere") if kind == "soft" else h5py.ExternalLink(other, "observations")
    refused(lacking, "is a link")


def test_a_group_of_observations_that_holds_itself_is_refused(lacking):
    group = lacking.create_group("observations")
    group["a"] = group["b"] = group
    refused(lacking, "has 17 levels of nesting")


def test_a_linked_group_that_is_not_needed_is_left_alone(lacking, save, flat):
    lacking["observations"] = flat["observations"]
    lacking["infos"] = h5py.ExternalLink(str(save("other.h5", {"propensity": np.ones(7)})), "/")
    path = lacking.filename
    lacking.close()
    info = offrl.info(path)
    assert (info["has_propensity"], info["reading"]["unused"]) == (False, ["infos"])


def test_external_storage_is_not_read(lacking, tmp_path):
    (tmp_path / "raw").write_bytes(bytes(56))
    lacking.create_dataset("observations", (7, 2), "f4", external=[(str(tmp_path / "raw"), 0, 56)])
    refused(lacking, "keeps its values in other files")


def test_virtual_datasets_are_not_read(lacking, save, flat):
    layout = h5py.VirtualLayout((7, 2), "f4")
    layout[:] = h5py.VirtualSource(save("other.h5", flat), "observations", (7, 2))
    lacking.create_virtual_dataset("observations", layout)
    refused(lacking, "keeps its values in other files")


def test_a_missing_chunk_is_not_read_as_zeros(lacking):
    array = lacking.create_dataset("observations", (7, 2), "f4", chunks=(2, 1))
    array[:4], array[4:, 0], array[6:, 1] = 1, 1, 1
    refused(lacking, "lacks the chunk at row 4")


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"shape": (7, 2)}, "was declared, but its values were never written"),
        ({"shape": (10**15, 2), "chunks": (8, 2)}, "lacks the chunk at row 0"),
        ({"shape": (7, 10**9), "chunks": (1, 8)}, "has 1,000,000,000 values in a row"),
        ({"shape": (7, 2), "maxshape": (None, 2), "chunks": (10**8, 2)}, "has 800,000,000 bytes in a chunk"),
        ({"shape": (7, 2), "compression": 32_999, "allow_unknown_filter": True}, "needs the HDF5 plugin"),
    ],
)
def test_declarations_are_checked_before_reading(declared, message, lacking):
    lacking.create_dataset("observations", dtype="f4", **declared)
    refused(lacking, message)


def test_a_damaged_chunk_is_named(lacking, flat):
    array = lacking.create_dataset("observations", (7, 2), "f4", chunks=(7, 2), compression="gzip")
    array.id.write_direct_chunk((0, 0), b"not gzip")
    refused(lacking, "cannot be read")


@pytest.mark.parametrize("name", ["in.hdf5", "in.data"])
def test_half_a_file(name, save, flat):
    path = save(name, flat)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(OffrlError, match=f"{name}.*cut short"):
        offrl.open_dataset(path)


def test_stores_and_tables_have_no_reader(store_path, tmp_path, save, flat):
    offrl.from_arrays(store_path, obs=[0.5], action=[0], reward=[1], terminated=[True])
    assert find_format(store_path) is None
    if store_path.is_file():
        with h5py.File(store_path, "r+") as file:  # holds HDF5's lock, as another program might
            assert find_format(store_path) is None
            del file.attrs["offrl"]
        assert find_format(store_path) is None
        store_path.write_bytes(store_path.read_bytes()[:3000])
        assert find_format(store_path) is None
    (tmp_path / "part-0.csv").write_text("obs,action\n")
    (tmp_path / "metadata.json").write_text("{}")
    assert find_format(tmp_path) is find_format(tmp_path / "part-0.csv") is None
    assert find_format(path := save("in.h5", flat)).read is d4rl.read
    (tmp_path / "in.h5-journal").touch()
    assert find_format(path) is None


def test_opening_imports_no_heavy_library():
    code = "import sys, offrl.data.open; print({'pyarrow', 'PIL', 'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
