"""Making the next item on another core while this one is used."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def prefetched(items: Iterable[Item]) -> Generator[Item]:
    """The same items and errors in the same order. Close it before closing what `items` reads from."""
    source = ([item] for item in items)
    try:
        with ThreadPoolExecutor(1) as thread:
            upcoming = thread.submit(next, source, None)
            while boxed := upcoming.result():
                upcoming = thread.submit(next, source, None)
                yield boxed[0]
    finally:
        source.close()
        if isinstance(items, Generator):
            items.close()
