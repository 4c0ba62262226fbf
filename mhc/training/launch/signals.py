"""Turning SIGTERM and Ctrl-C into a flag, which the training loop reads between steps."""

import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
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


@contextmanager
def outliving_the_reader() -> Iterator[None]:
    """Drop what is printed once nobody reads it. Ctrl-C on `mhc train | tee log` ends `tee` before the save."""
    out: Any = _Unread(sys.stdout)
    err: Any = _Unread(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield


class _Unread:
    """A text stream that turns to the null device when its pipe or terminal has gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as null:  # Python's own flush at exit must not fail either.
                os.dup2(null.fileno(), self._stream.fileno())
