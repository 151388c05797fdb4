"""Checks every byte of a trial's output, as arrays, so that ten million lines take about a second."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from common import BenchmarkError
from logbench.contender import ANY_TIME, Contender
from logbench.messages import FIRST_STEP, LOSSES, Message, worker_name

_CHUNK_BYTES = 1 << 20
_FOUR_DIGITS = np.array([b"%04d" % number for number in range(10_000)]).view(np.uint32)
_LOSS_ENDS = np.array([(b"%.4f" % loss)[-4:] for loss in LOSSES]).view(np.uint32)
_LOSS_UNITS = np.array([(b"%.4f" % loss)[0] for loss in LOSSES], np.uint8)


class _Writer:
    """What one writer's lines must be, and how many have been seen."""

    def __init__(self, contender: type[Contender], message: Message, number: int, pid: int) -> None:
        self.name = worker_name(number)
        self.seen = 0
        text = message.text(0, 0).replace("step 0", "step 00000000")
        line = contender.expected_line(message, self.name, pid, text).encode()
        self.name_from_end = len(line) - line.rindex(self.name.encode())
        self._step_at = line.rindex(text.encode()) + len("step ") if message.is_numbered else None
        # A byte may be from `_lowest` to `_lowest + _span`: any digit where time, step and loss go, else exact.
        self._lowest = np.frombuffer(line, np.uint8)
        self._span = np.zeros(len(line), np.uint8)
        for part in (ANY_TIME, text):
            for zero in re.finditer("0", part):
                self._span[line.rindex(part.encode()) + zero.start()] = 9

    def take(self, data: NDArray[np.uint8], starts: NDArray[np.intp], ends: NDArray[np.intp]) -> None:
        """Takes this writer's next lines."""
        wrong = ends - starts != len(self._lowest)
        if not wrong.any():
            rows = sliding_window_view(data, len(self._lowest))[starts]
            wrong = self._out_of_sequence(rows)
            rows -= self._lowest
            if (out_of_range := rows > self._span).any():
                wrong |= out_of_range.any(axis=1)
        if wrong.any():
            at = int(wrong.argmax())
            found = _shown(data[starts[at] : ends[at]])
            raise BenchmarkError(f"expected step {FIRST_STEP + self.seen + at} of {self.name}, but found {found}")
        self.seen += len(starts)

    def _out_of_sequence(self, rows: NDArray[np.uint8]) -> NDArray[np.bool_]:
        wrong = np.zeros(len(rows), np.bool_)
        if self._step_at is None:
            return wrong
        steps = np.arange(FIRST_STEP + self.seen, FIRST_STEP + self.seen + len(rows))
        high = steps // 10_000
        low = steps - high * 10_000
        losses = steps - steps // len(LOSSES) * len(LOSSES)  # numpy divides far quicker than it takes a remainder.
        loss_at = self._step_at + len("00000000 loss ")
        for at, expected in (
            (self._step_at, _FOUR_DIGITS[high]),
            (self._step_at + 4, _FOUR_DIGITS[low]),
            (loss_at, _LOSS_UNITS[losses]),
            (loss_at + 2, _LOSS_ENDS[losses]),
        ):
            wrong |= rows[:, at : at + expected.itemsize].view(expected.dtype)[:, 0] != expected
        return wrong


def _shown(line: NDArray[np.uint8]) -> str:
    return repr(line[:300].tobytes())


def _whole_lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES) + file.readline():
            if not chunk.endswith(b"\n"):
                raise BenchmarkError(f"the file ends in half a line: {chunk[-100:]!r}")
            yield chunk


def check(path: Path, contender: type[Contender], message: Message, pids: Sequence[int], records: int) -> None:
    """Raises BenchmarkError unless the file holds exactly `records` lines of each writer, whole and in order."""
    writers = [_Writer(contender, message, number, pid) for number, pid in enumerate(pids)]
    for chunk in _whole_lines(path):
        data = np.frombuffer(contender.normalise(message, chunk), np.uint8)
        ends = np.flatnonzero(data == ord("\n")) + 1
        starts = np.concatenate(([0], ends[:-1]))
        numbers = np.zeros(len(ends), np.int16)
        for digit in range(1, len(writers[0].name)):
            numbers = numbers * 10 + data.take(ends - writers[0].name_from_end + digit, mode="clip") - ord("0")
        if (unknown := (numbers < 0) | (numbers >= len(writers))).any():
            at = int(unknown.argmax())
            raise BenchmarkError(f"no writer wrote {_shown(data[starts[at] : ends[at]])}")
        for number in np.flatnonzero(np.bincount(numbers)):
            own = numbers == number
            writers[number].take(data, starts[own], ends[own])
    for writer in writers:
        if writer.seen != records:
            raise BenchmarkError(f"{writer.name} logged {records:,} records, but the file has {writer.seen:,}")
