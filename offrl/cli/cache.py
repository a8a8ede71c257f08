"""The command about the cache folder."""

import time
from typing import Any

import click

import offrl
from offrl.cli import options


def _size(count: int) -> str:
    unit, size = next((pair for pair in [("GB", 1e9), ("MB", 1e6)] if count >= pair[1]), ("kB", 1e3))
    return f"{count / size:,.1f} {unit}"


def _describe(found: dict[str, Any]) -> str:
    limit = "no limit" if found["limit"] is None else f"a limit of {_size(found['limit'])}"
    lines = [f"Freed {_size(found['freed'])}."] if found["freed"] else []
    lines.append(f"{found['path']} holds {_size(found['bytes'])}, with {limit}.")
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for entry in found["entries"]:
        groups.setdefault((entry["kind"], entry["source"]), []).append(entry)
    rows = [
        (
            kind,
            _size(sum(entry["bytes"] for entry in entries)),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entries[0]["used"])),
            source,
        )
        for (kind, source), entries in groups.items()
    ]
    return "\n".join([*lines, options.table([("kind", "size", "last used", "source"), *rows])] if rows else lines)


@click.command(epilog="Example: offrl cache --clear")
@click.option("--clear", is_flag=True, help="Delete all that offrl put there. Runs in progress are not disturbed.")
@options.prints(_describe)
def cache(clear: bool) -> dict[str, Any]:
    """List or clear the cache of downloaded, decoded and converted data.

    OFFRL_CACHE sets its folder, and OFFRL_CACHE_LIMIT its size, such as 50GB.
    """
    return offrl.cache(clear)
