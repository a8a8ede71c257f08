"""The publish command uploads a store or a run to a bucket."""

from typing import Any

import click

import offrl
from offrl.cli import options


def _describe(result: dict[str, Any]) -> str:
    return f"Published the {result['kind']} as {result['url']} ({options.number(result['bytes'] / 1e6)} MB)."


@click.command(epilog="Example: offrl publish data.zarr s3://my-bucket/data.zarr")
@click.argument("src")
@click.argument("url")
@options.overwrite
@options.quiet
@options.prints(_describe)
def publish(**arguments: Any) -> dict[str, Any]:
    """Upload the store or finished run SRC to s3://BUCKET/NAME, so that readers never see half of it.

    Other commands then take URL as DATA or RUN. Credentials come from the AWS environment variables or files.
    """
    return offrl.publish(**arguments)
