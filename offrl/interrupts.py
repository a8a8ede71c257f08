"""Turning Ctrl-C and SIGTERM into a request that a loop honours where its state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_interrupts(insists: bool = True) -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. With `insists`, a second raises `KeyboardInterrupt` at once."""
    requested = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if insists and requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, handle)
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
