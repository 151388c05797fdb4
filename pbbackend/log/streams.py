"""What the streams that log their text have in common: a stub's, and those of a program under `pbbackend exec`."""

import contextlib
import re
import threading
import time
from collections.abc import Iterator

LINE_CHARACTERS = 1 << 16  # A longer line is logged in parts.
_FIRST_GAP_S = 30.0  # A line that is still being redrawn is logged after gaps that double from this.
_CURSOR_UP = "\x1b[A"  # How nested progress bars get back to the outer bar's line.
_ERASING = r"\x1b\[[0-2]?[AK]|\x08"


def _last_drawing(line: str) -> str:
    if "\r" not in line:
        return line
    return next((drawing for drawing in reversed(re.sub(_ERASING, "", line).split("\r")) if drawing.strip()), "")


class Lines:
    """Splits one thread's text into lines. One that is redrawn with a carriage return counts as what it shows last."""

    def __init__(self) -> None:
        self.is_redrawn = False
        self._pieces: list[str] = []  # Of the unfinished line.
        self._characters = 0
        self._logged_drawing: str | None = None  # Of the unfinished line.
        self._drawing_due_at = 0.0
        self._gap_s = _FIRST_GAP_S

    @property
    def unfinished(self) -> str:
        """Empty if it has been logged as it stands."""
        shown = _last_drawing("".join(self._pieces))
        return "" if shown == self._logged_drawing else shown

    def add(self, text: str) -> list[str]:
        """Returns what is to be logged: the lines that the text finishes, and at times a line that it redraws."""
        self._pieces.append(text)
        self._characters += len(text)
        lines = self._split() if "\n" in text or "\r" in text or self.is_redrawn else []
        return lines + self.finish() if self._characters > LINE_CHARACTERS else lines

    def finish(self) -> list[str]:
        """Ends the unfinished line, and returns it unless it has been logged as it stands."""
        line, self._pieces, self._characters, self.is_redrawn = "".join(self._pieces), [], 0, False
        return self._end(line) if line else []

    def _split(self) -> list[str]:
        *finished, unfinished = "".join(self._pieces).replace(f"{_CURSOR_UP}\n", "").split("\n")
        lines = [shown for line in finished for shown in self._end(line)]
        earlier, carriage_return, latest = unfinished.rpartition("\r")
        if carriage_return:
            unfinished = f"{_last_drawing(carriage_return + earlier)}\r{latest}"
            if time.monotonic() >= self._drawing_due_at and (drawing := _last_drawing(unfinished)):
                lines.append(drawing)
                self._logged_drawing, self._drawing_due_at = drawing, time.monotonic() + self._gap_s
                self._gap_s *= 2
        self._pieces, self._characters, self.is_redrawn = [unfinished], len(unfinished), bool(carriage_return)
        return lines

    def _end(self, line: str) -> list[str]:
        shown, logged = _last_drawing(line), self._logged_drawing
        self._logged_drawing, self._drawing_due_at, self._gap_s = None, 0.0, _FIRST_GAP_S
        return [] if shown == logged else [shown]


def message_of(lines: list[str]) -> str:
    """The lines of one write are one record. Empty if they are all blank."""
    text = "\n".join(lines)
    return text.strip("\n") if text.strip() else ""


def warning_message(message: Warning | str, category: type[Warning]) -> str:
    return f"{category.__name__}: {message}"


class Diversion(threading.local):
    """Behind the `diverted()` of a stream with a true `logs_to_hub`, for text whose record is sent in another way."""

    texts: list[str] | None = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[list[str]]:
        """Inside the block, what this thread writes to the stream is not logged, but appended to the list."""
        texts: list[str] = []
        outer, self.texts = self.texts, texts
        try:
            yield texts
        finally:
            self.texts = outer
