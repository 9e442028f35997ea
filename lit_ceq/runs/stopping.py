"""Stop signals: acted on at once, or noted while training so that it can save first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM)

# sysexits' "try again": the job's time is nearly up, and it should go back in the queue.
REQUEUE_EXIT_CODE = 75


class Stopped(SystemExit):
    """The process stopped on a signal. The same command continues the work."""

    def __init__(self, number: int) -> None:
        super().__init__(REQUEUE_EXIT_CODE if number == signal.SIGUSR1 else 128 + number)
        self.signal = signal.Signals(number)


def stop_now(number: int, _frame: FrameType | None) -> None:
    raise Stopped(number)


@contextmanager
def handling_stop_signals(handler: Callable[[int, FrameType | None], Any]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, original in previous.items():
            signal.signal(number, original)
