"""Kills the host's descendants at random."""

import contextlib
import os
import random
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from soakbench import processes
from soakbench.writer import SPRINT_SIGNAL

_MEAN_GAP_S = 0.5
_TEMPLATE_CHANCE = 1 / 40
_DELAY_S = 0.005
_LONGEST_WAIT_S = 0.3


@dataclass(frozen=True)
class Kill:
    at: float  # Just before the signal, on the monotonic clock.
    kind: str
    pids: tuple[int, ...]  # A template takes its stubs with it.


def kill_at_random(host: int, seed: int, over: threading.Event, is_on_time: Callable[[], bool]) -> list[Kill]:
    """Takes the kinds of process in shuffled turns, so that even a short soak has each.

    Templates are spared while the rounds are late. On a busy machine they would be killed faster than they start.
    """
    chance = random.Random(seed)
    kills: list[Kill] = []
    while True:
        for kind in chance.sample(["training stub", "serving stub", "writer"], 3):
            if over.wait(chance.uniform(0, 2 * _MEAN_GAP_S)):
                return kills
            if chance.random() < _TEMPLATE_CHANCE and is_on_time():
                kind = kind.replace("stub", "template")
            which, delay_s = chance.random(), chance.uniform(0, _DELAY_S)
            if victims := [process for process in processes.under(host) if process.kind == kind]:
                with contextlib.suppress(ProcessLookupError):
                    kills.append(_kill(victims[int(which * len(victims))], delay_s))


def _kill(victim: processes.Process, delay_s: float) -> Kill:
    handle = os.pidfd_open(victim.pid)
    try:
        # The pid may have been reused since it was listed. The handle cannot be, so it is the one to check.
        if processes.parent(victim.pid) != victim.parent:
            raise ProcessLookupError
        # At their steady pace, these two would nearly always die asleep.
        if victim.kind == "writer":
            signal.pidfd_send_signal(handle, SPRINT_SIGNAL)
        elif victim.kind == "training stub":
            until = time.monotonic() + _LONGEST_WAIT_S
            while not processes.is_running(victim.pid) and time.monotonic() < until:
                time.sleep(0.002)
        time.sleep(delay_s)
        kill = Kill(time.monotonic(), victim.kind, (victim.pid, *victim.stubs))
        signal.pidfd_send_signal(handle, signal.SIGKILL)
        return kill
    finally:
        os.close(handle)
