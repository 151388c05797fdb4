"""A forked child, which needs nothing pickled or imported, and runs none of the test's own clean-up."""

import contextlib
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn


class Child:
    def __init__(self, work: Callable[[], object]) -> None:
        self._failure_fd = os.memfd_create("pbbackend-failure")
        self._code: int | None = None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # About threads. Ours are safe across a fork.
                self.pid = os.fork()
        except OSError:
            os.close(self._failure_fd)
            raise
        if self.pid == 0:
            self._run(work)

    def _run(self, work: Callable[[], object]) -> NoReturn:
        code = 1
        try:
            if (torch := sys.modules.get("torch")) is not None:
                torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            work()
            code = 0
        except BaseException:
            os.write(self._failure_fd, traceback.format_exc().encode(errors="backslashreplace"))
        finally:
            os._exit(code)

    def wait(self, timeout_s: float) -> int | None:
        """Its exit code, negative for a signal, or None if it is still running."""
        if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        elif self._code is None and timeout_s > 0:
            time.sleep(min(timeout_s, 0.001))
        return self._code

    def failure(self) -> str:
        """The traceback of the exception that ended it, if one did."""
        return os.pread(self._failure_fd, os.fstat(self._failure_fd).st_size, 0).decode()

    def close(self) -> None:
        """Kills it if it is still running."""
        if self._code is None:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
            self._code = -signal.SIGKILL
        fd, self._failure_fd = self._failure_fd, -1
        if fd >= 0:
            os.close(fd)
