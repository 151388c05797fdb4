"""Who is reading a stream or waiting for a call: a thread or an asyncio task, in one context.

The context tells apart the jobs that share a thread, as the requests of a web server do.
"""

import contextvars
import sys
import threading
import weakref

_current: contextvars.ContextVar["Waiter | None"] = contextvars.ContextVar("pbbackend.waiter", default=None)


class Waiter:
    def __init__(self, identity: int, started_by: "Waiter | None") -> None:
        self.identity = identity
        self.started_by = None if started_by is None else weakref.ref(started_by)  # Or a chain of tasks would leak.


def known_waiter() -> Waiter | None:
    """The caller, if it has read a stream."""
    waiter = _current.get()
    return waiter if waiter is not None and waiter.identity == this_identity() else None


def starting_waiter() -> Waiter | None:
    """The reader of a stream from whom the caller has inherited its context, as a task of `asyncio.gather` does."""
    waiter = _current.get()
    if waiter is None or waiter.identity != this_identity():
        return waiter
    return None if waiter.started_by is None else waiter.started_by()


def this_waiter() -> Waiter:
    if (waiter := known_waiter()) is None:
        _current.set(waiter := Waiter(this_identity(), _current.get()))
    return waiter


def this_identity() -> int:
    """Of the running task, or else of the thread."""
    try:
        return id(sys.modules["asyncio"].current_task())
    except (KeyError, AttributeError, RuntimeError):
        return threading.get_ident()
