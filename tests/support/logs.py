"""Programs to log from, and ways to read what they logged."""

import contextlib
import functools
import gzip
import json
import mmap
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pbbackend as pb
from pbbackend.testing import Collector
from support import preloaded

WAIT_S = 60

_PRELUDE = f"""\
import json, logging, os, signal, sys, threading, time, warnings
import pbbackend as pb
log = pb.get_logger("app"); warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # From 3.12 on.
def counters():
    import mmap
    with open("counters", "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
def say(value):
    os.write(1, json.dumps(value).encode() + b"\\n")
def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * {mmap.PAGESIZE}
"""


def until(condition: Callable[[], Any]) -> Any:
    """For what has no event to wait on. Returns the first true value, and asks less often the longer it takes."""
    began_at = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began_at
        assert waited_s < WAIT_S, "it never happened"
        time.sleep(min(0.001 + waited_s / 100, 0.01))
    return result


def lines(path: Path) -> list[str]:
    """Fails unless the file is UTF-8 and ends with a whole line."""
    data = path.read_bytes()
    *whole, rest = (gzip.decompress(data) if path.suffix == ".gz" else data).decode().split("\n")
    assert rest == ""
    return whole


def records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines(path)]


def generations(path: Path) -> list[Path]:
    """A file and those rotated out of it, oldest first."""
    numbered = sorted(
        path.parent.glob(f"{path.name}.*"), key=lambda each: -int(each.name.removesuffix(".gz").split(".")[-1])
    )
    return [*numbered, path]


def messages(path: Path) -> list[str]:
    """From a .jsonl file or a text file of one-line records, and those rotated out of it."""
    found = [line for each in generations(path) for line in lines(each)]
    if path.suffix == ".jsonl":
        return [record["message"] for record in json.loads(f"[{','.join(found)}]")]
    return [line.split(" ", 4)[4] for line in found]


def counts_in_order(texts: Iterable[str]) -> dict[str, int]:
    """Takes messages like "a 0", "b 0", "a 1". Fails unless each writer's count from 0 with no gap and no repeat."""
    counts: dict[str, int] = {}
    for text in texts:
        writer = text.partition(" ")[0]
        count = counts.get(writer, 0)
        assert text == f"{writer} {count}"
        counts[writer] = count + 1
    return counts


class Hanging(Collector):
    """A sink that does not answer until it is released."""

    def __init__(self) -> None:
        super().__init__()
        self.released = threading.Event()

    def emit(self, records: Sequence[pb.Record]) -> None:
        self.released.wait()
        super().emit(records)


class Program(preloaded.Popen):
    def hear(self) -> Any:
        """The next value that the program gave to `say`."""
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return json.loads(line)

    def tell(self) -> None:
        """Lets the program's `input()` return."""
        self.stdin.write("\n")
        self.stdin.flush()

    def freeze(self) -> None:
        self.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self) -> None:
        self.send_signal(signal.SIGCONT)

    def finish(self, status: int | None = 0) -> subprocess.CompletedProcess[str]:
        """Waits for the program, and for every descendant that shares its output."""
        stdout, stderr = self.communicate(timeout=WAIT_S)
        assert status in (None, self.returncode), stderr
        return subprocess.CompletedProcess(self.args, self.returncode, stdout, stderr)


@functools.cache
def _unshare_flags() -> tuple[str, ...] | None:
    for flags in ("--mount",), ("--mount", "--user", "--map-root-user"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            mount = ["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
            subprocess.run(["unshare", *flags, *mount], check=True, capture_output=True)
            return flags
    return None


class Box:
    """Runs programs in one folder, and ends those that are left.

    A program is source text that can use the names in `_PRELUDE`. `counters` is memory that all of them share.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shm = Path("/dev/shm")
        self._enter: list[str] = []
        self._programs: list[Program] = []
        (folder / "counters").write_bytes(bytes(mmap.PAGESIZE))
        with (folder / "counters").open("r+b") as file:
            self.counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def isolate(self, *, shm_bytes: int | None = None) -> None:
        """Gives later programs a /dev/shm of their own. Without `shm_bytes`, only where the system allows it."""
        flags = _unshare_flags()
        if flags is None:
            if shm_bytes is not None:
                import pytest  # Not above: spawned children import this module.

                pytest.skip("a /dev/shm of a set size needs a mount namespace, and `unshare` is not allowed here")
            return
        mount = f"mount -t tmpfs -o size={shm_bytes or 1 << 30} tmpfs /dev/shm && echo true && exec cat"
        holder = self.command("unshare", *flags, "sh", "-c", mount)
        holder.hear()
        user = ["--user", "--preserve-credentials"] if "--user" in flags else []
        self._enter = ["nsenter", f"--target={holder.pid}", "--mount", *user, "--wd"]
        self.shm = Path(f"/proc/{holder.pid}/root/dev/shm")

    def command(self, *argv: object, env: dict[str, str] | None = None, **options: Any) -> Program:
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        program = Program(
            [*self._enter, *map(str, argv)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            encoding="utf-8",
            start_new_session=True,
            **pipes | options,
        )
        self._programs.append(program)
        return program

    def write(self, source: str, name: str = "") -> Path:
        path = self / (name or f"program{len(self._programs)}.py")
        path.write_text(_PRELUDE + textwrap.dedent(source), encoding="utf-8")
        return path

    def start(self, source: str, *args: object, **options: Any) -> Program:
        return self.command(sys.executable, self.write(source), *args, **options)

    def run(self, source: str, *args: object, **options: Any) -> subprocess.CompletedProcess[str]:
        return self.start(source, *args, **options).finish()

    def ask(self, source: str, *args: object, **options: Any) -> Any:
        """Runs a program that says one value, and nothing on standard error."""
        done = self.run(source, *args, **options)
        assert done.stderr == ""
        return json.loads(done.stdout)

    def start_hub(self, arguments: str) -> tuple[Program, dict[str, str]]:
        """A process that only runs a hub, and the environment that leads to it.

        When told to, it closes the hub and says its stats.
        """
        program = self.start(f"""
            import dataclasses
            with pb.LogHub({arguments}) as hub:
                say(hub.name)
                input()
            say(dataclasses.asdict(hub.stats()))
        """)
        return program, {"PBBACKEND_HUB": program.hear()}

    def recover(self) -> subprocess.CompletedProcess[str]:
        """Its status is not checked: on a shared /dev/shm it also depends on what others left."""
        return self.command(sys.executable, "-m", "pbbackend", "recover", preloaded="typer").finish(None)

    def segments(self, hub: str) -> list[str]:
        return sorted(name for name in os.listdir(self.shm) if name.startswith(hub))

    def close(self) -> None:
        for program in reversed(self._programs):
            if program.returncode is None:  # Not reaped, so the group's id cannot be anyone else's yet.
                os.killpg(program.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError), program:
                pass
