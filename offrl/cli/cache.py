"""The cache command lists or clears the cache folder."""

import time
from typing import Any

import click

import offrl
from offrl.cli import options


def _size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    return f"{count / 1e3:,.1f} kB"


def _describe(found: dict[str, Any]) -> str:
    lines = []
    if found["freed"]:
        lines.append(f"Freed {_size(found['freed'])}.")
    limit = "no limit" if found["limit"] is None else f"a limit of {_size(found['limit'])}"
    lines.append(f"{found['path']} holds {_size(found['bytes'])}, with {limit}.")
    if found["entries"]:
        lines.append(_entry_table(found["entries"]))
    return "\n".join(lines)


def _entry_table(entries: list[dict[str, Any]]) -> str:
    """Make a table with one row for all entries of the same kind and source."""
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for entry in entries:
        groups.setdefault((entry["kind"], entry["source"]), []).append(entry)

    rows = [("kind", "size", "last used", "source")]
    for (kind, source), group in groups.items():
        size = _size(sum(entry["bytes"] for entry in group))
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(group[0]["used"]))
        rows.append((kind, size, last_used, source))
    return options.table(rows)


@click.command(epilog="Example: offrl cache --clear")
@click.option("--clear", is_flag=True, help="Delete all that offrl put there. Runs in progress are not disturbed.")
@options.prints(_describe)
def cache(clear: bool) -> dict[str, Any]:
    """List or clear the cache of downloaded, decoded and converted data.

    OFFRL_CACHE sets its folder, and OFFRL_CACHE_LIMIT its size, such as 50GB.
    """
    return offrl.cache(clear)
