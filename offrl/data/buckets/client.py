"""Requests to an S3 server through s3fs, with short waits and errors that hold no secret."""

import math
import os
import random
import re
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from offrl.data.buckets.urls import Url
from offrl.errors import OffrlError, missing_extra

try:
    from aiohttp import ClientError as TransportError
    from botocore import exceptions as boto
    from fsspec.asyn import sync
    from fsspec.callbacks import Callback
    from s3fs import S3FileSystem
except ImportError:
    raise missing_extra("s3:// URLs need s3fs", "s3fs", "s3") from None

Item = TypeVar("Item")
Value = TypeVar("Value")

SILENCE_SECONDS = 5.0
UPLOAD_SILENCE_SECONDS = 20.0  # the wait for an answer begins while a slow line is still sending
BLOCK_BYTES = 8 << 20
AT_ONCE = 8  # requests

_MOST_PARTS = 9000  # of an upload; S3 takes 10,000
_PART_ATTEMPTS = 5  # by botocore, so that one part does not fail the file
_SLOWEST_UPLOAD = 10_000  # bytes a second

# Seconds between tries.
_PAUSES = (0.1, 0.2, 0.4, 0.8)
TRANSFER_PAUSES = (2, 4, 8, 16)  # after those, for a transfer
_JITTER = random.SystemRandom()  # the shared generator belongs to the caller
_CONNECTION_ERRORS = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    TransportError,
    TimeoutError,
)
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_SET_CREDENTIALS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class MissingError(OffrlError):
    """There is no such object."""


class DeniedError(OffrlError):
    """Access is denied. It is also the answer about a missing object, to those who may not list its bucket."""


class ChangedError(OffrlError):
    """An object is not in the state that the request was conditional on."""


def head(url: Url, **options: Any) -> dict[str, Any]:
    """Ask for an object's headers. Here and below, `options` are parameters of the S3 request."""
    return _request(url, lambda s3: s3.call_s3("head_object", Bucket=url.bucket, Key=url.key, **options))


def find(url: Url) -> dict[str, Any] | None:
    """Ask for an object's headers, or return None if it does not exist for this user."""
    try:
        return head(url)
    except (MissingError, DeniedError):
        return None


def metadata_of(headers: dict[str, Any]) -> dict[str, str]:
    """Pick an object's own metadata out of its headers, by names in lower case, since servers differ in that."""
    return {name.lower(): value for name, value in headers.get("Metadata", {}).items()}


def get(url: Url, **options: Any) -> tuple[bytes, str]:
    """Download an object's content, and return it with its ETag. s3fs's own reads take no conditions."""

    async def read(s3: Any) -> tuple[bytes, str]:
        response = await s3._call_s3("get_object", Bucket=url.bucket, Key=url.key, **options)
        try:
            return await response["Body"].read(), response["ETag"]
        finally:
            response["Body"].close()

    return _request(url, lambda s3: sync(s3.loop, read, s3), is_download="Range" in options)


def objects_under(url: Url) -> dict[str, dict[str, Any]]:
    """List a folder's objects by relative name, without the empty ones that stand for folders."""
    # Paged here: s3fs's listings tidy odd names, and botocore's paginator cannot repeat just the page that failed.
    prefix = f"{url.key}/"
    options = {"Bucket": url.bucket, "Prefix": prefix}
    found = {}
    while True:
        page = _request(url, lambda s3: s3.call_s3("list_objects_v2", **options))
        for entry in page.get("Contents", ()):
            if not entry["Key"].endswith("/"):
                found[entry["Key"].removeprefix(prefix)] = entry
        if not page.get("IsTruncated"):
            return found
        options["ContinuationToken"] = page["NextContinuationToken"]


def put(url: Url, content: bytes, **options: Any) -> None:
    """Upload an object in one request."""
    options |= {"Bucket": url.bucket, "Key": url.key, "Body": content, "timeout": _upload_timeout(len(content))}
    _request(url, lambda s3: s3.call_s3("put_object", **options), is_upload=True)


