"""Splits a stream's text into lines. One that is redrawn with a carriage return counts as what it shows last."""

import re
import time

_LINE_CHARACTERS = 1 << 16
_FIRST_GAP_S = 30.0  # A line that is still being redrawn is logged after gaps that double from this.
_CURSOR_UP = "\x1b[A"  # How nested progress bars get back to the outer bar's line.
_ERASING = re.compile(r"\x1b\[[0-2]?[AK]|\x08")


def _last_drawing(line: str) -> str:
    if "\r" not in line:
        return line
    return next((drawing for drawing in reversed(_ERASING.sub("", line).split("\r")) if drawing.strip()), "")


class Lines:
    """For one thread."""

    def __init__(self) -> None:
        self._unfinished = ""
        self._logged_drawing: str | None = None  # Of the unfinished line.
        self._drawing_due_at = 0.0
        self._gap_s = _FIRST_GAP_S

    @property
    def is_redrawn(self) -> bool:
        return "\r" in self._unfinished

    def add(self, text: str) -> list[str]:
        """Returns what is to be logged: the lines that the text finishes, and at times a line that it redraws."""
        *finished, unfinished = (self._unfinished + text).replace(f"{_CURSOR_UP}\n", "").split("\n")
        lines = [shown for line in finished for shown in self._end(line)]
        earlier, carriage_return, latest = unfinished.rpartition("\r")
        if carriage_return:
            unfinished = f"{_last_drawing(carriage_return + earlier)}\r{latest}"
            if time.monotonic() >= self._drawing_due_at and (drawing := _last_drawing(unfinished)):
                lines.append(drawing)
                self._logged_drawing, self._drawing_due_at = drawing, time.monotonic() + self._gap_s
                self._gap_s *= 2
        self._unfinished = unfinished
        return lines + self.finish() if len(unfinished) > _LINE_CHARACTERS else lines

    def finish(self) -> list[str]:
        """Ends the unfinished line, and returns it unless it has been logged as it stands."""
        line, self._unfinished = self._unfinished, ""
        return self._end(line) if line else []

    def _end(self, line: str) -> list[str]:
        shown, logged = _last_drawing(line), self._logged_drawing
        self._logged_drawing, self._drawing_due_at, self._gap_s = None, 0.0, _FIRST_GAP_S
        return [] if shown == logged else [shown]
