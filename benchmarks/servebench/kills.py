"""Killing a model's only stub once a second, under load."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass

from servebench.loads import HttpLoad, WrkCounts
from servebench.servers import Server


@dataclass(frozen=True)
class Kills:
    kills: int
    counts: WrkCounts


def kill_under_load(load: HttpLoad, server: Server, seconds: int) -> Kills:
    """The model takes one request at a time, so a kill may cost one."""
    pid_file = server.repository / load.model / "1" / "pid"
    killed: set[int] = set()
    wrk, began_at = load.start(server, seconds), time.monotonic()
    for second in range(seconds):
        time.sleep(max(began_at + second + 0.5 - time.monotonic(), 0))
        with contextlib.suppress(ValueError, ProcessLookupError):  # Its replacement is still starting.
            if (pid := int(pid_file.read_text())) not in killed:
                os.kill(pid, signal.SIGKILL)
                killed.add(pid)
    counts = load.finish(wrk)
    load.check(server)
    return Kills(len(killed), counts)
