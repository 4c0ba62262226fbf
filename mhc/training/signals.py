"""Turning SIGTERM and Ctrl-C into a flag, which the training loop reads between steps."""

import signal
import threading
import time
from typing import Any


class StopSignals:
    """Between `catch` and `release`, a signal only sets `received`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received = 0
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def catch(self) -> None:
        if threading.current_thread() is threading.main_thread():  # Only that one may handle signals.
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}

    def release(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, frame: object) -> None:
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
        # One key press can arrive twice. torch's launcher passes a second one on as SIGTERM.
        elif signal.SIGINT in (number, self.received) and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt
