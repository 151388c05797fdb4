"""A worker that dies or hangs on request."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path


def _hang() -> None:
    """Holds the GIL and blocks every signal that can be blocked. A file in the working directory says that it does."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    Path(f"hanging-{os.getpid()}").touch()
    ctypes.PyDLL(None).sleep(600)


class Worker:
    def initialize(self, args: dict[str, str]) -> None:
        self._hangs_in = args.get("hangs_in")
        if self._hangs_in == "initialize":
            _hang()

    def finalize(self) -> None:
        if self._hangs_in == "finalize":
            _hang()

    def pid(self) -> int:
        return os.getpid()

    def die(self, how: str) -> None:
        if how == "exit":
            os._exit(0)
        signal.raise_signal(signal.Signals[how])

    def start_child(self) -> int:
        return subprocess.Popen(["sleep", "600"]).pid

    def sleep(self) -> None:
        time.sleep(600)

    def hang(self) -> None:
        _hang()
