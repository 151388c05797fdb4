"""The faults other than SIGKILL, one at a time and on a seeded schedule, while the kills go on."""

import contextlib
import os
import random
import select
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from common import BenchmarkError, process_tree
from soakbench import processes, shm
from soakbench.plan import CLIENTS_A_ROUND, TIMEOUT_S, Plan

_MEAN_GAP_S = 2.0
_LEAST_RESUME_GAP_S = 60.0  # A resume takes seconds, in which no round ends.
_LONGEST_PAUSE_S = 8.0  # More than a sink's timeout.
_LONGEST_SHORTAGE_S = 1.0
_LONGEST_DELAY_S = 0.03  # More than a served call, so that an interrupt can land anywhere in one.


@dataclass(frozen=True)
class Fault:
    kind: str
    at: float  # As in time.time(), since that is what log lines have.
    until: float
    pids: tuple[int, ...] = ()  # The processes that it may end.


def _send(number: signal.Signals, victims: Iterable[psutil.Process]) -> None:
    for victim in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(number)


@contextlib.contextmanager
def _stopped(victims: Sequence[psutil.Process]) -> Iterator[None]:
    _send(signal.SIGSTOP, victims)
    try:
        yield
    finally:
        _send(signal.SIGCONT, victims)


def _wait_for(condition: Callable[[], object], what: str) -> None:
    until = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > until:
            raise BenchmarkError(f"waited {TIMEOUT_S:g} s for {what}")
        time.sleep(0.01)


def damage(path: Path, chance: random.Random) -> None:
    """Flips one of its bits, cuts it, empties it or removes it."""
    content = bytearray(path.read_bytes())
    how, pos = chance.choice(["flip", "cut", "empty", "remove"]), chance.randrange(len(content))
    content[pos] ^= 1 << chance.randrange(8)
    if how == "remove":
        path.unlink()
    else:
        path.write_bytes(content[: {"flip": len(content), "cut": pos, "empty": 0}[how]])


