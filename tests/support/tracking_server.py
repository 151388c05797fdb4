"""A real `mlflow server` on loopback, and a proxy in front of it that can simulate an outage."""

import contextlib
import http.client
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support import preloaded

_START_S = 110


def _is_healthy(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def mlflow_server(folder: Path) -> Iterator[int]:
    """Its store is server.db in that folder. Yields its port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{folder}/server.db", f"--artifacts-destination={folder}/artifacts"]
    output = folder / "server.log"
    with output.open("wb") as log:
        server = preloaded.Popen(
            command, cwd=folder, stdout=log, stderr=log, start_new_session=True, preloaded="mlflow"
        )
    try:
        deadline = time.monotonic() + _START_S
        while "running on" not in output.read_text() or not _is_healthy(port):
            assert server.poll() is None, output.read_text()
            assert time.monotonic() < deadline, output.read_text()
            time.sleep(0.1)
        yield port
    finally:
        if server.returncode is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


class Proxy(ThreadingHTTPServer):
    """Passes requests on to the server, unless `outage` is set.

    That is a status to answer with, "hang", "down" (connections are dropped), or "lose <end of a path>": such a request
    is carried out, and then its answer is lost.
    """

    def __init__(self, server_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = server_port
        self.uri = f"http://127.0.0.1:{self.server_port}"
        self.outage: int | str | None = None
        self.refused = 0
        self.rejects: Callable[[bytes], int | None] = lambda body: None  # The status for one request, if not passed on.
        self.batches: list[dict] = []
        self.authorization: str | None = None  # Of the latest request.
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self) -> None:
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Proxy

    def _handle(self) -> None:
        proxy, outage = self.server, self.server.outage
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.authorization = self.headers.get("Authorization")
        if isinstance(outage, int) or outage in ("hang", "down"):
            proxy.refused += 1
            if outage == "hang":
                proxy.released.wait()
            elif outage != "down":
                self._answer(outage, b"{}")
            return
        if status := proxy.rejects(body):
            self._answer(status, b"<html>refused</html>")
            return
        if self.path.endswith("log-batch"):
            proxy.batches.append(json.loads(body))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream)) as connection:
            connection.request(self.command, self.path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.status, response.read()
        if outage is not None and self.path.endswith(outage.removeprefix("lose ")):
            proxy.refused += 1
        else:
            self._answer(*answer)

    do_GET = do_POST = do_PUT = _handle

    def _answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
