"""Readings of a cluster while a trial runs: the bytes between its machines, and the head's processor time."""

import contextlib
import os
import threading
import time
from collections import Counter
from typing import Self

import numpy as np

from raybench.machines import IsolatedMachine

_PAUSE_S = 0.05
_ROLES = {b"pbbackend\0run\0": "parent", b"/stub/__main__.py\0": "driver"}


class Sampler:
    """It reads processor time only if `with_cpu`, because reading costs time. The head must then have no stubs."""

    def __init__(self, head: IsolatedMachine, worker: IsolatedMachine, *, with_cpu: bool) -> None:
        self._head, self._worker, self._with_cpu = head, worker, with_cpu
        self._readings: list[tuple[float, dict[str, float]]] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def between(self, start: float, end: float) -> dict[str, float]:
        """How much each reading grew between two values of time.time()."""
        times = [when for when, _ in self._readings]
        series = {name: [reading[name] for _, reading in self._readings] for name in self._readings[0][1]}
        return {name: float(np.ptp(np.interp([start, end], times, values))) for name, values in series.items()}

    def _run(self) -> None:
        while not self._done.is_set():
            received, sent = self._worker.traffic()
            reading = {"down_bytes": float(received), "up_bytes": float(sent)}
            self._readings.append((time.time(), reading | (self._cpu() if self._with_cpu else {})))
            self._done.wait(_PAUSE_S)

    def _cpu(self) -> dict[str, float]:
        ticks = Counter({"parent": 0, "driver": 0, "ray": 0})
        for process in self._head.processes.glob("[0-9]*"):
            with contextlib.suppress(OSError):
                command = (process / "cmdline").read_bytes()
                role = next((role for mark, role in _ROLES.items() if mark in command), "ray")
                ticks[role] += sum(map(int, (process / "stat").read_bytes().rpartition(b")")[2].split()[11:13]))
        return {f"{role}_s": count / os.sysconf("SC_CLK_TCK") for role, count in ticks.items()}
