"""Real servers on loopback, and plain HTTP to them."""

import contextlib
import http.client
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn

from support.logs import until

WAIT_S = 100
EXAMPLES = Path(__file__).parents[2] / "examples" / "serving"
# The command line of a real tritonserver. If it is set, `either_server` runs that in place of ours.
TRITON = shlex.split(os.environ.get("PBBACKEND_TEST_TRITON", ""))
on_triton = bool(TRITON)


class Answer(NamedTuple):
    status: int
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def error(self) -> str:
        return self.json["error"]


class Address:
    def __init__(self, port: int) -> None:
        self.port = port

    def connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=WAIT_S))

    def ask(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Answer:
        """A POST if there is a body. A dict goes as JSON."""
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json", **(headers or {})}
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.read())


class Host(Address):
    """`python -m ARGV`, with its output in a file."""

    program = (sys.executable, "-m")
    is_triton = False
    grpc_port = 0

    def __init__(self, folder: Path, *argv: object, port: int = 0, env: dict[str, str] | None = None, **options: Any):
        super().__init__(port)
        self._console = folder / "console.txt"
        with self._console.open("wb") as console:
            self.process = subprocess.Popen(
                [*self.program, *map(str, argv)],
                cwd=folder,
                env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
                **options,
            )

    @property
    def console(self) -> str:
        return self._console.read_text(errors="replace")

    def shows(self, pattern: str) -> re.Match[str]:
        """Waits until the process has printed a match for `pattern`."""

        def look() -> re.Match[str] | None:
            has_ended = self.process.poll() is not None
            found = re.search(pattern, self.console)
            assert found or not has_ended, self.console
            return found

        return until(look)

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        return self.process.wait(WAIT_S)

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@contextlib.contextmanager
def serving(folder: Path, repository: Path, *options: object) -> Iterator[Host]:
    with Host(folder, "pbbackend", "serve", repository, "--port", 0, *options) as host:
        host.port = int(host.shows(r"listening on http://127\.0\.0\.1:(\d+)")[1])
        yield host


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Triton(Host):
    program = TRITON
    is_triton = True


@contextlib.contextmanager
def either_server(folder: Path, repository: Path, *flags: str) -> Iterator[Host]:
    """Ours or Triton, with HTTP and gRPC. Both get the same flags."""
    if not on_triton:
        with serving(folder, repository, "--grpc-port", 0, *flags) as host:
            host.grpc_port = int(host.shows(r"listening on grpc://127\.0\.0\.1:(\d+)")[1])
            yield host
        return
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        port, grpc_port = one.getsockname()[1], two.getsockname()[1]
    own = f"--model-repository={repository}", f"--http-port={port}", f"--grpc-port={grpc_port}", "--exit-timeout-secs=2"
    with _Triton(folder, *own, *flags, port=port) as host:
        host.grpc_port = grpc_port
        host.shows("Started HTTPService")
        until(lambda: _is_listening(port))
        yield host


@contextlib.contextmanager
def in_this_process(app: Any) -> Iterator[Address]:
    """Serves an ASGI app with uvicorn, on a thread."""
    server = uvicorn.Server(uvicorn.Config(app, lifespan="on", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            until(lambda: server.started or not thread.is_alive())
            assert server.started
            yield Address(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join(WAIT_S)


def children(pid: int | str = "self") -> set[int]:
    """The pids of a process's children."""
    found = set()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError):  # The thread has ended.
            found.update(map(int, (thread / "children").read_text().split()))
    return found


def write_model(repository: Path, name: str, config: str | None, source: str = "", *, versions=(1,)) -> Path:
    """Each model.py has three lines of imports, and then `source`."""
    folder = repository / name
    folder.mkdir(parents=True)
    if config is not None:
        (folder / "config.pbtxt").write_text(textwrap.dedent(config))
    imports = (
        "import asyncio, json, os, pathlib, time\nimport numpy as np\nimport triton_python_backend_utils as pb_utils\n"
    )
    for version in versions:
        (folder / str(version)).mkdir()
        (folder / str(version) / "model.py").write_text(imports + textwrap.dedent(source).lstrip("\n"))
    return folder
