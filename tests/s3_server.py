"""A moto S3 server on loopback, in a process of its own, which counts requests and can be made to misbehave.

A test module gets it with `from tests.s3_server import bucket, s3_server  # noqa: F401`, or all do if a conftest.py
imports them. `bucket` points this process and its children at the server, and gives an empty `s3://my-bucket`.
"""

import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection

import pytest

KEY, SECRET = "AKIADUMMYACCESSKEY00", "dummy/secret+that/must/never/be/shown"
NAME = "my-bucket"


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def isolate(monkeypatch, endpoint):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "OFFRL_S3_"))]:
        monkeypatch.delenv(name)
    for name, value in environment(endpoint).items():
        monkeypatch.setenv(name, value)


class Bucket:
    url = f"s3://{NAME}"

    def __init__(self, port):
        import boto3
        from botocore.config import Config

        self.port, self.endpoint = port, f"http://127.0.0.1:{port}"
        with pytest.MonkeyPatch.context() as patch:
            isolate(patch, self.endpoint)
            config = Config(request_checksum_calculation="when_required")  # the server refuses others
            self.client = boto3.Session().client("s3", endpoint_url=self.endpoint, config=config)

    def put(self, key, content, **options):
        self.client.put_object(Bucket=NAME, Key=key, Body=content, **options)

    def get(self, key):
        return self.client.get_object(Bucket=NAME, Key=key)["Body"].read()

    def copy_in(self, path, key):
        """Upload a file or a folder as other tools do."""
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file():
                self.put(f"{key}/{file.relative_to(path)}" if path.is_dir() else key, file.read_bytes())

    def names(self):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=NAME).get("Contents", ())]

    def requests(self):
        """Those answered since the last call: `method`, `path`, `status`, and the `bytes` of object in the answer."""
        return self.control("log")

    def downloaded(self):
        """Bytes of files, apart from manifests, since the last call of this or of `requests`."""
        return sum(request["bytes"] for request in self.requests())

    def disturb(self, pattern, action, after=0, times=1_000_000):
        """`action` meets requests whose "METHOD /path?query" matches: "stall", "corrupt", or an HTTP status."""
        self.control("disturb", pattern=pattern, action=action, after=after, times=times)

    def wait_for_stall(self):
        deadline = time.monotonic() + 60
        while not self.control("stalled"):
            assert time.monotonic() < deadline, "no request was stalled"
            time.sleep(0.02)

    def calm(self, answer=False):
        """End all disturbances. Stalled requests are dropped, or with `answer` carried out."""
        self.control("calm", answer=answer)

    def control(self, command, **arguments):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request("POST", f"/_control/{command}", json.dumps(arguments))
            return json.load(connection.getresponse())
        finally:
            connection.close()


@pytest.fixture(scope="session")
def s3_server():
    """One for each pytest process, on a free port. It ends when its standard input closes."""
    for module in ("s3fs", "moto"):
        pytest.importorskip(module)
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "MOTO_"))}
    command, pipes = [sys.executable, "-P", __file__], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=clean | environment("http://127.0.0.1:1"), **pipes) as process:
        yield Bucket(int(process.stdout.readline()))


@pytest.fixture
def bucket(s3_server, monkeypatch):
    isolate(monkeypatch, s3_server.endpoint)
    s3_server.control("reset")
    s3_server.client.create_bucket(Bucket=NAME)
    s3_server.requests()
    yield s3_server
    s3_server.calm()


class _Server:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        self.moto, self.lock = create_backend_app("s3"), threading.Lock()
        self.log, self.rules, self.stalled = [], [], []

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        request = Request(environ)
        if request.path.startswith("/_control/"):
            with self.lock:
                answer = self.control(request.path.rpartition("/")[2], json.loads(request.get_data()))
            return Response(json.dumps(answer))(environ, start_response)
        response = self.answer(request)
        is_file = "Range" in request.headers and response.status_code == 206
        size = len(response.get_data()) if is_file else 0
        self.log.append({"method": request.method, "path": request.path, "status": response.status_code, "bytes": size})
        return response(environ, start_response)

    def answer(self, request):
        from werkzeug import Response

        def refusal(status, code):  # like AWS, it quotes what it was sent
            said = request.headers.get("Authorization")
            return Response(f"<Error><Code>{code}</Code><Message>{said}</Message></Error>", status)

        if KEY not in request.headers.get("Authorization", KEY):
            return refusal(403, "InvalidAccessKeyId")
        if request.method == "PUT" and "x-amz-sdk-checksum-algorithm" in request.headers:
            return refusal(400, "InvalidArgument")  # as several servers do, unlike AWS
        action = self.action_for(f"{request.method} {request.full_path}")
        if action == "stall":
            self.stalled.append(gate := {"opened": threading.Event()})
            gate["opened"].wait()
            action = None if gate["answer"] else 400
        if isinstance(action, int):
            return refusal(action, "Disturbed")
        with self.lock:  # S3 checks a condition and writes in one step
            response = Response.from_app(self.moto, request.environ, buffered=True)
        if action == "corrupt":
            response.set_data(bytes([response.data[0] ^ 1]) + response.data[1:])
        return response

    def action_for(self, line):
        with self.lock:
            for rule in (rule for rule in self.rules if re.search(rule["pattern"], line)):
                rule["after"] -= 1
                if -rule["times"] <= rule["after"] < 0:
                    return rule["action"]
        return None

    def control(self, command, arguments):
        from moto.s3.models import s3_backends

        if command == "log":
            log, self.log = self.log, []
            return log
        if command == "disturb":
            self.rules.append(arguments)
        elif command == "reset":
            for account in s3_backends.values():
                for backend in account.values():
                    backend.reset()
        elif command == "calm":
            for gate in self.stalled:
                gate["answer"] = arguments["answer"]
                gate["opened"].set()
            self.rules, self.stalled = [], []
        return len(self.stalled)


if __name__ == "__main__":
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, _Server(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()
    os._exit(0)
