"""Adds slots to a running pool, and retires them. It all runs on the I/O loop."""

import contextlib
import itertools
import math

from pbbackend.pool import messages
from pbbackend.pool._slot import Slot, stub_name
from pbbackend.pool._stub import Phase, Stub
from pbbackend.pool._stub_table import StubTable
from pbbackend.pool.outgoing import pack
from pbbackend.pool.sockets import Closed

FINALIZE_S = 30.0  # For a stub that is retired.


def resize(table: StubTable, count: int, max_restarts: int) -> None:
    """Leaves the pool with that many slots that have not failed. Needs the lock."""
    for slot in table.slots.values():
        slot.set_retiring(slot.is_retiring or slot.has_failed)
    _drop_empty(table)
    active = [slot for slot in table.slots.values() if not slot.is_retiring]
    for slot in sorted(active, key=lambda slot: not slot.has_been_ready)[count:]:
        slot.set_retiring(True)
    usable = [slot for slot in table.slots.values() if slot.is_retiring and _is_usable(slot.stub)]
    for slot in usable[: max(count - len(active), 0)]:
        slot.set_retiring(False)
        active.append(slot)
    names = (name for index in itertools.count() if (name := stub_name(table.name, index)) not in table.slots)
    new = [Slot(name, max_restarts) for name in itertools.islice(names, max(count - len(active), 0))]
    slots = sorted([*table.slots.values(), *new], key=lambda slot: (len(slot.name), slot.name))
    table.slots = {slot.name: slot for slot in slots}
    table.loop.check_at(0)


def _is_usable(stub: Stub | None) -> bool:
    return stub is not None and stub.phase in (Phase.STARTING, Phase.SERVING)


def check(table: StubTable, now: float) -> None:
    """Stops the retiring stubs whose calls have ended. Needs the lock."""
    _drop_empty(table)
    for stub in table.stubs:
        if stub.is_retiring and stub.phase is Phase.SERVING and not stub.calls:
            stub.signal_at = now + FINALIZE_S
            stop(stub)


def stop(stub: Stub) -> None:
    """Has a stub that has no call finalize and exit. Needs the lock."""
    stub.phase = Phase.STOPPING
    with contextlib.suppress(Closed):  # The fork server reports its death.
        stub.channel.send(stub.channel.encode(pack(messages.Stop)))


def _drop_empty(table: StubTable) -> None:
    """A slot with no stub and no time to start one is still in use: its start, or the failure of it, is under way."""
    for slot in table.slots.values():
        if slot.is_retiring and slot.stub is None and (slot.has_failed or slot.start_at < math.inf):
            table.slots = {name: other for name, other in table.slots.items() if other is not slot}
            table.retired_restarts += slot.restarts
            table.changed.notify_all()
