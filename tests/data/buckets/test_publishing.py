import hashlib
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import offrl
from offrl import OffrlError, OffrlWarning, files
from offrl.cli import cli
from offrl.data import cache
from offrl.data.buckets import client
from offrl.data.buckets.fetch import fetch
from tests.s3_server import KEY, NAME, SECRET


def publish(src, url, **options):
    return offrl.publish(src, url, progress=False, **options)


def editions(bucket):
    return {key.split("/")[1].removesuffix(".json") for key in bucket.names()} - {"offrl"}


@pytest.mark.parametrize("suffix", ["h5", "zarr"])
def test_a_published_store_reads_back_with_and_without_offrl(bucket, stores, suffix):
    old, new, url = stores[f"old.{suffix}"], stores[f"new.{suffix}"], f"{bucket.url}/d.{suffix}"
    result = json.loads(CliRunner().invoke(cli, ["publish", str(old.path), url, "--json", "--quiet"]).stdout)
    assert (result["url"], result["kind"], result["bytes"]) == (url, "store", files.size_on_disk(old.path))
    with pytest.raises(OffrlError, match="exists.*--overwrite"):
        publish(new, url)
    assert offrl.open_dataset(url).fingerprint == old.fingerprint
    publish(new, url, overwrite=True)
    assert offrl.open_dataset(url).fingerprint == new.fingerprint
    if suffix == "h5":
        root = h5py.File(io.BytesIO(bucket.get("d.h5")))
    else:
        manifest = json.loads(bucket.get("d.zarr/offrl.json"))
        root = zarr.open_group(f"{url}/{manifest['edition']}", mode="r", storage_options={"skip_instance_cache": True})
        digest = hashlib.sha256((new.path / "zarr.json").read_bytes()).hexdigest()
        assert (manifest["format_version"], manifest["files"]["zarr.json"]["sha256"]) == (1, digest)
        assert editions(bucket) == {manifest["edition"]}
    assert root["obs"][:40].tolist() == new.transitions()["obs"].tolist()


def test_a_killed_overwrite_leaves_the_old_store_and_goes_on_when_repeated(bucket, stores, start):
    old, new, url = stores["old.zarr"], stores["new.zarr"], f"{bucket.url}/d.zarr"
    count = publish(old, url)["files"]
    bucket.put(foreign := f"d.zarr/{editions(bucket).pop()}/notes.txt", b"mine")
    bucket.disturb("PUT .*/v2-.*/", "stall", after=5)
    process = start(f"client.AT_ONCE = 1; offrl.publish('{new.path}', '{url}', overwrite=True)")
    bucket.wait_for_stall()
    process.kill()
    process.wait()
    bucket.calm()
    assert offrl.open_dataset(url).fingerprint == old.fingerprint
    bucket.requests()
    publish(new, url, overwrite=True)
    assert sum(request["method"] == "PUT" for request in bucket.requests()) == count - 5 + 2
    assert offrl.open_dataset(url).fingerprint == new.fingerprint
    assert [key for key in bucket.names() if "/v1-" in key] == [foreign]


def test_a_file_killed_between_its_parts_is_not_there(bucket, start, tmp_path):
    ends = np.ones(3, bool)
    obs = np.zeros((3, 600_000), np.float32)
    data = offrl.from_arrays(tmp_path / "d.h5", obs=obs, action=[0, 1, 0], reward=[0, 0, 1], terminated=ends)
    bucket.disturb("PUT .*partNumber=2", "stall")
    process = start(f"offrl.publish('{data.path}', '{bucket.url}/d.h5')", block=5 << 20)
    bucket.wait_for_stall()
    process.kill()
    process.wait()
    bucket.calm()
    assert bucket.names() == []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "BLOCK_BYTES", 5 << 20)
        publish(data, f"{bucket.url}/d.h5")
    assert fetch(f"{bucket.url}/d.h5").path.read_bytes() == data.path.read_bytes()


def test_a_publish_that_fails_at_its_last_step_shows_nothing_and_does_not_block_the_next(bucket, stores):
    bucket.disturb("PUT .*/offrl.json", 403)
    with pytest.raises(OffrlError, match="denied"):
        publish(stores["old.zarr"], url := f"{bucket.url}/d.zarr")
    bucket.calm()
    with pytest.raises(OffrlError, match="d.zarr does not exist"):
        offrl.open_dataset(url)
    publish(stores["new.zarr"], url)
    bucket.disturb("DELETE", 403)
    with pytest.warns(OffrlWarning, match="still takes up room"):
        publish(stores["old.zarr"], url, overwrite=True)
    bucket.calm()
    publish(stores["old.zarr"], url, overwrite=True)
    assert len(editions(bucket)) == 1 and len(offrl.open_dataset(url)) == 25


