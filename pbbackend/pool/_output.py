"""What a child process writes to descriptors 1 and 2, as log records.

The parent reads the pipes, because a thread inside the child would die with it and lose a segfault's stack.
"""

import fcntl
import os
from typing import Literal

from pbbackend.log import Sink
from pbbackend.log.output_lines import OutputLines


class Output(OutputLines):
    def __init__(self, stream: Literal["stdout", "stderr"], worker: str, sink: Sink) -> None:
        super().__init__(stream, worker, sink)
        self.fd, self.child_fd = os.pipe()
        os.set_blocking(self.fd, False)

    def read(self) -> bool:
        """Logs the whole lines that the pipe holds. False once it has no writer."""
        try:
            data = os.read(self.fd, fcntl.fcntl(self.fd, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return True
        self.add(data)
        return bool(data)

    def flush(self) -> None:
        """Logs all that has been written: an unfinished line too, and a stack that waits for a death."""
        self.read()
        self.end_line()
        self.log_stack()

    def close(self) -> None:
        """Logs all that is left, but for `stack`."""
        self.read()
        self.finish()
        os.close(self.fd)
