import h5py
import numpy as np
import pytest

import offrl
from offrl.data.schema import limits


@pytest.fixture
def convert(tmp_path):
    """Converts into the same store at each call."""
    return lambda source, **options: offrl.convert(
        source, tmp_path / "out.h5", overwrite=True, progress=False, **options
    )


@pytest.fixture
def save(tmp_path):
    """Writes arrays to an .npz or a plain HDF5 file. One that is None is left out."""

    def write(name, arrays):
        path, arrays = tmp_path / name, {key: value for key, value in arrays.items() if value is not None}
        if path.suffix == ".npz":
            np.savez_compressed(path, **arrays)
        else:
            with h5py.File(path, "w") as file:
                for key, value in arrays.items():
                    file.create_dataset(key, data=value, compression="gzip" if np.ndim(value) else None)
        return path

    return write


@pytest.fixture
def flat():
    """Three episodes: terminated after 2 steps, cut off after 3, and 2 unflagged. obs is 100 x episode + step."""
    obs = np.array([0, 1, 100, 101, 102, 200, 201], np.float32)[:, None].repeat(2, axis=1)
    return {
        "observations": obs,
        "next_observations": obs + 1,
        "actions": np.linspace(-0.5, 0.7, 7, dtype=np.float32)[:, None],
        "rewards": np.arange(7.0),
        "terminals": np.arange(7) == 1,
        "timeouts": np.arange(7) == 4,
    }


@pytest.fixture
def small_blocks(monkeypatch):
    """Episodes span several blocks."""
    monkeypatch.setattr(limits, "BLOCK_BYTES", 128)
