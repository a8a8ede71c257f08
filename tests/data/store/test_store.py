"""Stores that are damaged, foreign or too new, and the decode cache."""

import json
import os
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.data.store import maps
from tests.counting import assert_same, counting_rows

ROWS = counting_rows([5, 2500])


def edit_header(path, **changes):
    if path.is_dir():
        root = zarr.open_group(path)
        root.attrs["offrl"] = root.attrs["offrl"] | changes
    else:
        with h5py.File(path, "r+") as file:
            file.attrs["offrl"] = json.dumps(json.loads(file.attrs["offrl"]) | changes)


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


def observations(path):
    batch = next(offrl.Loader(path, batch_size=9999).epoch())
    return batch.obs[batch.index.argsort()].numpy()


@pytest.mark.parametrize(
    ("changes", "message"), [({"format_version": 3}, "version 3.*Upgrade"), ({"rows": 7}, "header fails its checksum")]
)
def test_a_newer_or_altered_header_is_refused(store_path, changes, message):
    offrl.from_arrays(store_path, **ROWS)
    edit_header(store_path, **changes)
    with pytest.raises(OffrlError, match=message):
        offrl.open_dataset(store_path)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("chunk", [0, 2])
def test_a_flipped_bit_is_found_by_reading_and_by_mapping(store_path, compress, chunk):
    offrl.from_arrays(store_path, **ROWS, compress=compress)
    if store_path.is_dir():
        flip(store_path / "obs" / f"c.{chunk}.0", 20)
    else:
        with h5py.File(store_path) as file:
            offset = file["obs"].id.get_chunk_info(chunk).byte_offset
        flip(store_path, offset + 20)
    for read in (lambda path: offrl.open_dataset(path).transitions(), offrl.Loader):
        with pytest.raises(OffrlError, match=f'damaged: chunk {chunk} of "obs" fails its checksum'):
            read(store_path)


def test_a_flipped_bit_anywhere_in_an_hdf5_file_is_harmless_or_reported(tmp_path):
    path, reported = tmp_path / "d.h5", 0
    offrl.from_arrays(path, **ROWS, compress=True)
    for offset in np.random.default_rng(0).choice(np.flatnonzero(np.fromfile(path, np.uint8)[:12_000]), 100):
        flip(path, offset)
        try:
            assert_same(offrl.open_dataset(path).transitions(), ROWS)
        except OffrlError as error:
            reported += str(path) in str(error)
        flip(path, offset)
    assert reported > 50


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (Path.unlink, 'chunk 1 of "reward" is missing'),
        (lambda chunk: os.truncate(chunk, 100), 'chunk 1 of "reward" is cut short'),
        (lambda chunk: os.truncate(chunk, 1 << 30), 'chunk 1 of "reward" is too long'),
        (lambda chunk: chunk.with_name("zarr.json").unlink(), "reward/zarr.json is missing"),
        (lambda chunk: os.truncate(chunk, 0), 'chunk 1 of "reward"'),
        (lambda chunk: shutil.copy(chunk.with_name("c.0"), chunk), "does not match the checksum in its header"),
        (lambda chunk: os.truncate(chunk.parents[1] / "zarr.json", 100), "not valid JSON"),
    ],
)
def test_a_lost_short_or_misplaced_zarr_file_never_reads_as_data(tmp_path, harm, message):
    offrl.from_arrays(tmp_path / "d.zarr", **ROWS)
    harm(tmp_path / "d.zarr" / "reward" / "c.1")
    with pytest.raises(OffrlError, match=message):
        offrl.Loader(tmp_path / "d.zarr")


def test_half_an_hdf5_file_is_named_as_cut_short(tmp_path):
    path = offrl.from_arrays(tmp_path / "d.hdf5", **ROWS).path
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(OffrlError, match="d.hdf5 is damaged: the file is cut short"):
        offrl.open_dataset(path)


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("<!DOCTYPE html><title>404</title>"),
        Path.touch,
        Path.mkdir,
        lambda path: zarr.create_group(path) if path.suffix == ".zarr" else h5py.File(path, "w").close(),
    ],
)
def test_what_is_not_a_store_is_named_as_such(store_path, make):
    with pytest.raises(OffrlError, match="does not exist"):
        offrl.open_dataset(store_path)
    make(store_path)
    with pytest.raises(OffrlError, match=f"{store_path.name} is not an offrl store"):
        offrl.open_dataset(store_path)


def test_the_suffix_must_name_a_format(tmp_path):
    with pytest.raises(OffrlError, match=r"\.h5, \.hdf5 or \.zarr"):
        offrl.from_arrays(tmp_path / "d.npz", **ROWS)


def cache_files():
    return {path: path.stat().st_ino for path in Path(os.environ["OFFRL_CACHE"]).rglob("*.bin")}


def test_compressed_columns_are_decoded_once_and_never_served_stale(store_path, monkeypatch):
    monkeypatch.setattr(maps, "MOST_BYTES_IN_MEMORY", 9000)
    offrl.from_arrays(store_path, **ROWS)
    assert_same(observations(store_path), ROWS["obs"])
    assert not cache_files()

    for rows in (ROWS, counting_rows([5, 2500], first=1)):
        offrl.from_arrays(store_path, **rows, compress=True, overwrite=True)
        assert_same(observations(store_path), rows["obs"])
    decoded = cache_files()
    assert_same(observations(store_path), rows["obs"])
    assert cache_files() == decoded != {}

    for path in decoded:
        flip(path, 9)
    with pytest.warns(OffrlWarning, match="Decoding it again"):
        assert_same(observations(store_path), rows["obs"])


def test_a_cache_file_that_is_outgrown_short_or_another_stores_is_not_served(store_path, monkeypatch):
    monkeypatch.setattr(maps, "MOST_BYTES_IN_MEMORY", 9000)
    observations(offrl.from_arrays(store_path, **ROWS, compress=True))
    (earlier,) = [path for path in cache_files() if path.name == "0.bin"]
    offrl.from_arrays(store_path, **ROWS, append=True)
    expected = np.concatenate([ROWS["obs"]] * 2)
    assert_same(observations(store_path), expected)
    (current,) = [path for path in cache_files() if path.name == "0.bin" and path != earlier]
    for stale in (earlier.read_bytes(), b"", (expected + 1).tobytes()):
        current.unlink()
        current.write_bytes(stale)
        with pytest.warns(OffrlWarning, match=f"{current} does not match"):
            assert_same(observations(store_path), expected)


def test_a_zarr_column_of_very_many_files_goes_through_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(maps, "MOST_MAPPED_FILES", 2)
    assert_same(observations(offrl.from_arrays(tmp_path / "d.zarr", **ROWS)), ROWS["obs"])
    assert cache_files()
    monkeypatch.setenv("OFFRL_CACHE", str(tmp_path / "d.zarr" / "zarr.json"))
    with pytest.raises(OffrlError, match="Set OFFRL_CACHE"):
        offrl.Loader(tmp_path / "d.zarr")


@pytest.mark.parametrize(("library", "name"), [("h5py", "data.h5"), ("zarr", "data.zarr")])
def test_the_examples_in_the_format_reference_read_a_store(tmp_path, monkeypatch, library, name):
    page = (Path(__file__).parents[3] / "docs" / "formats.md").read_text()
    (code,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if f"import {library}" in code]
    monkeypatch.chdir(tmp_path)
    offrl.from_arrays(name, **ROWS)
    exec(code, found := {})
    for field in ("obs", "action", "reward", "next_obs"):
        np.testing.assert_array_equal(found[field], ROWS[field])
