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

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
