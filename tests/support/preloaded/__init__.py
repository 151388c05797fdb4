"""Starts Python programs by forking a server that has imported their slow libraries, such as torch.

Such a program is a child of the process that starts it, as any other. It has its own arguments, environment, folder,
descriptors, limits, namespaces and random seeds, and it imports pbbackend itself. It differs in that the libraries are
already there, and in what Python and they read only at their start: it has the values of `_AT_START`, as stubs do. A
test of the start itself, or of what a program imports, must not use this.

PBBACKEND_TEST_COLD=1 starts every program the ordinary way.
"""

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_FOR_COMMANDS = ["typer", "pydantic.main", "pydantic.type_adapter", "pydantic.types", "importlib.metadata", "logging"]
LIBRARIES = {
    "typer": _FOR_COMMANDS,
    "torch": ["torch", "torch._dynamo", "numpy.random", "safetensors.torch", "rich.progress", *_FOR_COMMANDS],
    "mlflow": ["mlflow", "mlflow.store.tracking.sqlalchemy_store", "mlflow.store.model_registry.sqlalchemy_store"],
}
_AT_START = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_AT_START |= {"PYTHONHASHSEED": "0", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_READ_AT_IMPORT = "ATEN_", "CUDA_", "LD_", "MKL_", "OMP_", "ONEDNN_", "TORCH_"
_ROOM_FOR_ARGUMENTS = 8192
_SET_CHILD_SUBREAPER = 36
_HERE = Path(__file__).parent

_ColdPopen = subprocess.Popen
_lock = threading.Lock()
servers = {}  # By library: the socket, and the process unless it was inherited. Each is a child of `owner`.
owner = os.getpid()
may_start_servers = True


class Popen(_ColdPopen):
    """`preloaded` is a key of LIBRARIES. Then the command is `sys.executable` with a script, -m or -c, which commands
    such as nsenter may precede, and it needs `start_new_session`.

    As `subprocess.Popen`, this class also forks the helpers that pbbackend starts: see `_library_of_helper`.
    """

    def __init__(self, args, *positional, preloaded=None, **options):
        library = preloaded or _library_of_helper(args, options.get("env") or os.environ)
        is_possible = library and os.getpid() == owner and (may_start_servers or library in servers)
        if not is_possible or os.environ.get("PBBACKEND_TEST_COLD"):
            super().__init__(args, *positional, **options)
            return
        assert options["start_new_session"]
        words, passed = list(map(str, args)), list(options.get("pass_fds", ()))
        at = words.index(sys.executable) + 1
        while words[at].startswith("-") and words[at] not in ("-m", "-c"):
            at += 1
        may_start_helpers = preloaded in ("torch", "mlflow")
        with _lock:
            server = _server(library)
            # The messenger starts as the program would have, and sends the server all that it finds itself with.
            words[at:at] = [str(_HERE / "messenger.py"), json.dumps([server.fileno(), passed, may_start_helpers])]
            with _adopting_orphans():
                super().__init__(words, *positional, **options | {"pass_fds": [*passed, server.fileno()]})
                assert self.wait() == 0, f"the messenger failed: {words}"
                self.args, self.pid, self.returncode = args, int(server.recv(1 << 16)), None


def _library_of_helper(args, env):
    """For the fork server of a run's stubs, unless its environment is not the usual one, and for MLflow's client."""
    command = " ".join(map(str, args)) if isinstance(args, list) and args[0] == sys.executable else ""
    if "/_client_main.py " in command and "/_mlflow_client.py " in command:
        return "mlflow"
    if "/stub/__main__.py " in command and '"pbbackend.training.' in command:
        chosen = {name: env[name] for name in env if name in _AT_START or name.startswith(_READ_AT_IMPORT)}
        return "torch" if chosen == _AT_START else None
    return None


def _server(library):
    if library not in servers:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(True)
        with theirs, tempfile.TemporaryFile() as errors:
            process = _ColdPopen(
                [sys.executable, "-P", _HERE / "server.py", library, " " * _ROOM_FOR_ARGUMENTS],
                stdin=theirs,
                stdout=errors,
                stderr=errors,
                env=os.environ | _AT_START | {"PYTHONPATH": str(_HERE.with_name("startup"))},
                start_new_session=True,
            )
            theirs.close()
            assert ours.recv(16) == b"ready", os.pread(errors.fileno(), 1 << 16, 0).decode()
        servers[library] = ours, process
    return servers[library][0]


def stop_servers():
    while servers:
        connection, process = servers.popitem()[1]
        connection.close()
        process.kill()
        process.wait()


@contextlib.contextmanager
def _adopting_orphans():
    """The server forks twice and the first fork exits, so the kernel makes the second a child of this process."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (0, 0, 0, 0)))
