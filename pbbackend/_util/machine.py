"""What this process may use of the machine."""

import os


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0))
