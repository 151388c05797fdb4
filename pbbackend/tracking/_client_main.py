"""The program that runs a tracker's client. `_client_process` starts it by its path.

Its arguments are a file that defines a class `Client`, and the parent's pid. Standard input is a socket. Each line from
it is the JSON of a `Request`, and is answered by the JSON of a `Reply`. Neither file imports anything from pbbackend.
The program ends when the socket is shut down or its parent is gone.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import socket
import sys
import threading
from typing import Any, NamedTuple, NoReturn, Protocol

_PARENT_POLL_MS = 500


class Request(NamedTuple):
    method: str  # Of the client, or "import", which comes first and takes a module's name and `sys.path`.
    arguments: list[Any]
    environment: dict[str, str | None]  # The parent's variables that changed since the last request. None unsets one.


class Reply(NamedTuple):
    result: Any
    error: str | None = None  # The type and message of the exception that the method raised.
    is_rejection: bool = False  # The tracker refused what the request holds, and would do so again.


class Client(Protocol):
    """Its other methods are the requests, with arguments and results that JSON can hold."""

    def is_rejection(self, error: Exception) -> bool: ...

    def wait_before_exit(self) -> None:
        """Called on another thread once the parent has no more use for the process, which ends when this returns."""

    def close(self) -> None:
        """Called after the last request."""


def _import(module: str, import_path: list[str]) -> None:
    sys.path[:] = import_path
    gc.disable()  # Collections would add a quarter to the time of the import.
    try:
        importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def _answer(client: Client, request: Request) -> Reply:
    for name, value in request.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    try:
        method: Any = _import if request.method == "import" else getattr(client, request.method)
        return Reply(method(*request.arguments))
    except Exception as error:
        return Reply(None, f"{type(error).__name__}: {str(error).strip()}", client.is_rejection(error))


def _exit_when_unwanted(client: Client, connection: socket.socket, parent_pid: int) -> NoReturn:
    """The parent's death alone need not close the socket: a process that it forked may hold a copy."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    while os.getppid() == parent_pid and not poller.poll(_PARENT_POLL_MS):
        pass
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    client.wait_before_exit()
    os._exit(0)


def _main() -> None:
    client: Client = runpy.run_path(sys.argv[1])["Client"]()
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # So that nothing that the tracker starts holds the socket.
    threading.Thread(target=_exit_when_unwanted, args=(client, connection, int(sys.argv[2])), daemon=True).start()
    try:
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):  # The parent may die in the middle of a line.
            for line in connection.makefile("rb"):
                connection.sendall(json.dumps(_answer(client, Request(*json.loads(line)))).encode() + b"\n")
        client.close()
    finally:
        os._exit(0)  # A tracker's exit functions may wait for the network.


if __name__ == "__main__":
    _main()
