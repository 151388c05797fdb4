"""What other processes write to a standard output or error, as log records."""

import codecs
import logging
import math
import re
from collections import deque
from typing import Literal

from pbbackend._util.deadline import running_time
from pbbackend.log._record import Record, Sink
from pbbackend.log.streams import Lines

_TAIL_LINES = 120  # A stack is printed innermost frame first, and has up to 100.
_STACK_WAIT_S = 2.0  # For the death that usually follows a stack.
_MAX_STACK_LINES = 20_000  # faulthandler prints up to 100 frames for each of up to 100 threads.
# What faulthandler prints. It may begin in the middle of an unfinished line.
_STACK_START = re.compile(r"Fatal Python error: |(Stack|(Current t|T)hread 0x[0-9a-f]+.*) \(most recent call first\):")
_STACK_LINE = re.compile(rf"{_STACK_START.pattern}|  |Extension modules: |Python runtime state: ")


class OutputLines:
    def __init__(self, stream: Literal["stdout", "stderr"], worker: str, sink: Sink) -> None:
        self.pid = 0
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self.file = f"<{stream}>"
        self._stream = stream
        self._worker = worker
        self._sink = sink
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._lines = Lines()
        self.stack: list[str] = []  # The Python stack that the output ends with, if it ends with one.
        self.stack_due_at = math.inf  # Until then that stack is kept for the record of a death, and not logged.
        self._logged_stack_lines = 0

    def add(self, data: bytes) -> None:
        """Logs the lines that these bytes finish."""
        self._log(self._lines.add(self._decoder.decode(data)))

    def end_line(self) -> None:
        """Logs the unfinished line."""
        self._log(self._lines.finish())

    def end_prompt(self) -> None:
        """Logs the unfinished line, unless it is being redrawn."""
        if not self._lines.is_redrawn:
            self.end_line()

    def finish(self) -> None:
        """Logs all that is left, but for `stack`."""
        self._log([*self._lines.add(self._decoder.decode(b"", final=True)), *self._lines.finish()])

    def take_stack(self) -> list[str]:
        """For the record of a death."""
        stack, self.stack, self._logged_stack_lines, self.stack_due_at = self.stack, [], 0, math.inf
        return stack

    def log_stack(self) -> None:
        """As one record, for a stack that no death has followed."""
        lines = self.stack[self._logged_stack_lines :]
        self._logged_stack_lines, self.stack_due_at = len(self.stack), math.inf
        self._emit(["\n".join(lines)])

    def _log(self, lines: list[str]) -> None:
        texts: list[str] = []
        for line in filter(str.strip, lines):
            self.tail.append(line[:300])
            if self.stack and _STACK_LINE.match(line) and len(self.stack) < _MAX_STACK_LINES:
                self._add_to_stack(line)
                continue
            if self.stack:
                self.log_stack()
                self.stack, self._logged_stack_lines = [], 0
            if self._stream == "stderr" and (start := _STACK_START.search(line)):
                self._emit([*texts, line[: start.start()]])
                self._add_to_stack(line[start.start() :])
                texts.clear()
            else:
                texts.append(line)
        self._emit(texts)

    def _add_to_stack(self, line: str) -> None:
        self.stack.append(line)
        if self.stack_due_at == math.inf:
            self.stack_due_at = running_time() + _STACK_WAIT_S

    def _emit(self, texts: list[str]) -> None:
        level = logging.INFO if self._stream == "stdout" else logging.WARNING
        self._sink.emit(
            [
                Record(self.file, 0, level, text, pid=self.pid, worker=self._worker, logger=self._stream)
                for text in texts
                if text.strip()
            ]
        )
