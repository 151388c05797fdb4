"""Lock and Condition between processes."""

from collections.abc import Callable
from typing import ClassVar, Self, TypeVar

from pbbackend._core import native
from pbbackend._util.deadline import Deadline
from pbbackend.ipc._segment import Handle

T = TypeVar("T")

_FUTEX_OFFSET = native.HEADER_BYTES + 128
_BODY_BYTES = 256


class Lock(native.Mutex):
    """A mutex that other processes open by `name`, or receive as a multiprocessing argument.

    It belongs to the thread that acquired it, and is not reentrant. If that thread or its process dies, the next
    holder gets the lock with `owner_died` set, and should repair what the lock guards. Waiting releases the GIL and
    can be interrupted by a signal.
    """

    _kind: ClassVar[str] = "lock"
    _handle: Handle

    def __new__(cls) -> Self:
        return cls._from_handle(Handle.create(cls._kind, _BODY_BYTES), create=True)

    @classmethod
    def open(cls, name: str) -> Self:
        return cls._from_handle(Handle.open(name, cls._kind, _BODY_BYTES), create=False)

    @classmethod
    def _from_handle(cls, handle: Handle, *, create: bool) -> Self:
        self = super().__new__(cls, handle.mapping, native.HEADER_BYTES, create=create)
        self._handle = handle
        return self

    @property
    def name(self) -> str:
        return self._handle.name

    def close(self) -> None:
        """In the process that made it, removes the name. Processes that have it open can go on using it."""
        self._handle.close()

    def __reduce__(self) -> tuple[Callable[[str], Self], tuple[str]]:
        return type(self).open, (self.name,)


class Condition(Lock):
    """A Lock that its holder can also wait on. The death of a waiter or a notifier harms no other."""

    _kind = "condition"
    _futex: native.Futex

    @classmethod
    def _from_handle(cls, handle: Handle, *, create: bool) -> Self:
        self = super()._from_handle(handle, create=create)
        self._futex = native.Futex(handle.mapping, _FUTEX_OFFSET)
        return self

    def wait(self, *, timeout_s: float | None = None) -> bool:
        """Releases the lock, waits for a notification, and takes the lock again. False if the time ran out.

        A signal handler that raises while another holds the lock leaves it unheld, which `with` allows for.
        """
        deadline = Deadline(timeout_s)
        ticket = self._futex.ticket()
        self.release()
        try:
            while not self._futex.wait(ticket, deadline.left_s):
                if deadline.passed:
                    return False
            return True
        finally:
            self.acquire()

    def wait_for(self, predicate: Callable[[], T], *, timeout_s: float | None = None) -> T:
        """Waits until `predicate()` is true or the time runs out, and returns its last value.

        The predicate is also tried ten times a second, in case a process died after a change and before notifying.
        `owner_died` is set on return if a holder died at any time during the wait.
        """
        deadline = Deadline(timeout_s)
        owner_died = self.owner_died
        while not (result := predicate()) and not deadline.passed:
            self.wait(timeout_s=min(deadline.left_s, 0.1))
            self.owner_died = owner_died = owner_died or self.owner_died
        return result

    def notify(self) -> None:
        """Wakes every waiter, since a single one might be killed before it acts. Never blocks, and needs no lock."""
        self._futex.notify()

    notify_all = notify
