"""Ending every rank within seconds when one fails or dies.

NCCL and HCCL leave the others in a collective until it times out, where no Python handler runs. So each rank keeps
a socket to rank 0, watched by a thread. A rank sends its outcome there, and the system closes it if the rank dies.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import torch.distributed as dist

from mhc.training import ranks

GRACE_SECONDS = 3.0  # for the others to fail in the same way, as all do on a bad setting
CONNECT_SECONDS = 120.0


class Watchdog:
    """A context that all ranks enter and leave together. `host` is rank 0's address.

    An error that every rank raises propagates as usual. Any other is printed, and every process exits with 1.
    """

    def __init__(self, host: str) -> None:
        self.rank, self.reported = dist.get_rank(), False
        server = _listen(host) if self.rank == 0 else None
        port, key = ranks.on_first_rank(lambda: (server.getsockname()[1] if server else 0, secrets.token_hex(16)))
        self.threads = [threading.Thread(target=self._watch, daemon=True)]
        self.hub = _connection(socket.create_connection((host, port), CONNECT_SECONDS))
        self.hub.send_bytes(f"{key} {self.rank}".encode())
        if server is not None:
            self.threads.append(threading.Thread(target=_judge, args=(_accept(server, key),), daemon=True))
        for thread in self.threads:
            thread.start()

    def __enter__(self) -> "Watchdog":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.report(error)
        for thread in self.threads:
            thread.join()
        self.hub.close()

    def report(self, error: BaseException | None) -> None:
        """Tell rank 0 how this rank's job has ended. Only the first call counts."""
        if isinstance(error, KeyboardInterrupt):
            _exit(130)
        if self.reported:
            return
        self.reported = True
        summary = details = ""
        if error is not None and not isinstance(error, ranks.RunStopped):
            summary = str(error) if isinstance(error, ranks.EXPECTED_ERRORS) else f"{type(error).__name__}: {error}"
            details = "" if isinstance(error, ranks.EXPECTED_ERRORS) else "".join(traceback.format_exception(error))
        with suppress(OSError):  # Rank 0 is gone, which `_watch` sees too.
            self.hub.send_bytes(json.dumps([summary, details]).encode())

    def _watch(self) -> None:
        speaks = self.rank > 0 and os.environ.get("LOCAL_RANK") == "0"  # Each node's log gets the cause.
        try:
            cause = self.hub.recv_bytes().decode()
        except (EOFError, OSError):
            cause, speaks = _died(0), speaks or self.rank == 1
        if cause:
            if speaks:
                print(cause, file=sys.stderr)
            _exit(1)


def _judge(members: dict[Any, int]) -> None:
    """On rank 0: answer every rank with the reason to exit, or with nothing."""
    if cause := _first_failure(members):
        print(cause, file=sys.stderr, flush=True)
    for member in sorted(members, key=members.__getitem__, reverse=True):  # Rank 0 last, as it exits on reading.
        with suppress(OSError), member:
            member.send_bytes(cause.encode())


def _first_failure(members: dict[Any, int]) -> str:
    outcomes: list[str] = []
    cause, deadline = "", None
    while len(outcomes) < len(members):
        ready: list[Any] = wait(list(members), None if deadline is None else deadline - time.monotonic())
        if not ready:
            return cause
        for member in ready:
            try:
                summary, details = json.loads(member.recv_bytes())
            except (EOFError, OSError):
                return _died(members[member])
            outcomes.append(summary)
            if summary and not cause:
                cause = f"{details}error on rank {members[member]}, so all ranks stop: {summary}"
                deadline = time.monotonic() + GRACE_SECONDS
    return cause if len(set(outcomes)) > 1 else ""


def _died(rank: int) -> str:
    return f"rank {rank} has died, so all ranks stop. It crashed or was killed, as when its node runs out of memory"


def _listen(host: str) -> socket.socket:
    if host in ("127.0.0.1", "localhost"):
        return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    # A node may resolve its own name to another address than its peers do.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)


def _accept(server: socket.socket, key: str) -> dict[Any, int]:
    """Each rank's connection. Whatever else knocks does not know `key`, and is dropped."""
    members: dict[Any, int] = {}
    with server:
        server.settimeout(CONNECT_SECONDS)
        while len(members) < dist.get_world_size():
            member = _connection(server.accept()[0])
            with suppress(EOFError, OSError):
                if member.poll(10) and (words := member.recv_bytes(64).split())[:1] == [key.encode()]:
                    members[member] = int(words[1])
    return members


def _connection(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    return Connection(connected.detach())


def _exit(status: int) -> NoReturn:
    """Without Python's clean-up, in which destroying the process group would wait for the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
