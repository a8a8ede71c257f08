"""URLs that are safe to print and to record."""

import os
import re
from dataclasses import dataclass

from offrl.errors import OffrlError
from offrl.files import DOWNLOAD_MARK, PathLike


@dataclass(frozen=True)
class Url:
    """The address of an object in a bucket, or of a folder of them."""

    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> "Url":
        return Url(self.bucket, f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]


def parse(given: PathLike) -> Url:
    """Read an `s3://` URL. What is refused here may hold a secret, so no message repeats it."""
    scheme, _, rest = os.fspath(given).partition(":/")
    bucket, _, key = rest.removeprefix("/").rstrip("/").partition("/")
    if scheme.lower() != "s3":
        raise OffrlError("Of URLs, offrl takes only s3://BUCKET/NAME. Copy other files with the tool for their server.")
    if re.search("[:@]", bucket) or "?" in rest:
        raise OffrlError(
            "A URL must not hold credentials or a query. Write s3://BUCKET/NAME, and set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, with AWS_ENDPOINT_URL for a server other than AWS."
        )
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or not is_plain(key):
        raise OffrlError('A URL needs a bucket and a name, with no empty, "." or ".." part. Write s3://BUCKET/NAME.')
    return Url(bucket, key)


def is_plain(name: str) -> bool:
    """Say whether a file of this relative name stays inside its folder, and has no other name."""
    return name.isprintable() and not {"", ".", "..", DOWNLOAD_MARK} & set(name.split("/"))
