"""Writing one checkpoint: a single file from rank 0, or shards from every rank, perhaps in the background."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from mhc.files import atomic_write
from mhc.formats.checkpoint import HEADER_FILE, SHARDED_VERSION, write_part
from mhc.formats.distcp import index_of
from mhc.training import ranks
from mhc.training.checkpoint import state

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # One process may save shards too.


class Writer:
    """Writes under a hidden name, renames, and then calls `publish` on rank 0. All ranks call each method.

    A failure raises `RunStopped` on all of them: in `write`, or in `wait` if the write was in the background.
    """

    def __init__(self, sharded: bool, background: bool) -> None:
        self.sharded, self.background = sharded, background
        self._pending: Future[None] | None = None

    def write(self, target: Path, header: dict[str, Any], sections: state.Sections, publish: Callable[[], Any]) -> None:
        if self.sharded:
            self._write_shards(target, header, sections, publish)
            return
        content = header | state.gathered(sections)

        def write_file() -> None:
            with atomic_write(target) as partial:
                write_part(partial, content)
            publish()

        ranks.on_first_rank(write_file)

    def wait(self) -> None:
        """Return once the last checkpoint is whole and published."""
        if self._pending is not None:
            pending, self._pending = self._pending, None
            ranks.on_every_rank(pending.result)

    def close(self) -> None:
        """For a run that ends on an error: let the write finish while this process still holds the folder."""
        if self._pending is not None:
            self._pending.exception()

    def _write_shards(
        self, target: Path, header: dict[str, Any], sections: state.Sections, publish: Callable[[], Any]
    ) -> None:
        unfinished, first = ExitStack(), ranks.rank() == 0

        def begin() -> Path:
            partial = unfinished.enter_context(atomic_write(target))
            partial.mkdir()
            return partial

        def finish(save: Callable[[], Any]) -> None:
            """No collective of ours: torch's save returns only when every rank's file is on the disk."""
            with unfinished:
                try:
                    save()
                except dcp.CheckpointException as error:
                    raise _reason(error) from error
                if first:
                    content = header | {"format_version": SHARDED_VERSION, "index": files.index}
                    write_part(partial / HEADER_FILE, content)
            if first:
                publish()

        partial = ranks.on_first_rank(begin)
        files = _IndexingWriter(partial, per_thread_copy_ahead=0)
        options: dict[str, Any] = {
            "storage_writer": files,
            "planner": dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
        }
        if not self.background:
            ranks.on_every_rank(lambda: finish(lambda: dcp.save(sections, **options)))
            return
        group = _host_group() if ranks.distributed() else None
        saving: Any = dcp.async_save(sections, process_group=group, **options)  # It first copies them to the host.
        executor = ThreadPoolExecutor(1)
        self._pending = executor.submit(finish, saving.result)
        executor.shutdown(wait=False)


class _IndexingWriter(dcp.FileSystemWriter):
    """Notes where each piece went, on rank 0. Whether the metadata that a save returns says so depends on torch."""

    index: dict[str, dict[str, Any]]

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        super().finish(metadata, results)
        self.index = index_of(metadata, results)


@functools.cache
def _host_group() -> dist.ProcessGroup:
    """The background's collectives must not mix with those of training."""
    return dist.new_group(backend="gloo")


def _reason(error: dcp.CheckpointException) -> Exception:
    cause, _ = next(iter(error.failures.values()))
    # On a full disk, torch fails again as it closes the archive, which hides the reason.
    cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
    return cause if isinstance(cause, OSError) else OSError(f"{type(cause).__name__}: {cause}")
