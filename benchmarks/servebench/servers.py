"""Starting either server with the same flags."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import BenchmarkError
from servebench.models import write_repository

_START_S = 120
# Otherwise Triton's numpy would take every core for the MLP, and fight the server and the client for them.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

Command = tuple[list[str], dict[str, str]]  # Its words, and what it needs in its environment.
OURS: Command = [sys.executable, "-m", "pbbackend", "serve"], {}


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    grpc_port: int
    repository: Path
    log: Path

    def ask(self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> tuple[Any, bytes]:
        """Returns the response's JSON, and the binary data after it."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            data = response.read()
        if response.status != 200:
            raise BenchmarkError(f"{self.name} answered {path} with {response.status}: {data[:200]!r}")
        size = int(response.getheader("Inference-Header-Content-Length") or len(data))
        return json.loads(data[:size] or b"null"), data[size:]

    def successes(self, model: str) -> int:
        [statistics] = self.ask(f"/v2/models/{model}/stats")[0]["model_stats"]
        return int(statistics["inference_stats"]["success"]["count"])


def triton_command(environment: Path) -> Command:
    """`environment` is a virtual one with NVIDIA's wheel and numpy 1, as `make bench-serving` makes it."""
    environment = environment.absolute()
    root = next(environment.glob("lib/python3.*/site-packages/pytriton/tritonserver"), None)
    if root is None:
        raise BenchmarkError(f"{environment} has no nvidia-pytriton: `make bench-serving` makes such an environment")
    program = root / "bin" / "tritonserver"
    stub = root / "backends" / "python" / "triton_python_backend_stub"
    shutil.copyfile(root / "python_backend_stubs" / root.parents[2].name.removeprefix("python") / stub.name, stub)
    for each in program, stub:
        each.chmod(0o755)
    asking = [str(environment / "bin" / "python"), "-c", "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"]
    variables = {
        "LD_LIBRARY_PATH": subprocess.check_output(asking, text=True).strip(),
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }
    return [str(program), f"--backend-directory={root / 'backends'}"], variables


@contextlib.contextmanager
def running(name: str, command: Command, folder: Path, models: set[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        server = Server(name, one.getsockname()[1], two.getsockname()[1], folder / name, folder / f"{name}.log")
    write_repository(server.repository, models)
    flags = [f"--model-repository={server.repository}", f"--http-port={server.port}", f"--grpc-port={server.grpc_port}"]
    flags += ["--http-address=127.0.0.1", "--grpc-address=127.0.0.1", "--log-format=default", "--exit-timeout-secs=5"]
    flags += ["--allow-metrics=false", "--allow-vertex-ai=false", "--allow-sagemaker=false"]
    with server.log.open("ab") as log:
        environment = os.environ | _ONE_THREAD | command[1]
        process = subprocess.Popen([*command[0], *flags], stdout=log, stderr=log, env=environment)
    try:
        _wait_until_ready(server, process)
        yield server
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _wait_until_ready(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, http.client.HTTPException, BenchmarkError):
            server.ask("/v2/health/ready")
            return
        time.sleep(0.05)
    raise BenchmarkError(f"{server.name} did not start:\n{server.log.read_text(errors='replace')[-2000:]}")