def put_file(url: Url, path: Path, sent: Callable[[int], object], *, overwrite: bool = True, **options: Any) -> None:
    """Upload a file, and call `sent` with the bytes so far. A large one goes in parts, and shows once all are there."""
    size = path.stat().st_size
    options |= {
        "mode": "overwrite" if overwrite else "create",
        "chunksize": max(BLOCK_BYTES, size // _MOST_PARTS),
        "callback": Callback(hooks={"sent": lambda size, value: sent(value)}),
        "timeout": _upload_timeout(size),
    }
    _request(url, lambda s3: s3.put_file(str(path), str(url), **options), is_upload=True)


def delete(url: Url) -> None:
    _request(url, lambda s3: s3.call_s3("delete_object", Bucket=url.bucket, Key=url.key))


def in_parallel(work: Callable[[Item], Value], items: Iterable[Item]) -> Generator[Value, None, None]:
    """Yield `work(item)` for each item, in order. Threads compute them, with at most `AT_ONCE` in memory."""
    pool = ThreadPoolExecutor(AT_ONCE)
    pending: deque[Future[Value]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) == AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _upload_timeout(size: int) -> float:
    """Allow an upload so many seconds in all. Nothing else ends one to a server that stops reading."""
    return 4 * UPLOAD_SILENCE_SECONDS + size / _SLOWEST_UPLOAD


@lru_cache(maxsize=2)
def _file_system(is_upload: bool, process: int, environment: tuple[tuple[str, str], ...]) -> Any:
    """Connect, once for uploads and once for all else. A fork or a changed `environment` gets a new connection."""
    config = {
        "connect_timeout": SILENCE_SECONDS,
        "read_timeout": UPLOAD_SILENCE_SECONDS if is_upload else SILENCE_SECONDS,
        "retries": {"mode": "standard", "total_max_attempts": _PART_ATTEMPTS if is_upload else 1},
        "request_checksum_calculation": "when_required",  # several servers refuse the checksums of the default
        "response_checksum_validation": "when_required",  # some servers send a whole object's with a part of it
    }
    anonymous = os.environ.get("OFFRL_S3_ANONYMOUS", "").lower() not in ("", "0", "false", "no")
    s3 = S3FileSystem(anon=anonymous, config_kwargs=config, max_concurrency=AT_ONCE, skip_instance_cache=True)
    s3.retries = 1  # a single attempt, in s3fs's counting
    s3.connect()
    return s3


def _request(url: Url, send: Callable[[Any], Value], *, is_upload: bool = False, is_download: bool = False) -> Value:
    """Call `send` with the file system, again after errors that may pass, and raise any other as an `OffrlError`.

    A transfer comes after the server has answered, so it outlasts an outage that a first contact does not.
    The libraries' messages can quote keys, signatures and the endpoint, so they are never passed on.
    """
    # Retried here: botocore's retries have no deadline and miss a body that breaks off, and s3fs's skip most 5xx.
    pauses = list(_PAUSES)
    deadline = time.monotonic() + 1.5 * SILENCE_SECONDS  # a silent server gets two tries
    if is_upload or is_download:
        pauses += TRANSFER_PAUSES
        deadline = math.inf

    environment = tuple(sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "OFFRL_S3_"))))
    while True:
        try:
            return send(_file_system(is_upload, os.getpid(), environment))
        except Exception as raised:
            cause = raised.__cause__ if isinstance(raised.__cause__, boto.ClientError) else raised  # s3fs wraps those
        # Outside the `except`, so that no traceback shows the library's error.
        if not (_is_transient(cause) and pauses and time.monotonic() < deadline):
            error = _explain(url, cause)
            if type(error) is OffrlError:
                _file_system.cache_clear()  # the remedy may be a change to the AWS files
            raise error
        time.sleep(pauses.pop(0) * _JITTER.uniform(1, 1.5))


def _status_and_code(error: boto.ClientError) -> tuple[int, str]:
    """Return the HTTP status of a refusal and its S3 error code, cut to one word so that it can quote nothing."""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = error.response.get("Error", {}).get("Code") or status
    return status, re.sub(r"\W.*", "", str(code))


def _is_transient(error: BaseException) -> bool:
    """Say whether another try may help."""
    if isinstance(error, boto.ClientError):
        status, code = _status_and_code(error)
        return status in _TRANSIENT_STATUSES or code == "RequestTimeout"
    return isinstance(error, _CONNECTION_ERRORS)


def _explain(url: Url, error: BaseException) -> OffrlError:
    """Turn a library's error into one that says what to do, and repeats nothing of its text."""
    if isinstance(error, boto.ClientError):
        status, code = _status_and_code(error)
        return _explain_refusal(url, status, code)
    kind = type(error).__name__
    if isinstance(error, _CONNECTION_ERRORS):
        message = f"Cannot reach the server of {url} ({kind}). Check the network and AWS_ENDPOINT_URL, and try again."
    elif isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        message = f"No credentials for {url}. Set {_SET_CREDENTIALS}; to read a public bucket, OFFRL_S3_ANONYMOUS=1."
    elif isinstance(error, ValueError) and "://" not in os.environ.get("AWS_ENDPOINT_URL", "://"):
        message = "AWS_ENDPOINT_URL is no URL. Begin it with https:// or http://."
    else:
        message = f"Cannot use {url} ({kind}). Check AWS_PROFILE, AWS_ENDPOINT_URL and the files in ~/.aws."
    return OffrlError(message)


def _explain_refusal(url: Url, status: int, code: str) -> OffrlError:
    if code == "NoSuchBucket":
        return OffrlError(f'There is no bucket "{url.bucket}". Check its name and AWS_ENDPOINT_URL, or create it.')
    if code in _BAD_CREDENTIALS:
        return OffrlError(f"The server of {url} rejects the credentials ({code}). Check {_SET_CREDENTIALS}.")
    if status == 404:
        return MissingError(f"{url} does not exist. Check the name.")
    if status in (401, 403) or code == "400":  # an answer to HEAD has no body to say more in
        return DeniedError(f"Access to {url} is denied. Check the name, your permissions, and {_SET_CREDENTIALS}.")
    if status == 412 or code == "ConditionalRequestConflict":
        return ChangedError(f"{url} was changed by someone else meanwhile. Try again.")
    return OffrlError(f"The server of {url} answers {code}. Check AWS_ENDPOINT_URL and the region, or try again later.")
