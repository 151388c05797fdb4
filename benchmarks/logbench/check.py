"""Checks every byte of a trial's output, as arrays, so that ten million lines take about a second."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from common import BenchmarkError
from logbench.contender import Contender
from logbench.messages import CYCLES, FIRST_STEP, PERIOD, Message, worker_name

Bytes = NDArray[np.uint8]
Indices = NDArray[np.intp]

_CHUNK_BYTES = 1 << 20
_STEP_DIGITS = len(str(FIRST_STEP))
_FOUR_DIGITS = np.array([b"%04d" % number for number in range(10_000)]).view(np.uint32)
# Two values of each variable that differ only in their first character, which shows where in a line the variable is.
_PROBES = {"step": (10000000, 20000000), "loss": (1.0, 2.0), "user": ("aaaaaa", "baaaaa"), "seconds": (1.001, 2.001)}


@functools.cache
def _words(name: str) -> dict[int, NDArray[np.uint32]]:
    """The first and the last four bytes of each value of a variable, by their offset. No value has more than eight."""
    texts = [(f"{value:.4f}" if name == "loss" else str(value)).encode() for value in CYCLES[name]]
    return {at: np.array([text[at : at + 4] for text in texts]).view(np.uint32) for at in (0, len(texts[0]) - 4)}


class _Writer:
    """What one writer's lines must be."""

    def __init__(self, contender: type[Contender], message: Message, number: int, pid: int) -> None:
        def line(worker: str, changed: str = "") -> Bytes:
            values = tuple(_PROBES[name][name == changed] for name in message.variables)
            return np.frombuffer(contender.expected_line(worker, pid, *message.content(values)).encode(), np.uint8)

        self.name = worker_name(number)
        # A byte may be from `_lowest` to `_lowest + _span`: a digit in the time, any in a variable, and else exact.
        self._lowest = line(self.name).copy()
        self._span = np.zeros(len(self._lowest), np.uint8)
        self.name_from_end = len(self._lowest) - int((self._lowest != line("?" * len(self.name))).argmax())
        self._places = {name: np.flatnonzero(self._lowest != line(self.name, name)) for name in message.variables}
        time_at = self._lowest.tobytes().index(contender.any_time.encode())
        for zero in re.finditer("0", contender.any_time):
            self._span[time_at + zero.start()] = 9
        for name, places in self._places.items():
            for at in places:
                self._span[at : at + (_STEP_DIGITS if name == "step" else max(_words(name)) + 4)] = 255

    def has_wrong_length(self, starts: Indices, ends: Indices) -> NDArray[np.bool_]:
        wrong: NDArray[np.bool_] = ends - starts != len(self._lowest)
        return wrong

    def rows(self, data: Bytes, starts: Indices) -> Bytes:
        """A copy of those lines, which have the right length."""
        return sliding_window_view(data, len(self._lowest))[starts]

    def claimed_steps(self, rows: Bytes) -> Indices:
        """What each line says that its step is. With anything but digits there, the line will not match it."""
        steps = np.zeros(len(rows), np.intp)
        for at in self._places["step"][:1]:
            for column in range(at, at + _STEP_DIGITS):
                steps = steps * 10 + np.minimum(rows[:, column] - ord("0"), 9)
        return steps

    def is_wrong(self, rows: Bytes, steps: Indices) -> NDArray[np.bool_]:
        """Whether each row differs from the line of its step. Overwrites the rows."""
        high = steps // 10_000
        turns = steps - steps // PERIOD * PERIOD  # numpy divides far quicker than it takes a remainder.
        wrong = np.zeros(len(rows), np.bool_)
        for name, places in self._places.items():
            if name == "step":
                words = {0: _FOUR_DIGITS[high], 4: _FOUR_DIGITS[steps - high * 10_000]}
            else:
                words = {offset: table[turns] for offset, table in _words(name).items()}
            for at in places:
                for offset, expected in words.items():
                    wrong |= rows[:, at + offset : at + offset + 4].view(np.uint32)[:, 0] != expected
        rows -= self._lowest
        if (out_of_range := rows > self._span).any():
            wrong |= out_of_range.any(axis=1)
        return wrong


class Output:
    """The files of a trial in which the writers with these `pids` each logged `records`."""

    def __init__(
        self, files: Sequence[Path], contender: type[Contender], message: Message, pids: Sequence[int], records: int
    ) -> None:
        self._files, self._contender, self._message, self._records = files, contender, message, records
        self._writers = [_Writer(contender, message, number, pid) for number, pid in enumerate(pids)]

    def _lines(self) -> Iterator[tuple[_Writer | None, Bytes, Indices, Indices]]:
        """Runs of lines, as their starts and ends in some data, with the writer that they name."""
        for path in self._files:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES) + file.readline():
                    data = np.frombuffer(self._contender.normalise(chunk, path), np.uint8)
                    ends = np.flatnonzero(data == ord("\n")) + 1
                    if not chunk.endswith(b"\n"):
                        ends = np.append(ends, len(data))
                    starts = np.concatenate(([0], ends[:-1]))
                    numbers = np.zeros(len(ends), np.int16)
                    name_at = ends - self._writers[0].name_from_end
                    for digit in range(1, len(self._writers[0].name)):
                        numbers = numbers * 10 + data.take(name_at + digit, mode="clip") - ord("0")
                    writers: list[_Writer | None] = [*self._writers, None]
                    numbers[(numbers < 0) | (numbers > len(self._writers))] = len(self._writers)
                    for number in np.flatnonzero(np.bincount(numbers)):
                        own = numbers == number
                        yield writers[number], data, starts[own], ends[own]

    def check(self) -> None:
        """Raises BenchmarkError unless the files hold exactly each writer's lines, whole and in order."""
        seen = dict.fromkeys(self._writers, 0)
        for writer, data, starts, ends in self._lines():
            if writer is None:
                raise BenchmarkError(f"no writer wrote {_shown(data[starts[0] : ends[0]])}")
            steps = np.arange(len(starts)) + (FIRST_STEP + seen[writer])
            if not (wrong := writer.has_wrong_length(starts, ends)).any():
                wrong = writer.is_wrong(writer.rows(data, starts), steps)
            if wrong.any():
                at = int(wrong.argmax())
                found = _shown(data[starts[at] : ends[at]])
                raise BenchmarkError(f"expected step {steps[at]} of {writer.name}, but found {found}")
            seen[writer] += len(starts)
        for writer, lines in seen.items():
            if lines != self._records:
                raise BenchmarkError(f"{writer.name} logged {self._records:,} records, but the file has {lines:,}")

    def count_damaged(self) -> int:
        """How many records have no whole line: they are torn, missing or wrong."""
        found = {writer: np.zeros(self._records, np.bool_) for writer in self._writers}
        for writer, data, starts, ends in self._lines():
            if writer is None or not len(starts := starts[~writer.has_wrong_length(starts, ends)]):
                continue
            rows = writer.rows(data, starts)
            steps = writer.claimed_steps(rows)
            numbers = steps[~writer.is_wrong(rows, steps)] - FIRST_STEP
            if not self._message.is_numbered:
                numbers = np.arange(len(numbers)) + np.count_nonzero(found[writer])
            found[writer][numbers[(numbers >= 0) & (numbers < self._records)]] = True
        return sum(self._records - int(np.count_nonzero(each)) for each in found.values())


def _shown(line: Bytes) -> str:
    return repr(line[:300].tobytes())