class Injector:
    """Has a method for each kind of fault, which returns when the fault is over."""

    def __init__(self, plan: Plan, host: subprocess.Popen[bytes], *, sparing_training: threading.Lock) -> None:
        self.has_made_each = threading.Event()
        self._plan = plan
        self._host = host
        self._sparing_training = sparing_training
        self._chance = random.Random()
        self._pids: set[int] = set()

    def run(self, kinds: Sequence[str], over: threading.Event) -> list[Fault]:
        """Takes the kinds in shuffled turns. A short soak has shorter gaps, so that a turn fits into it."""
        schedule = random.Random(f"faults {self._plan.seed}")
        gap_s = min(_MEAN_GAP_S, self._plan.minutes * 60 / (4 * len(kinds) + 1))
        faults: list[Fault] = []
        try:
            while kinds:
                for kind in schedule.sample(kinds, len(kinds)):
                    if over.wait(schedule.uniform(0, 2 * gap_s)):
                        return faults
                    self._chance.seed(schedule.random())  # How many draws a fault takes depends on timing.
                    self._pids, at = set(), time.time()
                    if kind == "resume" and any(
                        each.kind == kind and at - each.until < _LEAST_RESUME_GAP_S for each in faults
                    ):
                        continue
                    KINDS[kind](self)
                    faults.append(Fault(kind, at, time.time(), tuple(self._pids)))
                self.has_made_each.set()
            return faults
        finally:
            self.has_made_each.set()

    def move_log(self) -> None:
        log = self._existing_log()
        log.rename(self._place_for_log())
        self._existing_log()

    def delete_log(self) -> None:
        """Reads it afterwards through a descriptor: with a second name, the hub would see only a move."""
        log, copy = self._existing_log(), self._place_for_log()
        with log.open("rb") as deleted, copy.open("wb") as file:
            log.unlink()
            self._existing_log()
            shutil.copyfileobj(deleted, file)
            modified_ns = os.fstat(deleted.fileno()).st_mtime_ns
        os.utime(copy, ns=(modified_ns, modified_ns))

    def remove_names(self) -> None:
        shm.remove_names(self._host.pid)

    def stop_worker(self) -> None:
        with _stopped([self._chance.choice(self._members("stub", "writer"))]):
            self._pause()

    def suspend_job(self) -> None:
        with _stopped([psutil.Process(self._host.pid)]), _stopped(process_tree.descendants(self._host.pid)):
            self._pause()

    def use_up_descriptors(self) -> None:
        self._command("use_up_descriptors", min(self._pause_s(), _LONGEST_SHORTAGE_S))

    def block_console(self) -> None:
        with _stopped(self._members("console")):
            self._pause()

    def interrupt_call(self) -> None:
        self._command_that_ends("serving stub", "interrupt_call", self._chance.uniform(1e-6, _LONGEST_DELAY_S))

    def show_progress(self) -> None:
        self._command("show_progress")

    def crash_stub(self) -> None:
        victim = self._chance.choice(self._members("stub"))
        self._pids.add(victim.pid)
        _send(signal.SIGSEGV, [victim])

    def damage_and_resume(self) -> None:
        """Damages the newest checkpoint or a state that only it needs, so that the run falls back by one.

        Training's processes are not killed meanwhile, since a pool whose first start fails raises, as it should.
        """
        folder = self._plan.folder / "run" / "checkpoints"
        with self._sparing_training:
            self._command_that_ends("training stub", "stop_training")
            if newest := max(folder.glob("round-*.safetensors"), default=None):
                last_task = int(newest.stem.removeprefix("round-")) * CLIENTS_A_ROUND
                damage(self._chance.choice([newest, folder / "clients" / f"{last_task}.safetensors"]), self._chance)
            self._command("resume_training")

    def _pause_s(self) -> float:
        return self._chance.uniform(0, min(_LONGEST_PAUSE_S, self._plan.minutes * 60 / 16))

    def _pause(self) -> None:
        time.sleep(self._pause_s())

    def _existing_log(self) -> Path:
        _wait_for(self._plan.host_log.exists, f"the hub to make {self._plan.host_log} again")
        return self._plan.host_log

    def _place_for_log(self) -> Path:
        self._plan.removed_logs.mkdir(exist_ok=True)
        return self._plan.removed_logs / f"{time.time_ns()}.log"

    def _find(self, *kinds: str) -> list[psutil.Process]:
        return [each.process for each in processes.under(self._host.pid) if each.kind.endswith(kinds)]

    def _members(self, *kinds: str) -> list[psutil.Process]:
        """Waits until there is one."""
        found: list[psutil.Process] = []

        def has_found() -> bool:
            found.extend(self._find(*kinds))
            return bool(found)

        _wait_for(has_found, f"a {' or '.join(kinds)}")
        return found

    def _command_that_ends(self, kind: str, name: str, *args: float) -> None:
        self._pids.update(each.pid for each in self._find(kind))
        self._command(name, *args)
        self._pids.update(each.pid for each in self._find(kind))

    def _command(self, name: str, *args: float) -> None:
        """Has the host call that method of its `Commands`, and waits until it has."""
        assert self._host.stdin is not None
        assert self._host.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            self._host.stdin.write(f"{' '.join([name, *map(str, args)])}\n".encode())
        if not select.select([self._host.stdout], [], [], TIMEOUT_S)[0] or not self._host.stdout.readline():
            raise BenchmarkError(f"the host did not finish {name}:\n{self._plan.errors.read_text()}")


KINDS: dict[str, Callable[[Injector], None]] = {
    "move": Injector.move_log,
    "delete": Injector.delete_log,
    "names": Injector.remove_names,
    "stop": Injector.stop_worker,
    "suspend": Injector.suspend_job,
    "descriptors": Injector.use_up_descriptors,
    "console": Injector.block_console,
    "interrupt": Injector.interrupt_call,
    "progress": Injector.show_progress,
    "crash": Injector.crash_stub,
    "resume": Injector.damage_and_resume,
}
