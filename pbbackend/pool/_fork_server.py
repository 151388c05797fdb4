"""The parent's handle on the fork server: the clean process that forks the stubs and reports how they end."""

import contextlib
import dataclasses
import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from pbbackend._util.deadline import Deadline
from pbbackend.log import Sink
from pbbackend.log.routing import WITHOUT_HOOK
from pbbackend.pool import _environment, early_fork, sockets
from pbbackend.pool._output import Output
from pbbackend.pool.messages import Launch, Message

_EXIT_WAIT_S = 2.0


def _program() -> Path:
    spec = importlib.util.find_spec("pbbackend.stub")
    folder = Path(spec.origin).parent if spec and spec.origin else Path(__file__).parents[2] / "stub"
    return folder / "__main__.py"


def _start(launch: Launch, env: Mapping[str, str], output_fd: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-u", WITHOUT_HOOK, _program(), json.dumps(dataclasses.asdict(launch))],
        stdin=subprocess.DEVNULL,
        stdout=output_fd,
        stderr=output_fd,
        pass_fds=[launch.socket_fd, launch.sources_fd],
        env=_environment.for_fork_server(env),
        start_new_session=True,  # Ctrl-C is for the host to act on.
    )


class ForkServer:
    """The kernel ends the process when the thread that made this object ends."""

    def __init__(
        self, name: str, *, hub: str, preload: Sequence[str], env: Mapping[str, str], sources_fd: int, sink: Sink
    ) -> None:
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as child_ends:
            if fork := early_fork.take(preload, env):
                self.socket, their_fd = fork.socket, -1
                undo.callback(fork.discard)
            else:
                self.socket, theirs = sockets.socket_pair()
                undo.enter_context(self.socket)
                their_fd = child_ends.enter_context(theirs).fileno()
            self.output = Output("stderr", name, sink)
            undo.callback(os.close, self.output.fd)
            child_ends.callback(os.close, self.output.child_fd)
            launch = Launch(
                package_folder=str(Path(__file__).parents[1]),
                sys_path=_environment.import_path(env),
                parent_pid=os.getpid(),
                socket_fd=their_fd,
                sources_fd=sources_fd,
                hub=hub,
                preload=list(preload),
                is_fork=fork is not None,
            )
            if fork:
                fork.launch(_program(), launch, self.output.child_fd)
            self._process = fork or _start(launch, env, self.output.child_fd)
            self.output.pid = self._process.pid
            undo.pop_all()
        self.is_ready = False
        self.ready_by = math.inf

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        self.resume()
        with contextlib.suppress(sockets.Closed):  # `receive` reports its death.
            sockets.send_small(self.socket, message, fds)

    def resume(self) -> None:
        """If a signal has stopped it, no stub could be started, killed or reaped."""
        self._process.send_signal(signal.SIGCONT)

    def receive(self) -> Message:
        """Raises Closed if it has died."""
        return sockets.receive_small(self.socket)[0]

    def close(self) -> int:
        """Ends the process, which ends every descendant that is left. Returns its exit code. `output` stays open."""
        if self.is_ready:
            self._process.terminate()
            self.resume()
            Deadline(_EXIT_WAIT_S).wait(self._has_ended)
        self._process.kill()
        self.socket.close()
        return self._process.wait()

    def _has_ended(self, wait_s: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_s)
        return self._process.returncode is not None
