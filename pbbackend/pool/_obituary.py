"""The words in which a death is told."""

import signal

from pbbackend._util.text import one_line
from pbbackend.log import LogHub
from pbbackend.pool._roster import Place
from pbbackend.pool._stub import Stub

_LAST_RECORDS_WAIT_S = 0.5


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}" + (" (the kernel sends that when memory runs out)" if name == "SIGKILL" else "")


def describe_restart(place: Place, restart_in_s: float | None) -> str:
    if restart_in_s is not None:
        return f"restarting it in {restart_in_s:g} s" if restart_in_s else "restarting it"
    return f"giving it up after {place.deaths_in_a_row} deaths in a row" if place.has_been_ready else "giving it up"


def last_words(stub: Stub, hub: LogHub) -> str:
    """Waits a moment for the hub to read them."""
    errors = stub.outputs[-1]
    recent = hub.recent_lines(stub.pid, timeout_s=_LAST_RECORDS_WAIT_S) if stub.pid else ""
    sections = {
        "Its last records": [line for line in recent.splitlines() if f" {errors.file}:0 " not in line],
        "Its last output on standard error": map(one_line, errors.tail),
    }
    texts = {title: "".join(f"\n  {line}" for line in lines) for title, lines in sections.items()}
    return "".join(f"\n{title}:{text}" for title, text in texts.items() if text)
