"""The host's end of the process that runs MLflow's or W&B's client.

MLflow and urllib3 draw from the global generator of `random`, which a run seeds for users' code, so in the host an
outage would change the weights. W&B would prompt on the host's terminal, and give our run to the host's next
`wandb.init()`. Both print and log, and a request that hangs cannot be interrupted.

It is a plain subprocess and not a stub: at exit a pool closes before the hub that it serves, and it is the hub's close
that sends the last points.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from pbbackend._util.addresses import hide_in_text, with_escaped_password
from pbbackend.errors import Error
from pbbackend.log.routing import WITHOUT_HOOK
from pbbackend.tracking import _client_main
from pbbackend.tracking._client_main import Reply, Request
from pbbackend.tracking._receiver import SessionContext

_ADDRESS_VARIABLES = "http_proxy", "https_proxy", "all_proxy", "wandb_base_url"

Call = Callable[..., Any]  # Makes a request, from the name of a method and its arguments.


class Rejected(Error):
    """The tracker answered, and refused what the request holds."""


class RemoteClient:
    """Starts the process at the first request, and again if it has died. An outage of the server does not end it.

    `tracker` is a name such as "MLflow", and `module` its library. `file` defines the `Client`. `prepare` makes the
    requests that each new process needs. One thread makes requests and closes it. Any thread may call `interrupt`.
    """

    def __init__(
        self, context: SessionContext, *, tracker: str, module: str, file: str, prepare: Callable[[Call], None]
    ) -> None:
        self._context = context
        self._tracker, self._module, self._file = tracker, module, file
        self._prepare = prepare
        self._process: _Process | None = None
        self._is_prepared = False

    def start(self) -> "_Process":
        """Does nothing if the process is running and prepared."""
        if self._process is None or self._process.has_ended():
            self._context.before_local_work()
            self.close()
            self._process = _Process(self._tracker, self._file)
        if not self._is_prepared:
            self._context.before_local_work()
            self._process.request("import", self._module, [each for each in sys.path if isinstance(each, str)])
            self._context.before_request()
            self._prepare(self._process.request)
            self._is_prepared = True
        return self._process

    def request(self, method: str, *arguments: object) -> Any:
        """Calls a method of the `Client` and waits. Raises Rejected, or Error for any other failure."""
        process = self.start()
        self._context.before_request()
        return process.request(method, *arguments)

    def interrupt(self) -> None:
        """Makes the request that is under way fail, and the process exit. Does not wait."""
        if (process := self._process) is not None:
            process.interrupt()

    def close(self) -> None:
        process, self._process, self._is_prepared = self._process, None, False
        if process is not None:
            process.close()


class _Process:
    def __init__(self, tracker: str, file: str) -> None:
        self._tracker = tracker
        self._environment = _environment()
        self._socket, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(self._socket)
            for end in self._socket, theirs:
                end.setblocking(True)  # Whatever default timeout the host has set.
            self._process = subprocess.Popen(
                [sys.executable, "-P", WITHOUT_HOOK, _client_main.__file__, file, str(os.getpid())],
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
        request = Request(method, list(arguments), self._environment_changes())
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
            line = self._replies.readline()
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            code = self._process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            raise Error(f"{self._tracker}'s process {how}")
        reply = Reply(*json.loads(line))
        if reply.error is not None:
            raise (Rejected if reply.is_rejection else Error)(hide_in_text(reply.error))
        return reply.result

    def _environment_changes(self) -> dict[str, str | None]:
        """MLflow reads its credentials at each request, so a host can renew a token while it runs."""
        old, new = self._environment, _environment()
        self._environment = new
        return {name: new.get(name) for name in old.keys() | new.keys() if old.get(name) != new.get(name)}

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self._replies.close()
        self._socket.close()
        self._process.wait()


def _environment() -> dict[str, str]:
    """Unlike `os.environ.copy()`, this does not fail if another thread removes a variable meanwhile.

    A library would take a part of an unescaped password for the port, and quote that in an error.
    """
    return {
        name: with_escaped_password(value) if name.lower() in _ADDRESS_VARIABLES else value
        for name in os.environ
        if (value := os.environ.get(name)) is not None
    }
