"""What the streams that log their text have in common: a stub's, and those of a program under `pbbackend exec`."""

import _thread
import time

_LINE_CHARACTERS = 1 << 16  # A longer line is logged in parts.
_FIRST_GAP_S = 30.0  # A line that is still being redrawn is logged after gaps that double from this.
_CURSOR_UP = "\x1b[A"  # How nested progress bars get back to the outer bar's line.
_ERASING = [*(f"\x1b[{count}{action}" for count in ("", "0", "1", "2") for action in "AK"), "\x08"]


def _last_drawing(line: str) -> str:
    if "\r" not in line:
        return line
    for erasing in _ERASING:
        line = line.replace(erasing, "")
    return next((drawing for drawing in reversed(line.split("\r")) if drawing.strip()), "")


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
    def is_empty(self) -> bool:
        return not self._characters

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
        return lines + self.finish() if self._characters > _LINE_CHARACTERS else lines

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


class Diversion:
    """The `diverted` of a stream with a true `logs_to_hub`, for text whose record is sent in another way.

    Inside `with stream.diverted() as texts`, what this thread writes is not logged, but appended to the list.
    """

    def __init__(self) -> None:
        self._lists: dict[int, list[list[str]]] = {}  # By thread, the innermost last.

    @property
    def texts(self) -> list[str] | None:
        lists = self._lists and self._lists.get(_thread.get_ident())
        return lists[-1] if lists else None

    def __call__(self) -> "Diversion":
        return self

    def __enter__(self) -> list[str]:
        texts: list[str] = []
        self._lists.setdefault(_thread.get_ident(), []).append(texts)
        return texts

    def __exit__(self, *_: object) -> None:
        thread = _thread.get_ident()
        if len(lists := self._lists.get(thread, [])) > 1:
            lists.pop()
        else:
            self._lists.pop(thread, None)

    def forget_threads(self) -> None:
        """In a forked child, where a new thread may get the id of one that did not come along."""
        self._lists.clear()
