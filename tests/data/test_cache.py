import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import offrl
from offrl import OffrlError
from offrl.cli import cli
from offrl.data import cache
from offrl.data.open import READERS_REVISION
from offrl.data.store import maps, memory_limit
from offrl.data.store.reader import Store
from tests.counting import counting_rows

ROWS = counting_rows([5, 2500])


@pytest.fixture
def remembering(monkeypatch):
    monkeypatch.setattr(maps, "FEWEST_BYTES_TO_REMEMBER", 0)
    monkeypatch.setattr(maps, "SETTLING_SECONDS", 0)


def put(letter, source, column=0):
    path = cache.cache_folder() / (letter * 32) / f"{column}.bin"
    time.sleep(0.02)  # file times are coarse
    return cache.add(path, source, lambda draft: draft.write_bytes(bytes(1000)), lambda path: path)


def test_the_least_recently_used_goes_first_but_not_a_column_of_the_same_store(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFRL_CACHE_LIMIT", "2KB")
    a, b = put("a", tmp_path), put("b", tmp_path)
    time.sleep(0.02)
    cache.mark_used(a, tmp_path)
    c = put("c", tmp_path)
    assert [path.exists() for path in (a, b.parent, c)] == [True, False, True]
    siblings = [put("c", tmp_path, column) for column in (1, 2)]
    assert {entry["path"] for entry in offrl.cache()["entries"]} == set(map(str, [c, *siblings]))
    monkeypatch.setenv("OFFRL_CACHE_LIMIT", "lots")
    with pytest.raises(OffrlError, match='OFFRL_CACHE_LIMIT is "lots"'):
        offrl.cache()


def test_a_copy_that_earlier_readers_made_is_not_used(tmp_path, monkeypatch):
    log = tmp_path / "log.csv"
    log.write_text("obs,action,reward,terminated\n0.5,1,1,1\n1.5,0,1,1\n")

    def copies_after_opening():
        offrl.info(log)
        return len(list(cache.cache_folder().glob("converted/*.h5")))

    assert [copies_after_opening(), copies_after_opening()] == [1, 1]
    monkeypatch.setattr("offrl.data.open.READERS_REVISION", READERS_REVISION + 1)
    assert copies_after_opening() == 2


def test_clearing_spares_readers_and_what_is_not_offrls(tmp_path, monkeypatch):
    monkeypatch.setattr(maps, "MOST_BYTES_IN_MEMORY", 9000)
    loader = offrl.Loader(offrl.from_arrays(tmp_path / "d.h5", **ROWS, compress=True), batch_size=2505)
    (tmp_path / "log.csv").write_text("obs,action,reward,terminated\n0.5,1,1,1\n1.5,0,1,1\n")
    offrl.open_dataset(tmp_path / "log.csv")
    before = json.loads(CliRunner().invoke(cli, ["cache", "--json"]).stdout)
    assert {entry["kind"] for entry in before["entries"]} == {"decoded", "converted"}
    assert str(tmp_path / "log.csv") in CliRunner().invoke(cli, ["cache"]).stdout
    (foreign := cache.cache_folder() / "converted" / f"{'0' * 32}.h5").write_text("mine")
    (abandoned := cache.cache_folder() / ".offrl-draft-x" / "alive").parent.mkdir()
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    after = offrl.cache(clear=True)
    assert (after["freed"], after["bytes"]) == (before["bytes"], 0)
    assert [path for path in cache.cache_folder().rglob("*") if path.is_file()] == [foreign]
    batch = loader.sample()
    np.testing.assert_array_equal(batch.obs, ROWS["obs"][batch.index])


def test_a_store_is_verified_once_and_again_when_it_changes(store_path, remembering, monkeypatch):
    offrl.Loader(early := offrl.from_arrays(store_path, **ROWS))
    with monkeypatch.context() as patch:
        patch.setattr(Store, "verify", lambda self, name, *_: name != "obs" or pytest.fail("read again"))
        offrl.Loader(store_path)
    path = store_path / "obs" / "c.0.0" if store_path.is_dir() else store_path
    status, place = path.stat(), path.read_bytes().index(ROWS["obs"][10:20].tobytes())
    time.sleep(0.02)
    with path.open("r+b") as file:
        file.seek(place)
        file.write(b"oops")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for data in (store_path, early):
        with pytest.raises(OffrlError, match="checksum"):
            offrl.Loader(data)


def test_remembered_statistics_give_the_same_run(tmp_path, remembering, monkeypatch):
    data = offrl.from_arrays(tmp_path / "d.h5", **ROWS)

    def trained(name):
        how = {"hidden": (4,), "engine": "eager", "progress": False, "normalize_obs": True, "sampler": "blocks"}
        folder = offrl.train("bc", data=data, out=tmp_path / name, updates=2, **how).path
        return [path.read_bytes() for path in [*sorted(folder.rglob("*.safetensors")), *folder.rglob("features.json")]]

    with monkeypatch.context() as patch:
        patch.setattr(maps, "FEWEST_BYTES_TO_REMEMBER", 1 << 60)
        expected = trained("plain")
    assert len(expected) > 1 and trained("first") == expected
    monkeypatch.setattr(maps.MappedColumn, "blocks", lambda self: pytest.fail("scanned again"))
    assert trained("second") == expected


def test_a_damaged_fact_is_computed_again(tmp_path):
    assert [cache.remembered("key", tmp_path, lambda value=value: value) for value in (0.25, 1)] == [0.25, 0.25]
    (path,) = cache.cache_folder().glob("facts/*.json")
    path.write_text(path.read_text().replace("0.25", "0.75"))
    assert cache.remembered("key", tmp_path, lambda: 2) == 2


@pytest.mark.parametrize(
    ("line", "limit"), [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/a/memory.limit_in_bytes")]
)
def test_the_limit_of_an_enclosing_cgroup_counts(tmp_path, monkeypatch, line, limit):
    for name, text in {"self/cgroup": line, limit: "12345\n", "a/b/memory.max": "max\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory_limit, "PROC", tmp_path)
    monkeypatch.setattr(memory_limit, "CGROUPS", tmp_path)
    assert memory_limit.available_memory() == 12345


def test_those_who_want_an_entry_at_once_share_one_that_is_made_once(tmp_path):
    path, made = cache.cache_folder() / ("a" * 32) / "0.bin", []

    def write(draft):
        made.append(draft.write_bytes(b"abc"))
        time.sleep(0.1)

    with ThreadPoolExecutor(4) as pool:
        inodes = set(pool.map(lambda _: cache.add(path, tmp_path, write, os.stat).st_ino, range(4)))
    assert (made, inodes) == ([3], {path.stat().st_ino})
    assert list(cache.cache_folder().iterdir()) == [path.parent]
