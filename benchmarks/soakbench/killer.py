"""Kills the host's descendants at random."""

import contextlib
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from soakbench import processes
from soakbench.writer import BURST_SIGNAL

_MEAN_GAP_S = 0.5
_FORK_SERVER_CHANCE = 1 / 40
_DELAY_S = 0.005
_LONGEST_WAIT_S = 0.3


@dataclass(frozen=True)
class Kill:
    at: float  # Just before the signal, as in time.time().
    kind: str
    pids: tuple[int, ...]  # A fork server's stubs die with it.


def kill_at_random(
    host: int, seed: int, over: threading.Event, *, is_on_time: Callable[[], bool], sparing_training: threading.Lock
) -> list[Kill]:
    """Takes the kinds of process in shuffled turns, so that even a short soak has each.

    Fork servers are spared while rounds are late: on a busy machine they would be killed faster than they start.
    Training's processes are spared while another thread holds `sparing_training`.
    """
    chance = random.Random(seed)
    kills: list[Kill] = []
    while True:
        for kind in chance.sample(["training stub", "serving stub", "writer"], 3):
            if over.wait(chance.uniform(0, 2 * _MEAN_GAP_S)):
                return kills
            if chance.random() < _FORK_SERVER_CHANCE and is_on_time():
                kind = kind.replace("stub", "fork server")
            which, delay_s = chance.random(), chance.uniform(0, _DELAY_S)
            with contextlib.ExitStack() as stack, contextlib.suppress(psutil.NoSuchProcess):
                if kind.startswith("training"):
                    if not sparing_training.acquire(blocking=False):
                        continue
                    stack.callback(sparing_training.release)
                if victims := [member for member in processes.under(host) if member.kind == kind]:
                    kills.append(_kill(victims[int(which * len(victims))], delay_s))


def _kill(victim: processes.Member, delay_s: float) -> Kill:
    """Raises NoSuchProcess if the victim has ended. psutil checks that its pid has not been reused."""
    process = victim.process
    # These two kinds sleep most of the time, and should be killed while they work.
    if victim.kind == "writer":
        process.send_signal(BURST_SIGNAL)
    elif victim.kind == "training stub":
        until = time.monotonic() + _LONGEST_WAIT_S
        while process.status() != psutil.STATUS_RUNNING and time.monotonic() < until:
            time.sleep(0.002)
    time.sleep(delay_s)
    kill = Kill(time.time(), victim.kind, (process.pid, *victim.stubs))
    process.kill()
    return kill
