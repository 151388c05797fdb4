"""Several machines on this one: each with its own network interface, processes, /dev/shm and temporary folder.

They are connected by a switch in a network namespace of its own, from which no route leads out. Where namespaces are
not allowed, a machine is a process group on loopback.
"""

import contextlib
import functools
import itertools
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from fedbench import loopback

from common import process_tree
from raybench import links

Arguments = Sequence[str | Path]

_TOKEN = secrets.token_hex(32)
_AS_ROOT = ["--user", "--map-root-user"] if os.geteuid() else []
_ENTER_AS_ROOT = ["--user", "--preserve-credentials"] if os.geteuid() else []
_LINKS = [sys.executable, "-P", links.__file__]


@functools.cache
def can_isolate() -> bool:
    namespaces = ["unshare", *_AS_ROOT, "--net", "--mount", "--pid", "--fork", "--mount-proc"]
    command = [*namespaces, "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && "$@"', "sh", *_LINKS, "probe"]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def _hold(command: Arguments) -> subprocess.Popen[bytes]:
    """Starts a process that keeps namespaces alive, and waits for its first line.

    It must end when its input closes, so that the namespaces also go if this process is killed.
    """
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout is not None
    if not holder.stdout.readline():
        raise OSError(f"cannot make a namespace with {command}")
    return holder


def _release(holder: subprocess.Popen[bytes]) -> None:
    if holder.returncode is None:
        holder.communicate()


class Machine:
    """A machine that shares loopback and every folder with this process."""

    address = "127.0.0.1"
    _variables: Mapping[str, str] = loopback.ON_LOOPBACK

    def __init__(self, folder: Path) -> None:
        self.temporary = folder / "t"
        self.temporary.mkdir(parents=True)
        self.shared_memory = Path("/dev/shm")
        self.environment = (
            os.environ | loopback.offline_environment(folder) | dict(self._variables) | {"TMPDIR": str(self.temporary)}
        )
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
        self._prefix: list[str] = []
        self._started: list[subprocess.Popen[Any]] = []

    def start(
        self, command: Arguments, *, env: Mapping[str, str] | None = None, cwd: Path = Path("/"), **options: Any
    ) -> subprocess.Popen[Any]:
        environment = self.environment | dict(env or {})
        whole = [*self._prefix, "env", f"--chdir={cwd}", *command]
        self._started.append(subprocess.Popen(whole, env=environment, start_new_session=True, **options))
        return self._started[-1]

    def run(self, command: Arguments, **options: Any) -> str:
        process = self.start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        output: str = process.communicate()[0]
        if process.returncode:
            raise OSError(f"{' '.join(map(str, command))} exited with status {process.returncode}:\n{output[-3000:]}")
        return output

    def kill(self) -> None:
        """Ends all that runs on it, at once."""
        for process in self._started:
            if process.returncode is None:
                in_other_groups = process_tree.descendants(process.pid)  # Ray's workers leave the process group.
                end(process)
                process_tree.kill(in_other_groups)


def end(process: subprocess.Popen[Any]) -> None:
    """Kills what `Machine.start` started, and the rest of its process group."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class IsolatedMachine(Machine):
    _variables: Mapping[str, str] = {}

    def __init__(self, folder: Path, *, number: int, switch: int, private: Iterable[Path]) -> None:
        super().__init__(folder)
        self.address = f"{links.SUBNET}.{number}"
        at_switch = ["nsenter", f"--target={switch}", *_ENTER_AS_ROOT, "--net"]
        mounts = 'for folder; do mount -t tmpfs tmpfs "$folder" || exit; done'
        own = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c"]
        # The shell stays as process 1, and reaps the orphans.
        self._holder = _hold([*at_switch, *own, f"{mounts}; echo; cat; exit", "sh", "/dev/shm", *private])
        self._pid = process_tree.descendants(self._holder.pid)[0].pid
        self._prefix = ["nsenter", f"--target={self._pid}", *_ENTER_AS_ROOT, "--net", "--mount", "--pid"]
        self.shared_memory = Path(f"/proc/{self._pid}/root/dev/shm")
        self.processes = Path(f"/proc/{self._pid}/root/proc")
        subprocess.run([*at_switch, *_LINKS, "plug", str(number), str(self._pid)], check=True)

    def traffic(self) -> tuple[int, int]:
        """The bytes that it has received from other machines, and sent to them."""
        (line,) = (line for line in self.network_table("dev").splitlines() if "eth0:" in line)
        counts = line.partition(":")[2].split()
        return int(counts[0]), int(counts[8])

    def network_table(self, name: str) -> str:
        return Path(f"/proc/{self._pid}/net/{name}").read_text()

    def kill(self) -> None:
        _release(self._holder)
        super().kill()


class Network:
    """Makes machines, and kills them when it is closed."""

    def __init__(self, *, isolated: bool) -> None:
        self._undo = contextlib.ExitStack()
        # A short path, because Ray keeps sockets under it.
        self.folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="net", dir="/tmp")))
        self._numbers = itertools.count(1)
        self._switch = None
        if isolated:
            script = '"$@" && echo && exec cat'
            self._switch = _hold(["unshare", *_AS_ROOT, "--net", "sh", "-c", script, "sh", *_LINKS, "make_switch"])
            self._undo.callback(_release, self._switch)

    def add_machine(self, *, private: Iterable[Path] = ()) -> Machine:
        """An isolated machine sees an empty folder of its own in place of each of the `private` folders."""
        folder = self.folder / str(number := next(self._numbers))
        machine = (
            Machine(folder)
            if self._switch is None
            else IsolatedMachine(folder, number=number, switch=self._switch.pid, private=private)
        )
        self._undo.callback(machine.kill)
        return machine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()
