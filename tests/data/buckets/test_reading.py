import gc
import json
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fsspec.asyn import sync_wrapper

import offrl
from offrl import OffrlError
from offrl.data import cache
from offrl.data.buckets import client
from offrl.data.buckets.fetch import fetch
from offrl.data.buckets.urls import Url
from offrl.data.dataset import store_of
from offrl.files import size_on_disk
from tests.s3_server import NAME

LOG = b"obs,action,reward,terminated\n0.5,1,1,1\n1.5,0,2,1\n"


def downloads():
    return [entry for entry in offrl.cache()["entries"] if entry["kind"] == "download"]


@pytest.fixture
def no_automatic_collection():
    """What only a reference cycle keeps alive stays, as it may for any length of time in a real program."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_automatic_collection")
@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_a_plain_copy_is_fetched_once_and_again_when_it_changes(bucket, stores, suffix):
    old, new, url = stores[f"old.{suffix}"], stores[f"new.{suffix}"], f"{bucket.url}/a b/d#1.{suffix}"
    bucket.copy_in(old.path, f"a b/d#1.{suffix}")
    data = offrl.open_dataset(url)
    assert (data.fingerprint, store_of(data).address, bucket.downloaded()) == (
        old.fingerprint,
        url,
        size_on_disk(old.path),
    )
    assert data.path.exists() and store_of(old).address == str(old.path)
    assert (offrl.info(Path(url))["path"], offrl.check(f"{url}/")["transitions"], bucket.downloaded()) == (url, 25, 0)
    del data
    bucket.copy_in(new.path, f"a b/d#1.{suffix}")
    assert offrl.open_dataset(url).fingerprint == new.fingerprint
    assert [entry["source"] for entry in downloads()] == [url]


def test_logs_are_read_and_converted_and_stores_edited(bucket, stores, tmp_path):
    bucket.put("log.csv", LOG)
    bucket.put("bad.h5", b"<html>")
    bucket.copy_in(stores["new.h5"].path, "d.h5")
    log, store = f"{bucket.url}/log.csv", f"{bucket.url}/d.h5"
    assert [offrl.info(log)[name] for name in ("path", "reward_sum")] == [log, 3]
    assert {entry["source"] for entry in offrl.cache()["entries"]} == {log}
    assert len(offrl.convert(log, tmp_path / "log.h5", progress=False)) == 2
    assert len(offrl.convert(store, tmp_path / "copy.h5")) == 40
    assert len(offrl.merge([store, stores["old.h5"]], tmp_path / "both.h5")) == 65
    assert len(offrl.filter(store, tmp_path / "long.h5", min_length=10)) == 30
    with pytest.raises(OffrlError, match=f"^{bucket.url}/bad.h5 is not an offrl store"):
        offrl.open_dataset(f"{bucket.url}/bad.h5")


def test_a_killed_download_resumes_but_never_into_another_version(bucket, start, tmp_path, monkeypatch):
    first, second, url = os.urandom(20_000), os.urandom(20_000), f"{bucket.url}/d.bin"
    bucket.put("d.bin", first)
    bucket.disturb("GET .*d.bin", "stall", after=1)
    process = start(f"client.AT_ONCE = 1; offrl.open_dataset({url!r})", block=6000)
    bucket.wait_for_stall()
    process.kill()
    process.wait()
    bucket.calm()
    assert (bucket.downloaded(), downloads()[0]["bytes"]) == (6000, 6000)
    (partial,) = cache.cache_folder().glob("downloads/*/d.bin")
    assert (fetch(url).path.read_bytes(), bucket.downloaded()) == (first, 14_000)

    os.truncate(partial, 6000)
    bucket.put("d.bin", second)
    assert (fetch(url).path.read_bytes(), bucket.downloaded()) == (second, 20_000)
    offrl.cache(clear=True)
    assert not [path for path in cache.cache_folder().rglob("*") if path.is_file()]


def test_an_object_that_is_replaced_during_its_download_arrives_as_the_new_one(bucket, monkeypatch):
    monkeypatch.setattr(client, "BLOCK_BYTES", 10)
    bucket.put("d.bin", b"a" * 30)
    bucket.disturb("GET .*d.bin", "stall", after=1)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(fetch, f"{bucket.url}/d.bin")
        bucket.wait_for_stall()
        bucket.put("d.bin", b"b" * 30)
        bucket.calm(answer=True)
        assert result.result().path.read_bytes() == b"b" * 30


@pytest.mark.parametrize("how", ["plain", "in parts", "published"])
def test_a_download_is_verified(bucket, stores, how):
    content, url = stores["old.h5"].path.read_bytes(), f"{bucket.url}/d.h5"
    if how == "plain":
        bucket.put("d.h5", content)
    elif how == "published":
        offrl.publish(stores["old.h5"], url, progress=False)
    else:
        where, pieces = {"Bucket": NAME, "Key": "d.h5"}, [bytes(5 << 20), bytes((5 << 20) + 1), content]
        where["UploadId"], content = bucket.client.create_multipart_upload(**where)["UploadId"], b"".join(pieces)
        parts = [
            {"PartNumber": number, "ETag": bucket.client.upload_part(**where, PartNumber=number, Body=piece)["ETag"]}
            for number, piece in enumerate(pieces, 1)
        ]
        bucket.client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
    bucket.disturb("GET .*d.h5", "corrupt")
    with pytest.raises(OffrlError, match="does not match its checksum"):
        fetch(url)
    bucket.calm()
    bucket.disturb("GET .*d.h5", 503, times=2)
    copy = fetch(url).path
    assert copy.read_bytes() == content
    time.sleep(0.02)  # file times are coarse
    copy.write_bytes(bytes(len(content)))
    assert fetch(url).path.read_bytes() == content


@pytest.mark.parametrize("name", ["../../../escaped", "/escaped", "a//b", ".offrl-download"])
def test_no_key_or_manifest_leads_out_of_the_cache(bucket, name, monkeypatch):
    monkeypatch.setattr(client, "objects_under", lambda url: {name: {"Size": 1, "ETag": "x"}})
    with pytest.raises(OffrlError, match="cannot be a file's name"):
        offrl.open_dataset(f"{bucket.url}/d.zarr")
    manifest = {"format_version": 1, "edition": f"v1-{'0' * 32}", "files": {name: {"size": 0, "sha256": "0" * 64}}}
    bucket.put("d.zarr/offrl.json", json.dumps(manifest).encode())
    with pytest.raises(OffrlError, match="offrl.json is damaged"):
        offrl.open_dataset(f"{bucket.url}/d.zarr")
    assert not list(cache.cache_folder().iterdir())


def test_a_newer_manifest_asks_for_an_upgrade(bucket):
    bucket.put("d.zarr/offrl.json", b'{"format_version": 2}')
    with pytest.raises(OffrlError, match="format version 2.*Upgrade"):
        offrl.open_dataset(f"{bucket.url}/d.zarr")


def test_a_download_is_evicted_and_cleared_only_when_nobody_uses_it(bucket, stores, monkeypatch):
    monkeypatch.setenv("OFFRL_CACHE_LIMIT", "1")
    bucket.copy_in(stores["old.zarr"].path, "d.zarr")
    for name in "ab":
        bucket.put(name, b"abc")
    data = offrl.open_dataset(url := f"{bucket.url}/d.zarr")
    for name in "ab":
        fetch(f"{bucket.url}/{name}")
    assert [entry["source"] for entry in downloads()] == [f"{bucket.url}/b", url]
    assert offrl.cache(clear=True)["freed"] == 3
    np.testing.assert_array_equal(data.transitions()["obs"], stores["old.zarr"].transitions()["obs"])
    saved = pickle.dumps(data)
    del data
    assert offrl.cache(clear=True)["entries"] == []
    assert store_of(pickle.loads(saved)).address == url


def test_processes_that_want_a_log_at_once_download_and_convert_it_once(bucket, start):
    bucket.put("log.csv", LOG)
    bucket.disturb("HEAD", "stall")
    code = f"print(offrl.open_dataset('{bucket.url}/log.csv')._store._reader._map.base.stamp[:2])"
    processes = [start(code) for _ in range(2)]
    while bucket.control("stalled") < 2 and all(process.poll() is None for process in processes):
        time.sleep(0.02)
    bucket.calm(answer=True)
    mapped = {process.communicate()[0].strip() for process in processes}
    (status,) = map(os.stat, cache.cache_folder().glob("converted/*.h5"))
    assert (mapped, bucket.downloaded()) == ({str((status.st_dev, status.st_ino))}, len(LOG))


def test_a_download_outlasts_more_failures_than_a_first_contact(bucket, stores, monkeypatch):
    monkeypatch.setattr(client, "_PAUSES", (0,) * 4)
    monkeypatch.setattr(client, "TRANSFER_PAUSES", (0,) * 4)
    bucket.copy_in(stores["old.h5"].path, "d.h5")
    bucket.disturb("GET .*d.h5", 503, times=8)
    assert len(offrl.open_dataset(f"{bucket.url}/d.h5")) == 25


def test_a_listing_follows_its_pages_and_repeats_only_one_that_fails(bucket, monkeypatch):
    call = client.S3FileSystem._call_s3

    async def in_pages_of_two(s3, method, **options):
        return await call(s3, method, MaxKeys=2, **options)

    monkeypatch.setattr(client.S3FileSystem, "call_s3", sync_wrapper(in_pages_of_two))
    for name in "abcde":
        bucket.put(f"folder/{name}", b"x")
    bucket.requests()
    bucket.disturb("GET .*list-type", 503, after=1, times=1)
    assert list(client.objects_under(Url(NAME, "folder"))) == list("abcde")
    assert [request["status"] for request in bucket.requests()] == [200, 503, 200, 200]


def test_empty_objects_that_mark_folders_are_passed_over(bucket, stores):
    bucket.copy_in(stores["old.zarr"].path, "d.zarr")
    bucket.put("d.zarr/reward", b"")
    assert offrl.check(f"{bucket.url}/d.zarr")["path"] == f"{bucket.url}/d.zarr"


def test_processes_without_locks_do_not_spoil_each_other_s_download(bucket, stores, start):
    bucket.copy_in(stores["old.h5"].path, "d.h5")
    bucket.disturb("GET .*d.h5", "stall", times=9)  # one process asks for 8 blocks at a time
    code = "import contextlib; from offrl.data import cache; cache.sole_maker = contextlib.nullcontext"
    processes = [start(f"{code}; print(len(offrl.open_dataset('{bucket.url}/d.h5')))", block=8192) for _ in "12"]
    while bucket.control("stalled") < 9:
        assert all(process.poll() is None for process in processes)
    bucket.calm(answer=True)
    assert [process.communicate(timeout=120)[0] for process in processes] == ["25\n"] * 2


def test_a_local_copy_of_a_published_folder_says_what_it_is(tmp_path):
    (tmp_path / f"d.zarr/v1-{'0' * 32}").mkdir(parents=True)
    (tmp_path / "d.zarr/offrl.json").touch()
    for open_it in (offrl.open_dataset, offrl.open_run):
        with pytest.raises(offrl.OffrlError, match="a copy of what was published"):
            open_it(tmp_path / "d.zarr")
