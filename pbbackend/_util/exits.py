"""How a process ended, in words."""

import signal


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}" + (" (the kernel sends that when memory runs out)" if name == "SIGKILL" else "")
