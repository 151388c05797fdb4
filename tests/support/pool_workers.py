"""What the pool's tests run in stubs. It imports neither torch nor numpy, nor pytest."""

import asyncio
import atexit
import ctypes
import errno
import itertools
import logging
import logging.handlers
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pbbackend as pb

log = pb.get_logger("worker")
_kept = []  # Outlives the worker, so that only an exit function can clean up what it holds.


def announce(folder, name):
    """Makes a file that holds this process's id."""
    partial = Path(folder, f".{name}.{os.getpid()}")
    partial.write_text(str(os.getpid()))
    partial.replace(Path(folder, name))


def wait_for(folder, name):
    while not Path(folder, name).exists():
        time.sleep(0.002)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def end(how):
    log.info("about to end by %s", how)
    if how == "SIGKILL":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "SIGSEGV":
        ctypes.string_at(0)  # segfault
    if how == "abort":
        os.abort()
    if how == "exit":
        os._exit(0)
    if how == "shortage":
        raise OSError(errno.ENOSPC, "No space left on device")
    import no_such_module  # noqa: F401


class Worker:
    """Files in `args["folder"]` control it: `fail-start` holds a way to end, and `hold-start` makes it wait."""

    def initialize(self, args):
        self.args = args
        self.folder = Path(args["folder"])
        self.notes = []
        if (self.folder / "fail-start").exists():
            end((self.folder / "fail-start").read_text())
        if (self.folder / "hold-start").exists():
            announce(self.folder, "starting")
            wait_for(self.folder, "starting.go")

    def finalize(self):
        announce(self.folder, f"finalized.{os.environ['PBBACKEND_STUB']}")
        if (self.folder / "hold-finalize").exists():
            wait_for(self.folder, "finalize.go")

    def echo(self, value=None):
        return value

    def arguments(self, *args, **kwargs):
        return args, kwargs

    def pid(self):
        return os.getpid()

    def evaluate(self, source, **names):
        return eval(source, globals(), {"self": self, **names})

    def note(self, value):
        self.notes.append(value)
        return self.notes

    def hold(self, name="held"):
        """Until the test makes the file `name.go`."""
        announce(self.folder, name)
        wait_for(self.folder, f"{name}.go")  # waits
        return name

    def hold_gil(self, seconds, name="held"):
        announce(self.folder, name)
        hold_the_gil(seconds)  # holds
        return os.getpid()

    def hold_deaf(self, name="held"):
        """Holds the GIL and ignores every signal that could end it, but for SIGKILL."""
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR2:
            signal.signal(number, signal.SIG_IGN)
        log.info("deaf")
        self.hold_gil(600, name)

    def end(self, how):
        end(how)

    def fail(self):
        try:
            {}["inner"]
        except KeyError as error:
            raise ValueError("outer") from error  # raises

    async def later(self, value):
        await asyncio.sleep(0)
        log.info("later")
        return value

    def flood(self, count=None, then=None):
        announce(self.folder, "flooding")
        for index in itertools.islice(itertools.count(), count):
            log.info("line %d", index)
        if then is not None:
            os.write(2, b"unfinished last line")
            end(then)

    def speak(self):
        log.info("ours")  # ours
        logging.getLogger("library").info("stdlib")  # stdlib
        warnings.warn("careful", stacklevel=1)  # warning
        print("printed", 1)  # print
        print("complained", file=sys.stderr)  # stderr

    def speak_from_c(self):
        ctypes.CDLL(None).printf(b"from printf\n")
        os.write(2, b"not \xff text\n")

    def start_children(self):
        """One in the stub's process group and one outside it. Returns their ids."""
        return [subprocess.Popen(["sleep", "600"], start_new_session=apart).pid for apart in (False, True)]

    def fork_and_end(self):
        """The child keeps every descriptor of the stub, and is out of its group's reach."""
        if os.fork() == 0:
            os.setsid()
            announce(self.folder, "child")
            hold_the_gil(600)
        wait_for(self.folder, "child")
        end("exit")

    def fork_and_return(self):
        if child := os.fork():
            os.waitpid(child, 0)
        return "parent" if child else "child"

    def raise_on_signal(self):
        signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
        return os.getpid()

    def hang_on_signal(self):
        """After SIGUSR1 it takes no call, though it looks idle."""
        signal.signal(signal.SIGUSR1, lambda *_: self.hold("hanging"))
        return os.getpid()

    def leave_a_file_open(self):
        self.file = (self.folder / "open-file").open("w")
        self.file.write("buffered")

    def leave_cleanup_for_the_exit(self):
        """Also leaves a thread that never ends and is not a daemon."""
        import multiprocessing

        context = multiprocessing.get_context("fork")
        daemon = context.Process(target=_announce_termination, args=[self.folder], daemon=True)
        daemon.start()
        wait_for(self.folder, "daemon")
        _kept.append(context.Manager())
        atexit.register(announce, self.folder, "own-exit-function")
        target = logging.FileHandler(self.folder / "buffered.log")
        _kept.append(buffer := logging.handlers.MemoryHandler(100, target=target))
        buffer.handle(logging.makeLogRecord({"msg": "buffered", "levelno": logging.INFO}))
        threading.Thread(target=threading.Event().wait, daemon=False).start()

    def train(self):
        import torch

        torch.manual_seed(0)
        inputs = torch.randn(256, 256)
        weights = torch.zeros(256, 256, requires_grad=True)
        losses = []
        for _ in range(3):
            loss = (inputs @ weights - inputs).square().mean()
            weights.data -= 10 * torch.autograd.grad(loss, weights)[0]
            losses.append(loss.item())
        return losses, torch.get_num_threads()

    def load(self):
        from torch.utils.data import DataLoader

        self.loader = DataLoader(_Numbers(), batch_size=2, num_workers=2, persistent_workers=True)
        return [batch.tolist() for batch in self.loader]


def _announce_termination(folder):
    signal.signal(signal.SIGTERM, lambda *_: (announce(folder, "daemon-terminated"), os._exit(0)))
    announce(folder, "daemon")
    wait_for(folder, "never")


class _Numbers:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        log.info("sample %d", index)  # sample
        return index


class WaitsForFile:
    """Has the methods of a Ray node's worker."""

    def train(self, arenas, path, out):
        while not os.path.exists(path):
            time.sleep(0.005)
        return path

    train_and_sum = train
