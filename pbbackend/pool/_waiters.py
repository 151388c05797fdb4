"""Who is reading a stream or waiting for a call: a thread or an asyncio task, in one context.

The context tells apart the jobs that share a thread, as the requests of a web server do.
"""

import contextvars
import sys
import threading

_current: contextvars.ContextVar["Waiter | None"] = contextvars.ContextVar("pbbackend.waiter", default=None)


class Waiter:
    def __init__(self, identity: int) -> None:
        self.identity = identity


def known_waiter() -> Waiter | None:
    """The caller, if it has read a stream."""
    waiter = _current.get()
    return waiter if waiter is not None and waiter.identity == _identity() else None


def this_waiter() -> Waiter:
    if (waiter := known_waiter()) is None:
        _current.set(waiter := Waiter(_identity()))
    return waiter


def _identity() -> int:
    try:
        return id(sys.modules["asyncio"].current_task())
    except (KeyError, AttributeError, RuntimeError):
        return threading.get_ident()
