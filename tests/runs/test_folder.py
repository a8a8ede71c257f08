import shutil

import pytest

import offrl
from tests.toys import Walk, one_step_data, snapshot

ONLINE = {"steps": 20, "warmup": 5, "engine": "eager", "eval_every": 0}


def failing(at):
    steps = iter(range(at - 1, -1, -1))
    return lambda: Walk(on_step=lambda action: 1 / next(steps))


@pytest.mark.parametrize("at", [1, 9])
def test_the_old_run_survives_a_new_one_that_fails_before_a_checkpoint(train, tmp_path, at):
    train(env=Walk, save_data=tmp_path / "run/seen.zarr", **ONLINE)
    before = snapshot(tmp_path)
    with pytest.raises(ZeroDivisionError):
        train(env=failing(at), save_data=tmp_path / "run/seen.zarr", overwrite=True, **ONLINE)
    assert snapshot(tmp_path) == before


def test_the_old_run_survives_a_store_that_cannot_be_written(train, tmp_path):
    train(env=Walk, **ONLINE)
    (tmp_path / "file").touch()
    before = snapshot(tmp_path)
    with pytest.raises(offrl.OffrlError, match="Cannot write"):
        train(env=Walk, save_data=tmp_path / "file/seen.h5", overwrite=True, **ONLINE)
    assert snapshot(tmp_path) == before


def test_the_old_run_goes_at_the_first_checkpoint(train, tmp_path):
    train(env=Walk, **ONLINE)
    with pytest.raises(ZeroDivisionError):
        train(env=failing(9), overwrite=True, checkpoint_every=8, **ONLINE)
    assert offrl.open_run(tmp_path / "run").checkpoints == [0, 8]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_run_that_a_killed_start_set_aside_is_not_lost_by_the_next_failure(train, tmp_path):
    run = train(env=Walk, **ONLINE)
    before = snapshot(tmp_path)
    run.path.rename(tmp_path / ".run.previous")
    run.path.mkdir()
    shutil.copy(tmp_path / ".run.previous/run.json", run.path)
    with pytest.raises(ZeroDivisionError):
        train(env=failing(1), overwrite=True, **ONLINE)
    assert snapshot(tmp_path) == before


def test_a_first_run_that_fails_at_once_leaves_no_folder(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(env=failing(1), **ONLINE)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["seen.zarr", "data/seen.h5"])
def test_overwrite_deletes_only_the_run_and_the_store_that_the_command_names(train, tmp_path, name):
    again = {"env": Walk, "overwrite": True, **ONLINE}
    train(save_data=(store := tmp_path / "run" / name), **again)
    with pytest.raises(offrl.OffrlError, match="would delete"):
        train(**again)
    train(save_data=store, **again | {"steps": 12})
    assert len(offrl.open_dataset(store)) == 12
    store.with_name("notes.txt").touch()
    with pytest.raises(offrl.OffrlError, match="would delete"):
        train(save_data=store, **again)


def test_nothing_is_written_inside_a_zarr_store(train, tmp_path):
    data = one_step_data(tmp_path / "d.zarr")
    for write in (lambda: train("d.zarr/run", data=data, updates=1), lambda: one_step_data(data.path / "more.h5")):
        with pytest.raises(offrl.OffrlError, match="inside the dataset d.zarr"):
            write()
