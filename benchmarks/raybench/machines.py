"""Several machines on this one: each with its own network interface, processes, /dev/shm and temporary folder.

They hang on a switch in a network namespace of its own, from which no route leads out. Where namespaces are not
allowed, the machines are process groups that share loopback.
"""

import contextlib
import functools
import itertools
import os
import secrets
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from fedbench import loopback, tree

Arguments = Sequence[str | Path]

_SUBNET = "10.77.0"
_TOKEN = secrets.token_hex(32)
_AS_ROOT = ["--user", "--map-root-user"] if os.geteuid() else []
_ENTER_AS_ROOT = ["--user", "--preserve-credentials"] if os.geteuid() else []
_HOLD = "echo; exec cat"  # Ends, and its machine with it, when its input closes: so also if this process is killed.


@functools.cache
def can_isolate() -> bool:
    script = "ip link add one type veth peer name two && ip link add three type bridge && mount -t tmpfs tmpfs /dev/shm"
    command = ["unshare", *_AS_ROOT, "--net", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", script]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def _hold(command: Arguments) -> subprocess.Popen[bytes]:
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout is not None
    if not holder.stdout.readline():
        raise OSError(f"cannot make a namespace with {command}")
    return holder


def _release(holder: subprocess.Popen[bytes]) -> None:
    if holder.returncode is None:
        holder.communicate()


class Machine:
    """One that shares loopback and every folder with this process."""

    address = "127.0.0.1"
    _switches: Mapping[str, str] = loopback.ON_LOOPBACK

    def __init__(self, folder: Path) -> None:
        self.temporary = folder / "t"
        self.temporary.mkdir(parents=True)
        self.shared_memory = Path("/dev/shm")
        self.environment = (
            os.environ | loopback.switches(folder) | dict(self._switches) | {"TMPDIR": str(self.temporary)}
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
                in_other_groups = tree.descendants(process.pid)  # As Ray's workers are.
                end(process)
                for pid in in_other_groups:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)


def end(process: subprocess.Popen[Any]) -> None:
    """Kills what `Machine.start` started, and the rest of its process group."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class IsolatedMachine(Machine):
    _switches: Mapping[str, str] = {}

    def __init__(self, folder: Path, *, number: int, switch: int, private: Iterable[Path]) -> None:
        super().__init__(folder)
        self.address = f"{_SUBNET}.{number}"
        self._at_switch = ["nsenter", f"--target={switch}", *_ENTER_AS_ROOT, "--net"]
        self._port = f"port{number}"
        mounts = 'for folder; do mount -t tmpfs tmpfs "$folder" || exit; done'
        own = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c"]
        # The shell stays as process 1, and reaps the orphans.
        self._holder = _hold([*self._at_switch, *own, f"{mounts}; echo; cat; exit", "sh", "/dev/shm", *private])
        self._pid = Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text().strip()
        self._prefix = ["nsenter", f"--target={self._pid}", *_ENTER_AS_ROOT, "--net", "--mount", "--pid"]
        self.shared_memory = Path(f"/proc/{self._pid}/root/dev/shm")
        self.processes = Path(f"/proc/{self._pid}/root/proc")
        self._ip(f"link add {self._port} type veth peer name eth0 netns {self._pid}")
        self._ip(f"link set {self._port} master switch up")
        set_up = f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up && ip link set lo up"
        self.run(["sh", "-c", f"{set_up} && ip route add default via {_SUBNET}.254"])

    def _ip(self, arguments: str) -> None:
        subprocess.run([*self._at_switch, "ip", *arguments.split()], check=True)

    def traffic(self) -> tuple[int, int]:
        """The bytes that it has received from other machines, and sent to them."""
        (line,) = (line for line in self.network_table("dev").splitlines() if "eth0:" in line)
        counts = line.partition(":")[2].split()
        return int(counts[0]), int(counts[8])

    def network_table(self, name: str) -> str:
        return Path(f"/proc/{self._pid}/net/{name}").read_text()

    def unplug(self) -> None:
        self._ip(f"link set {self._port} down")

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
            script = f"ip link add switch type bridge && ip link set switch up && {{ {_HOLD}; }}"
            self._switch = _hold(["unshare", *_AS_ROOT, "--net", "sh", "-c", script])
            self._undo.callback(_release, self._switch)

    def add_machine(self, *, private: Iterable[Path] = ()) -> Machine:
        """In place of each of the folders `private` it has an empty one of its own, if it can be isolated."""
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