@pytest.mark.parametrize(("suffix", "replaces"), [("zarr", False), ("zarr", True), ("h5", False)])
def test_of_two_racing_publishers_one_wins_whole(bucket, stores, suffix, replaces):
    slow, quick, url = stores[f"old.{suffix}"], stores[f"new.{suffix}"], f"{bucket.url}/d.{suffix}"
    if replaces:
        publish(slow, url)
    bucket.disturb("PUT .*/(offrl.json|d.h5)", "stall", times=1)
    with ThreadPoolExecutor() as pool:
        loser = pool.submit(publish, slow, url, overwrite=replaces)
        bucket.wait_for_stall()
        publish(quick, url, overwrite=replaces)
        bucket.calm(answer=True)
        with pytest.raises(OffrlError, match="Someone else published"):
            loser.result()
    assert offrl.open_dataset(url).fingerprint == quick.fingerprint
    assert suffix == "h5" or len(editions(bucket)) == 1


def test_a_reader_that_an_overwrite_overtakes_gets_the_new_store(bucket, stores):
    publish(stores["old.zarr"], url := f"{bucket.url}/d.zarr")
    bucket.disturb("GET .*/v1-.*/", "stall", after=3)
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(offrl.open_dataset, url)
        bucket.wait_for_stall()
        publish(stores["new.zarr"], url, overwrite=True)
        bucket.calm(answer=True)
        assert reader.result().fingerprint == stores["new.zarr"].fingerprint


def test_what_is_unsound_or_in_the_way_is_refused_before_any_upload(bucket, stores, tmp_path):
    path, url = shutil.copytree(stores["old.zarr"].path, tmp_path / "d.zarr"), f"{bucket.url}/d.zarr"
    bucket.put("taken.zarr/notes.txt", b"mine")
    with files.sole_writer(path), pytest.raises(OffrlError, match="is being written"):
        publish(path, url)
    with pytest.raises(OffrlError, match="End the URL in .zarr"):
        publish(path, f"{bucket.url}/d.h5")
    with pytest.raises(OffrlError, match="holds other objects"):
        publish(path, f"{bucket.url}/taken.zarr", overwrite=True)
    with pytest.raises(OffrlError, match="neither a store nor a run"):
        publish(tmp_path, url)
    with (path / "obs" / "c.0.0").open("r+b") as chunk:
        chunk.write(b"oops")
    with pytest.raises(OffrlError, match="checksum"):
        publish(path, url)
    assert bucket.names() == ["taken.zarr/notes.txt"] and list(tmp_path.iterdir()) == [path]


def test_a_public_bucket_is_read_without_credentials(bucket, stores, monkeypatch):
    bucket.put("d.h5", stores["old.h5"].path.read_bytes(), ACL="public-read")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    monkeypatch.setenv("OFFRL_S3_ANONYMOUS", "1")
    assert len(offrl.open_dataset(f"s3://{NAME}/d.h5")) == 25


def test_a_run_from_a_url_is_published_and_used_by_url(bucket, tmp_path):
    data, url, out = f"{bucket.url}/d.h5", f"{bucket.url}/runs/a", tmp_path / "a"
    publish(offrl.collect("CartPole-v1", tmp_path / "d.h5", 100, progress=False), data)
    quick = {"engine": "eager", "progress": False, "eval_episodes": 1}
    run = offrl.train("dqn", data=data, out=out, updates=2, hidden=(4,), **quick)
    assert json.loads((out / "run.json").read_text())["data"]["path"] == data
    (out / ".env").write_text(SECRET)
    (out / "notes.txt").write_text(SECRET)
    (out / "checkpoints/more.txt").write_text(SECRET)
    with pytest.warns(OffrlWarning, match="Leaving out .*checkpoints/more.txt, notes.txt"):
        publish(run, url)
    offrl.cache(clear=True)

    obs = [0.1, 0.2, 0.0, -0.1]
    assert offrl.load_policy(url).q_values(obs).tolist() == offrl.load_policy(run).q_values(obs).tolist()
    assert offrl.evaluate(url, episodes=1) == offrl.evaluate(run, episodes=1) | {"run": url}
    bucket.put("rows.csv", b"obs_0,obs_1,obs_2,obs_3\n0.1,0.2,0,-0.1\n")
    assert offrl.predict(url, f"{bucket.url}/rows.csv")["action"].tolist() == [offrl.load_policy(run).act(obs)]
    tuned = offrl.finetune(url, out=tmp_path / "b", steps=200, train_every=100, **quick)
    plan = json.loads((tuned.path / "run.json").read_text())
    assert (plan["data"]["path"], plan["source"]["url"]) == (data, url)
    assert url in offrl.report(f"{bucket.url}/runs", tmp_path / "r.html").read_text()
    with pytest.raises(OffrlError, match=f"Name one, such as {url}"):
        offrl.open_run(f"{bucket.url}/runs")
    kept = [*cache.cache_folder().rglob("*"), *tuned.path.rglob("*"), out / "run.json"]
    assert not [p for p in kept if p.is_file() and any(text.encode() in p.read_bytes() for text in (KEY, SECRET))]

    index = out / "checkpoints" / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"finished": False}))
    with pytest.raises(OffrlError, match="not finished"):
        publish(run, f"{bucket.url}/half")
    bucket.copy_in(out, "half")
    with pytest.raises(OffrlError, match=f"Cannot write into the cached copy of {bucket.url}/half"):
        offrl.resume(f"{bucket.url}/half")
