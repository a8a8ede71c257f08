"""Makes an iterator's next item on another core while the current one is used."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def prefetched(items: Iterable[Item]) -> Generator[Item]:
    """Yield the same items, and raise the same errors, in the same order. Close it before what `items` reads from."""
    # Not `Executor.map`, which would draw all the items at once. Each is boxed in a list, so that None means the end.
    boxes = ([item] for item in items)
    try:
        with ThreadPoolExecutor(1) as thread:
            upcoming = thread.submit(next, boxes, None)
            while box := upcoming.result():
                upcoming = thread.submit(next, boxes, None)
                yield box[0]
    finally:
        boxes.close()
        if isinstance(items, Generator):
            items.close()
