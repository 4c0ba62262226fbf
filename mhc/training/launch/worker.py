"""One rank of a job that `launch` has started: `python -m mhc.training.launch.worker FOLDER LAUNCHER_PID`."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from mhc.config import Config
from mhc.errors import plain_warnings
from mhc.training.ranks import EXPECTED_ERRORS, RunStopped

SETTINGS_FILE = "settings.json"


def outcome_file(folder: Path, local_rank: int) -> Path:
    return folder / f"outcome-{local_rank}.json"


@plain_warnings()
def main(folder: Path, launcher: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts, there is nothing to save.
    threading.Thread(target=_exit_with, args=(launcher,), daemon=True).start()

    from mhc.training.run import train  # Slow, so it comes after the watch has begun.

    outcome: dict[str, Any]
    try:
        outcome = {"summary": train(Config.from_dict(json.loads((folder / SETTINGS_FILE).read_text())))}
    except (RunStopped, *EXPECTED_ERRORS) as error:
        outcome = {"error": str(error), "signal": getattr(error, "signal_number", 0)}
    file = outcome_file(folder, int(os.environ["LOCAL_RANK"]))
    file.with_suffix(".partial").write_text(json.dumps(outcome))
    file.with_suffix(".partial").replace(file)
    # On a failure the launcher stops the other ranks, which may still be waiting to meet this one.
    sys.exit(int("error" in outcome))


def _exit_with(launcher: int) -> None:
    """A launcher that is killed cannot stop its ranks."""
    while os.getppid() == launcher:
        time.sleep(0.02)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
