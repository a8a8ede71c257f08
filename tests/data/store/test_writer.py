"""Appending, replacing, and what is left after a crash or a full disk."""

import errno
import itertools
import os
import shutil
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import offrl
from offrl import OffrlError
from offrl.data.dataset import store_of
from offrl.data.schema.encoding import Encoding, Field
from offrl.data.store.writer import Writer
from tests.counting import assert_same, counting_rows, joined

OLD, NEW, LATER = counting_rows([5, 1000]), counting_rows([30], first=2), counting_rows([4], first=3)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def watch(patch, calls, before):
    """Run `before(name, *arguments)` ahead of each of these calls, except those that it makes itself."""
    inside = []

    def watched(name, call):
        def run(*args, **kwargs):
            if not inside and threading.current_thread() is threading.main_thread():  # zarr has threads of its own
                inside.append(name)
                try:
                    before(name, *args)
                finally:
                    inside.clear()
            return call(*args, **kwargs)

        return run

    for owner, name in calls:
        patch.setattr(owner, name, watched(name, getattr(owner, name)))


def crashes(path, tmp_path_factory, torn=False, **arguments):
    """Copies of the store as a process would leave it that died at each change it makes; if `torn`, in mid-write."""
    copies, seen = [], set()

    def die(name, *args):
        if torn and name == "pwrite":
            os.pwrite(args[0], args[1][: len(args[1]) // 2], args[2])
        state = frozenset((file, file.is_file() and file.read_bytes()) for file in path.parent.rglob("*"))
        if state in seen:
            return
        seen.add(state)
        copies.append(shutil.copytree(path.parent, tmp_path_factory.mktemp("crash"), dirs_exist_ok=True))

    with pytest.MonkeyPatch.context() as patch:
        watch(patch, [(os, "pwrite"), (os, "replace"), (os, "ftruncate"), (Path, "unlink"), (os, "rmdir")], die)
        offrl.from_arrays(path, **arguments)
    return [copy / path.name for copy in copies]


@pytest.mark.parametrize("compress", [False, True])
def test_appends_add_up_and_open_readers_keep_their_view(store_path, compress):
    parts = [counting_rows([length], first) for first, length in enumerate([1000, 24, 1, 2100, 3])]
    views = [offrl.from_arrays(store_path, **part, append=True, compress=compress) for part in parts]
    for count, view in enumerate(views, 1):
        assert_same(view.transitions(), joined(*parts[:count]))


def test_nothing_is_replaced_without_overwrite_or_by_bad_data(store_path):
    offrl.from_arrays(store_path, **OLD)
    for arguments, message in [
        ({}, "exists"),
        ({"append": True, "overwrite": True}, "contradict"),
        ({"overwrite": True, "reward": NEW["reward"] * np.nan}, "reward"),
        ({"append": True, "action_space": Discrete(4)}, r"holds actions of Discrete\(3\)"),
        ({"append": True, "action_mask": np.ones((30, 3))}, "no action masks"),
    ]:
        with pytest.raises(OffrlError, match=message):
            offrl.from_arrays(store_path, **NEW | arguments)
    assert_same(offrl.open_dataset(store_path).transitions(), OLD)
    assert_same(offrl.from_arrays(store_path, **NEW, overwrite=True).transitions(), NEW)
    assert list(store_path.parent.iterdir()) == [store_path]


def test_overwrite_spares_a_folder_that_is_not_a_store(store_path):
    store_path.mkdir()
    (store_path / "thesis.tex").write_text("years")
    with pytest.raises(OffrlError, match="will not replace"):
        offrl.from_arrays(store_path, **NEW, overwrite=True)
    assert (store_path / "thesis.tex").read_text() == "years"


def test_a_reader_never_sees_the_store_that_replaced_its_own(store_path):
    data = offrl.from_arrays(store_path, **OLD)
    loader = offrl.Loader(data, batch_size=2000)
    for _ in range(4):  # a file system may hand the first store's inode to a later one
        offrl.from_arrays(store_path, **OLD | {"reward": OLD["reward"] + 1}, overwrite=True)
        if store_path.is_dir():
            with pytest.raises(OffrlError, match="was replaced"):
                data.transitions()
        else:
            assert_same(data.transitions(), OLD)
    assert next(loader.epoch()).reward.sum() == OLD["reward"].sum()


def test_while_one_writer_works_a_second_is_refused_and_readers_see_the_last_commit(store_path):
    schema = store_of(offrl.from_arrays(store_path, **OLD)).header.schema
    with Writer(store_path, schema, source={}, expected_rows=0, append=True) as writer:
        writer.append(NEW, {"obs": NEW["next_obs"][-1:]})
        for mode in ("append", "overwrite"):
            with pytest.raises(OffrlError, match="another writer"):
                offrl.from_arrays(store_path, **LATER, **{mode: True})
        assert_same(offrl.open_dataset(store_path).transitions(), OLD)
        writer.commit()
        writer.append(OLD, {"obs": OLD["next_obs"][[4, -1]]})  # never committed
    assert_same(offrl.from_arrays(store_path, **LATER, append=True).transitions(), joined(OLD, NEW, LATER))


def test_rows_appended_without_propensities_have_unknown_ones(store_path):
    offrl.from_arrays(store_path, **LATER, propensity=[0.5] * 4)
    found = offrl.from_arrays(store_path, **LATER, append=True).transitions()["propensity"]
    np.testing.assert_array_equal(found, [0.5] * 4 + [np.nan] * 4)


@pytest.mark.parametrize("compress", [False, True])
def test_a_crash_at_any_point_of_an_append_leaves_a_whole_commit_to_go_on_from(store_path, compress, tmp_path_factory):
    offrl.from_arrays(store_path, **OLD, compress=compress)
    lengths = []
    for path in crashes(store_path, tmp_path_factory, torn=compress, **NEW, append=True):
        data = offrl.open_dataset(path)
        lengths.append(len(data))
        kept = OLD if len(data) == 1005 else joined(OLD, NEW)
        assert_same(data.transitions(), kept)
        assert_same(offrl.from_arrays(path, **LATER, append=True).transitions(), joined(kept, LATER))
        if path.is_file():
            with h5py.File(path) as file:
                assert_same(file["obs"][:], joined(kept, LATER)["obs"])
    assert lengths == sorted(lengths) and set(lengths) == {1005, 1035}


@pytest.mark.parametrize("before", [None, LATER], ids=["new", "overwrite"])
def test_a_crash_at_any_point_of_making_a_store_leaves_what_was_there_or_all_of_it(
    store_path, tmp_path_factory, before
):
    if before:
        offrl.from_arrays(store_path, **before)
    is_made = []
    for path in crashes(store_path, tmp_path_factory, torn=True, **NEW, overwrite=True):
        kept = [offrl.open_dataset(path).transitions()] if before or path.exists() else []
        is_made.append(bool(kept) and len(kept[0]["obs"]) == 30)
        assert_same(offrl.from_arrays(path, **LATER, append=True).transitions(), joined(*kept, LATER))
        for rows in kept:
            assert_same(rows, NEW if is_made[-1] else before)
        assert list(path.parent.iterdir()) == [path]
    assert is_made == sorted(is_made) and set(is_made) == {False, True}


def test_a_writer_finds_the_zarr_store_that_a_killed_overwrite_moved_aside(tmp_path):
    path, aside = tmp_path / "d.zarr", tmp_path / ".d.zarr.replaced"
    offrl.from_arrays(path, **OLD)
    path.rename(aside)
    with pytest.raises(OffrlError, match="exists"):
        offrl.from_arrays(path, **NEW)
    path.rename(aside)
    assert_same(offrl.from_arrays(path, **NEW, append=True).transitions(), joined(OLD, NEW))


def test_an_open_reader_keeps_its_view_at_every_point_of_an_append(store_path, monkeypatch):
    data, reads = offrl.from_arrays(store_path, **OLD, compress=True), []
    watch(monkeypatch, [(os, "pwrite"), (os, "replace")], lambda *_: reads.append(data.transitions()))
    offrl.from_arrays(store_path, **NEW, append=True)
    assert len(reads) > 10
    for rows in reads:
        assert_same(rows, OLD)


def test_ctrl_c_at_any_write_of_an_append_leaves_a_whole_commit(store_path):
    kept = offrl.from_arrays(store_path, **OLD).transitions()
    for point in itertools.count():
        calls = itertools.count()

        def interrupt(*_, calls=calls, point=point):
            if next(calls) == point:
                raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
            watch(patch, [(os, "pwrite"), (os, "replace")], interrupt)
            offrl.from_arrays(store_path, **NEW, append=True)
            break
        assert_same(offrl.open_dataset(store_path).transitions(), kept)
    assert point > 10
    assert_same(offrl.open_dataset(store_path).transitions(), joined(OLD, NEW))


def test_rows_whose_ids_stand_for_other_labels_are_not_appended(store_path):
    plain = store_of(offrl.from_arrays(store_path, **LATER)).header.schema

    def write(labels, **how):
        encoding = labels and Encoding((Field("x"),), (Field("dose"),), tuple(zip(labels)))
        with Writer(store_path, replace(plain, encoding=encoding), source={}, expected_rows=0, **how) as writer:
            writer.append(LATER, {"obs": LATER["next_obs"][-1:]})
            writer.commit()

    with pytest.raises(OffrlError, match="holds no labels"):
        write("abc", append=True)
    write("abc", overwrite=True)
    for labels in ("abd", "cba", None):
        with pytest.raises(OffrlError, match="holds other labels"):
            write(labels, append=True)
    write("abc", append=True)
    assert len(offrl.open_dataset(store_path)) == 8


def test_a_journal_is_only_applied_whole_and_to_its_own_file(tmp_path, tmp_path_factory):
    offrl.from_arrays(tmp_path / "d.h5", **OLD)
    copies = crashes(tmp_path / "d.h5", tmp_path_factory, **NEW, append=True)
    journal = next(found for path in copies for found in path.parent.glob("d.h5-journal"))
    offrl.from_arrays(tmp_path / "other.h5", **counting_rows([7, 2000], first=5))
    shutil.copy(journal, tmp_path / "other.h5-journal")
    with pytest.raises(OffrlError, match="belongs to another file"):
        offrl.from_arrays(tmp_path / "other.h5", **NEW, append=True)
    journal.write_bytes(journal.read_bytes()[:-1])
    with pytest.raises(OffrlError, match="journal is damaged"):
        offrl.open_dataset(journal.with_name("d.h5"))


@pytest.mark.parametrize("mode", ["append", "overwrite"])
@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_a_disk_that_fills_at_any_point_gives_a_message_and_loses_nothing(tmp_path, suffix, mode):
    offrl.from_arrays(tmp_path / "start" / f"d.{suffix}", **OLD, compress=True)
    for room in itertools.count():
        path, calls = shutil.copytree(tmp_path / "start", tmp_path / str(room)) / f"d.{suffix}", itertools.count()

        def use_room(*_, calls=calls, room=room):
            if next(calls) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with pytest.MonkeyPatch.context() as patch:
            watch(patch, [(os, "pwrite"), (os, "ftruncate"), (Path, "write_bytes")], use_room)
            try:
                offrl.from_arrays(path, **NEW, **{mode: True})
                break
            except OffrlError as error:
                assert "No space left" in str(error)
        assert_same(offrl.from_arrays(path, **LATER, append=True).transitions(), joined(OLD, LATER))
        assert list(path.parent.iterdir()) == [path]
    assert room > 10


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failed_rename_leaves_the_old_zarr_store_in_place(tmp_path, monkeypatch, failing):
    path, renames = tmp_path / "d.zarr", itertools.count()
    offrl.from_arrays(path, **OLD)

    def fail(name, source, target):
        if path in (source, target) and next(renames) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    watch(monkeypatch, [(os, "replace")], fail)
    with pytest.raises(OffrlError, match="No space left"):
        offrl.from_arrays(path, **NEW, overwrite=True)
    assert_same(offrl.open_dataset(path).transitions(), OLD)


def test_a_destination_that_cannot_be_made_gives_a_message(store_path):
    store_path.write_text("a file, where a folder is needed")
    with pytest.raises(OffrlError, match="Cannot write"):
        offrl.from_arrays(store_path / store_path.name, **NEW)
