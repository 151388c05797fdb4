"""The first steps of closing a pool, on the thread that closes it."""

import threading

from pbbackend._util.deadline import Deadline
from pbbackend.pool._batches import Batches
from pbbackend.pool._call import PendingCall
from pbbackend.pool._stub import Stub
from pbbackend.pool._stub_table import StubTable

_POLL_S = 0.01


def stop_admitting(table: StubTable) -> list[Stub]:
    """Refuses new calls. Returns the stubs that are busy with calls of this very thread.

    There are such calls if a signal handler has interrupted them. They cannot go on until it returns, so closing must
    not wait for them.
    """
    thread = threading.get_ident()
    with table.lock:
        table.is_open = False
        table.closing_threads.add(thread)
        table.loop.check_at(0)
        for call in [call for call in table.queue if call.blocked_thread == thread]:
            table.refuse(call, table.closed_first())
        return [stub for stub in table.stubs if any(_needs(call, thread) for call in stub.calls.values())]


def wait_until_all_taken(table: StubTable, batches: Batches, deadline: Deadline) -> None:
    """Until a stub has begun every call. One that is only sent may yet need another stub, if its own dies."""
    thread = threading.get_ident()

    def are_all_taken() -> bool:
        return (
            not table.queue
            and not batches.extra_queued
            and all(
                call.is_finished or _needs(call, thread) or table.was_taken(stub, call)
                for stub in table.stubs
                for call in stub.calls.values()
            )
        )

    with table.lock:  # A stub takes a call without notifying us, so poll.
        deadline.wait(lambda wait_s: table.changed.wait_for(are_all_taken, min(wait_s, _POLL_S)))


def _needs(call: PendingCall, thread: int) -> bool:
    """Whether the call cannot end without that thread."""
    return not call.is_finished and thread in (call.blocked_thread, call.owner)
