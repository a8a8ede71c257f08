import itertools
import warnings

import pytest

import offrl


@pytest.fixture
def convert(tmp_path):
    """Converts text, bytes, a path or a DataFrame. What it warns of is in the dataset's `reading`."""
    count = itertools.count()

    def run(source, name="log.csv", **options):
        if isinstance(source, str | bytes):
            (tmp_path / name).write_bytes(source.encode() if isinstance(source, str) else source)
            source = tmp_path / name
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", offrl.OffrlWarning)
            return offrl.convert(source, tmp_path / f"{next(count)}.h5", progress=False, **options)

    return run
