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

_PAUSES, TRANSFER_PAUSES = (0.1, 0.2, 0.4, 0.8), (2, 4, 8, 16)  # seconds between tries
_JITTER = random.SystemRandom()  # the shared generator belongs to the caller
_LOST = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, TransportError, TimeoutError)
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_SET_CREDENTIALS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class MissingError(OffrlError):
    """There is no such object."""


class DeniedError(OffrlError):
    """Also the answer about a missing object, to those who may not list its bucket."""


class ChangedError(OffrlError):
    """An object is not in the state that the request was conditional on."""


def head(url: Url, **options: Any) -> dict[str, Any]:
    return _request(url, lambda s3: s3.call_s3("head_object", Bucket=url.bucket, Key=url.key, **options))


def get(url: Url, **options: Any) -> tuple[bytes, str]:
    """The content and the ETag. s3fs's own reads take no conditions."""

    async def read(s3: Any) -> tuple[bytes, str]:
        response = await s3._call_s3("get_object", Bucket=url.bucket, Key=url.key, **options)
        try:
            return await response["Body"].read(), response["ETag"]
        finally:
            response["Body"].close()

    return _request(url, lambda s3: sync(s3.loop, read, s3), transfers="Range" in options)


def objects_under(url: Url) -> dict[str, dict[str, Any]]:
    """By relative name, without the empty objects that stand for folders. s3fs's own listings tidy odd names."""
    found: dict[str, dict[str, Any]] = {}
    options = {"Bucket": url.bucket, "Prefix": f"{url.key}/"}
    while True:
        page = _request(url, lambda s3: s3.call_s3("list_objects_v2", **options))
        entries = (entry for entry in page.get("Contents", ()) if not entry["Key"].endswith("/"))
        found |= {entry["Key"].removeprefix(f"{url.key}/"): entry for entry in entries}
        if not page.get("IsTruncated"):
            return found
        options["ContinuationToken"] = page["NextContinuationToken"]


def put(url: Url, content: bytes, **options: Any) -> None:
    arguments = {"Bucket": url.bucket, "Key": url.key, "Body": content, **options}
    _request(url, lambda s3: s3.call_s3("put_object", timeout=_deadline(len(content)), **arguments), uploads=True)


def put_file(url: Url, path: Path, sent: Callable[[int], object], *, overwrite: bool = True, **options: Any) -> None:
    """A large file goes in parts, which the server shows only once it has all. `sent` gets the bytes so far."""
    size = path.stat().st_size
    options |= {
        "mode": "overwrite" if overwrite else "create",
        "chunksize": max(BLOCK_BYTES, size // 9000),  # S3 takes 10,000 parts
        "callback": Callback(hooks={"sent": lambda size, value: sent(value)}),
        "timeout": _deadline(size),
    }
    _request(url, lambda s3: s3.put_file(str(path), str(url), **options), uploads=True)


def delete(url: Url) -> None:
    _request(url, lambda s3: s3.call_s3("delete_object", Bucket=url.bucket, Key=url.key))


def in_parallel(work: Callable[[Item], Value], items: Iterable[Item]) -> Generator[Value, None, None]:
    """The results in order, with at most `AT_ONCE` of them in memory."""
    pool, pending = ThreadPoolExecutor(AT_ONCE), deque[Future[Value]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) == AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _deadline(size: int) -> float:
    """Nothing else ends an upload to a server that stops reading."""
    return 4 * UPLOAD_SILENCE_SECONDS + size / 10_000


@lru_cache(maxsize=2)
def _file_system(uploads: bool, *identity: object) -> Any:
    config = {
        "connect_timeout": SILENCE_SECONDS,
        "read_timeout": UPLOAD_SILENCE_SECONDS if uploads else SILENCE_SECONDS,
        "retries": {"mode": "standard", "total_max_attempts": 5 if uploads else 1},  # a part must not fail the file
        "response_checksum_validation": "when_required",  # some servers send a whole object's with a part of it
    }
    anonymous = os.environ.get("OFFRL_S3_ANONYMOUS", "").lower() not in ("", "0", "false", "no")
    s3 = S3FileSystem(anon=anonymous, config_kwargs=config, max_concurrency=AT_ONCE, skip_instance_cache=True)
    s3.retries = 1
    s3.connect()
    return s3


def _request(url: Url, send: Callable[[Any], Value], uploads: bool = False, transfers: bool = False) -> Value:
    """A transfer comes after the server has answered, so it outlasts an outage that a first contact does not.

    The libraries' messages can quote keys, signatures and the endpoint, so they are never passed on.
    """
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "OFFRL_S3_")))
    pauses, give_up = list(_PAUSES), time.monotonic() + 1.5 * SILENCE_SECONDS
    if uploads or transfers:
        pauses, give_up = [*_PAUSES, *TRANSFER_PAUSES], math.inf
    while True:
        try:
            return send(_file_system(uploads, os.getpid(), *settings))
        except Exception as raised:
            cause = raised.__cause__ if isinstance(raised.__cause__, boto.ClientError) else raised  # s3fs wraps those
            error, may_pass = _explained(url, cause)
        if not (may_pass and pauses and time.monotonic() < give_up):
            if type(error) is OffrlError:
                _file_system.cache_clear()  # the remedy may be a change to the AWS files
            raise error
        time.sleep(pauses.pop(0) * _JITTER.uniform(1, 1.5))


def _explained(url: Url, error: BaseException) -> tuple[OffrlError, bool]:
    """What to tell the user, and whether another try may help."""
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = re.sub(r"\W.*", "", str(error.response.get("Error", {}).get("Code") or status))
        return _refusal(url, status, code), status in (429, 500, 502, 503, 504) or code == "RequestTimeout"
    kind = type(error).__name__
    if isinstance(error, _LOST):
        message = f"Cannot reach the server of {url} ({kind}). Check the network and AWS_ENDPOINT_URL, and try again."
    elif isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        message = f"No credentials for {url}. Set {_SET_CREDENTIALS}; to read a public bucket, OFFRL_S3_ANONYMOUS=1."
    elif isinstance(error, ValueError) and "://" not in os.environ.get("AWS_ENDPOINT_URL", "://"):
        message = "AWS_ENDPOINT_URL is no URL. Begin it with https:// or http://."
    else:
        message = f"Cannot use {url} ({kind}). Check AWS_PROFILE, AWS_ENDPOINT_URL and the files in ~/.aws."
    return OffrlError(message), isinstance(error, _LOST)


def _refusal(url: Url, status: int, code: str) -> OffrlError:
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
