"""The host's end of the process that runs MLflow's client.

MLflow and urllib3 draw from the global generator of `random`, which a run seeds for users' code, so in the host an
outage would change the weights. They also print and log, and a request that hangs cannot be interrupted.

It is a plain subprocess and not a stub: at exit a pool closes before the hub that it serves, and it is the hub's close
that sends the last points.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from typing import Any

from pbbackend.errors import Error
from pbbackend.tracking import _mlflow_client
from pbbackend.tracking._mlflow_client import Reply, Request


class ClientProcess:
    """One thread makes requests and closes it. Any thread may call `interrupt`."""

    def __init__(self) -> None:
        self._environment = _environment()
        self._socket, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(self._socket)
            for end in self._socket, theirs:
                end.setblocking(True)  # Whatever default timeout the host has set.
            self._process = subprocess.Popen(
                [sys.executable, "-P", _mlflow_client.__file__, str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=self._environment,
                start_new_session=True,  # After Ctrl-C the host still sends its last points.
            )
            undo.pop_all()
        self._replies = self._socket.makefile("rb")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def request(self, method: str, *arguments: object) -> Any:
        """Calls a method of `_mlflow_client.Client` and waits. Raises Error if that raised, or if the process ended."""
        request = Request(method, list(arguments), self._environment_changes())
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
            line = self._replies.readline()
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            code = self._process.wait()
            raise Error(f"MLflow's process {f'was killed by signal {-code}' if code < 0 else f'exited with {code}'}")
        reply = Reply(*json.loads(line))
        if reply.error is not None:
            raise Error(reply.error)
        return reply.result

    def _environment_changes(self) -> dict[str, str | None]:
        """MLflow reads its credentials at each request, so a host can renew a token while it runs."""
        old, new = self._environment, _environment()
        self._environment = new
        return {name: new.get(name) for name in old.keys() | new.keys() if old.get(name) != new.get(name)}

    def interrupt(self) -> None:
        """Makes the process exit, even in the middle of a request. Does not wait."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self._replies.close()
        self._socket.close()
        self._process.wait()


def _environment() -> dict[str, str]:
    """Unlike `os.environ.copy()`, this does not fail if another thread removes a variable meanwhile."""
    return {name: value for name in os.environ if (value := os.environ.get(name)) is not None}
