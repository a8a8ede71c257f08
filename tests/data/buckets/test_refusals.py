import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest

import offrl
from offrl import OffrlError, files
from offrl.cli import main
from offrl.data.buckets import client
from tests.s3_server import KEY, SECRET


def refusal(call, *arguments, **options):
    """The message, once it is known to be short and free of secrets."""
    with pytest.raises(OffrlError) as caught:
        call(*arguments, **options)
    shown = "".join(traceback.format_exception(caught.value))
    assert str(caught.value).count("\n") < 2
    assert not [secret for secret in (KEY, SECRET, "hunter2") if secret in shown]
    return str(caught.value)


@pytest.mark.parametrize(
    ("url", "changes", "message"),
    [
        ("s3://no-bucket/d.h5", {}, 'no bucket "no-bucket"'),
        ("s3://my-bucket/d.h5", {"AWS_ACCESS_KEY_ID": "hunter2"}, "rejects the credentials"),
        ("s3://my-bucket/d.h5", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "OFFRL_S3_ANONYMOUS=1"),
        ("s3://my-bucket/d.h5", {"AWS_PROFILE": "absent"}, "ProfileNotFound"),
        ("s3://my-bucket/d.h5", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "Begin it with https://"),
        (f"s3://{KEY}:{SECRET}@my-bucket/d.h5", {}, "must not hold credentials"),
        ("s3://my-bucket/d.h5?X-Amz-Signature=hunter2", {}, "must not hold credentials"),
        ("https://127.0.0.1/d.h5?X-Amz-Signature=hunter2", {}, "only s3://"),
        ("s3://my-bucket/a/../d.h5", {}, "needs a bucket and a name"),
        ("s3://my-bucket", {}, "needs a bucket and a name"),
    ],
)
def test_reading_and_publishing_say_what_is_wrong(bucket, stores, monkeypatch, url, changes, message):
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    assert message in refusal(offrl.open_dataset, url)
    assert message in refusal(offrl.publish, stores["old.h5"], url)


def test_a_missing_object_is_named(bucket):
    assert refusal(offrl.info, f"{bucket.url}/d.h5").startswith(f"{bucket.url}/d.h5 does not exist")


@pytest.mark.parametrize("listens", [False, True])
def test_a_server_that_is_down_or_silent_is_given_up_on(bucket, monkeypatch, listens):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.getsockname()[1]}/hunter2")
        began = time.monotonic()
        assert "Cannot reach the server" in refusal(offrl.open_dataset, f"{bucket.url}/d.h5")
        assert time.monotonic() - began < 30, "the libraries alone would try for minutes"


def test_only_urls_need_the_extra(bucket, stores):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['s3fs', 'fsspec', 'botocore', 'aiohttp'])); import offrl.cli; "
        f"print(len(offrl.open_dataset('{stores['old.h5'].path}'))); offrl.cli.main(['info', '{bucket.url}/d.h5'])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == (
        "25\n",
        "Error: s3:// URLs need s3fs. Run `pip install s3fs`, or install offrl with its s3 extra.\n",
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda data, url: offrl.collect("CartPole-v1", url, 10),
        lambda data, url: offrl.convert(data, url),
        lambda data, url: offrl.merge([data], Path(url)),
        lambda data, url: offrl.split(data, "first.h5", url),
        lambda data, url: offrl.filter(data, url, top=0.5),
        lambda data, url: offrl.report(data, url),
        lambda data, url: offrl.train("bc", data=data, out=url),
        lambda data, url: offrl.finetune("run", out=url, steps=1),
        lambda data, url: offrl.export("run", url),
        lambda data, url: offrl.predict("run", "rows.csv", url),
        lambda data, url: offrl.evaluate("run", video=url),
        lambda data, url: files.sole_writer(Path(url).resolve()).__enter__(),
    ],
)
def test_an_output_cannot_be_a_url(bucket, stores, tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    assert "`offrl publish" in refusal(write, stores["old.h5"], f"s3://{KEY}:{SECRET}@my-bucket/out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("url", [f"s3://{KEY}:{SECRET}@my-bucket/d.h5", f"s3://my-bucket/d.h5?Signature={SECRET}"])
def test_the_command_line_hides_the_secrets_of_a_stray_url(url, capsys):
    with pytest.raises(SystemExit):
        main(["info", "d.h5", url])
    shown = capsys.readouterr().err
    assert "my-bucket/d.h5" in shown and SECRET not in shown and KEY not in shown
