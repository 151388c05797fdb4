"""The order in which a sweep's runs start, and how many CPUs each gets."""

from collections import deque
from collections.abc import Collection, Sequence

_WORTH_STUBS_S = 20.0  # A run's own stubs import torch again, which only a long run wins back.


class RunQueue:
    """Runs go by their numbers. One data set is used at a time, and its finished runs, which are only checked, first.

    Each run gets one CPU. Those of a last wave that would leave some idle share them all.
    """

    def __init__(self, data_keys: Sequence[object], finished: Collection[int], *, workers: int) -> None:
        firsts = {key: number for number, key in reversed(list(enumerate(data_keys)))}
        order = sorted(range(len(data_keys)), key=lambda number: (firsts[data_keys[number]], number not in finished))
        self._waiting = deque(order)
        pending = [number for number in order if number not in finished]
        self._whole_waves, left = divmod(len(pending), workers)
        self._last_wave = set(pending[len(pending) - left :])
        self._workers = workers

    def has_next(self, going: int) -> bool:
        """One run waits in the pool, with its data ready. One of the last wave does not: its share is not known yet."""
        return bool(self._waiting) and going < self._workers + (self._waiting[0] not in self._last_wave)

    def take(self, elapsed_s: float) -> tuple[int, int]:
        """The next run, and its CPUs."""
        number = self._waiting.popleft()
        if number in self._last_wave and elapsed_s >= self._whole_waves * _WORTH_STUBS_S:
            return number, self._workers // len(self._last_wave)
        return number, 1
