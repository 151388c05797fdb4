"""The host's processes: what kind each is, and the memory, descriptors and threads that they hold."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from common import process_tree

SERVING_VARIABLE = "SOAK_SERVING"  # Set in the processes of the pool that serves requests.
CONSOLE_READER = "cat"


@dataclass(frozen=True)
class Member:
    process: psutil.Process
    kind: str
    stubs: tuple[int, ...] = ()  # The pids of a fork server's children.


def under(host: int) -> list[Member]:
    """Its console, writers, fork servers and stubs. One that is between fork and exec, or has ended, is left out."""
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(host).children():
            with contextlib.suppress(psutil.Error):
                command = " ".join(child.cmdline())
                if command == CONSOLE_READER:
                    found.append(Member(child, "console"))
                elif "soakbench.writer" in command:
                    found.append(Member(child, "writer"))
                elif "stub/__main__.py" in command:
                    job, stubs = "serving" if SERVING_VARIABLE in child.environ() else "training", child.children()
                    found.append(Member(child, f"{job} fork server", tuple(stub.pid for stub in stubs)))
                    found += [Member(stub, f"{job} stub") for stub in stubs]
    return found


def _usage(whose: str, processes: list[psutil.Process]) -> dict[str, float]:
    """Pages of files are left out: their share changes whenever any program on the machine loads torch."""
    pss = process_tree.pss_bytes(processes)
    usage = {"PSS, MiB": (pss["Pss_Anon"] + pss["Pss_Shmem"]) / (1 << 20), "descriptors": 0, "threads": 0}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            usage["descriptors"] += process.num_fds()
            usage["threads"] += process.num_threads()
    return {f"{whose} {gauge}": value for gauge, value in usage.items()}


def measure(host: psutil.Process, others: Iterable[Member]) -> dict[str, float]:
    return _usage("host's", [host]) | _usage("tree's", [host, *(member.process for member in others)])
