"""One rank of a job that `launch` has started. Its standard input is a socket to the launcher."""

import json
import os
import signal
import threading
from multiprocessing.connection import Connection
from typing import Any

from mhc.training.ranks import EXPECTED_ERRORS, RunStopped


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts, there is nothing to save.
    launcher = Connection(os.dup(0))
    config = json.loads(launcher.recv_bytes())
    threading.Thread(target=_exit_with, args=(launcher,), daemon=True).start()

    from mhc.training.run import train  # Slow, so it comes after the watch has begun.

    outcome: dict[str, Any]
    try:
        outcome = {"summary": train(config)}
    except (RunStopped, *EXPECTED_ERRORS) as error:
        alone = not isinstance(error, RunStopped)
        outcome = {"error": str(error), "signal": getattr(error, "signal_number", 0), "alone": alone}
    launcher.send_bytes(json.dumps(outcome).encode())


def _exit_with(launcher: Connection) -> None:
    """The launcher sends nothing more, so this wakes only when it has died."""
    launcher.poll(None)
    os._exit(1)


if __name__ == "__main__":
    main()
