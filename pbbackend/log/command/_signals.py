"""Passes the signals that exec gets on to its command, unless the command has had them already.

The command stays in exec's process group, so that job control and the terminal work as ever. A signal to that group
reaches both, and nothing in the signal says so. So an idle `cat` in the group blocks every signal: one that is pending
there went to the whole group.
"""

import contextlib
import os
import resource
import signal
import time
from typing import NoReturn

_NOT_PASSED = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGPIPE, signal.SIGXFSZ}
WAITED_FOR = signal.valid_signals() - _NOT_PASSED
ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}

_SI_KERNEL = 0x80
_ONE_BY_ONE_S = 0.01  # systemd signals a service's processes one after another.


class _Witness:
    """Ends when exec does, because its input then closes."""

    def __init__(self) -> None:
        theirs, self._input = os.pipe()
        actions = [(os.POSIX_SPAWN_DUP2, theirs, 0), *((os.POSIX_SPAWN_DUP2, theirs, fd) for fd in (1, 2))]
        try:
            self._pid = os.posix_spawnp("cat", ["cat"], {}, file_actions=actions, setsigmask=signal.valid_signals())
        except OSError:
            self._pid = 0
        finally:
            os.close(theirs)

    def pending(self) -> set[int]:
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/status", "rb") as status:
            for line in status:
                if line.startswith(b"ShdPnd:"):
                    mask = int(line.split()[1], 16)
                    return {number for number in range(1, signal.NSIG) if mask >> number - 1 & 1}
        return set()

    def close(self) -> None:
        os.close(self._input)
        if self._pid:
            with contextlib.suppress(ChildProcessError):
                if not os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG):
                    os.kill(self._pid, signal.SIGKILL)  # It may have been stopped.
                    os.waitpid(self._pid, 0)


class Forwarder:
    """For the main thread, while every thread blocks WAITED_FOR."""

    def __init__(self, pid: int) -> None:
        self.was_asked_to_end = False
        self._pid = pid
        self._witness = _Witness()
        self._to_the_group: set[int] = set()  # Seen by a witness, and not yet by this process.

    def wait(self) -> int:
        """Returns the command's exit code. Also reaps the orphans that a container's first process is given."""
        try:
            while True:
                info = signal.sigwaitinfo(WAITED_FOR)
                if info.si_signo != signal.SIGCHLD:
                    self._forward(info)
                    continue
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == self._pid:
                        return os.waitstatus_to_exitcode(ended[1])
        finally:
            self._witness.close()

    def _forward(self, info: signal.struct_siginfo) -> None:
        number = info.si_signo
        self.was_asked_to_end |= number in ENDING
        # A terminal signals the whole group, but tells of its hang-up only to the session's leader.
        is_from_terminal = info.si_code == _SI_KERNEL and number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
        if not (self._went_to_the_group(number) or is_from_terminal) or os.getpgid(self._pid) != os.getpgrp():
            with contextlib.suppress(PermissionError):  # It has become another user's.
                os.kill(self._pid, number)
        if number == signal.SIGTSTP:
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])  # This process stops here, until SIGCONT.
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _went_to_the_group(self, number: int) -> bool:
        if number not in self._to_the_group and number not in self._witness.pending():
            time.sleep(_ONE_BY_ONE_S)
        if number in self._witness.pending():  # Only a new witness can see that signal again.
            old, self._witness = self._witness, _Witness()
            self._to_the_group |= old.pending()
            old.close()
        did = number in self._to_the_group
        self._to_the_group.discard(number)
        return did


def end_as(code: int) -> NoReturn:
    """Ends this process as the command ended. By a signal, it leaves no core dump to overwrite the command's."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no other action.
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    raise SystemExit(code if code >= 0 else 128 - code)  # A container's first process is immune to its own signals.
