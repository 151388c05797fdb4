"""Everything that the parent, its fork server and its stubs say to each other.

A kind of message is a named tuple with a number of its own. Its fields can hold whatever the codec can send.
"""

import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

STACK_SIGNAL = signal.SIGUSR2  # A stub answers it by printing every thread's stack and ending, even without the GIL.
SHORTAGE_STATUS = os.EX_TEMPFAIL  # A stub exits with it if it could not start for lack of descriptors or memory.
CUDA_FAULT_STATUS = 117  # And with this if its CUDA context has faulted, which only a new process mends.
STUB_VARIABLE = "PBBACKEND_STUB"  # Holds the name of the stub.

Message = tuple[Any, ...]
KINDS: dict[int, type[Message]] = {}
NUMBERS: dict[Callable[..., Message], int] = {}
_Kind = TypeVar("_Kind", bound=type[Message])


def kind(number: int) -> Callable[[_Kind], _Kind]:
    """Registers a named tuple under the number, from 0 to 255, that stands for it in a frame's header."""

    def register(cls: _Kind) -> _Kind:
        if number in KINDS:
            raise ValueError(f"message kind {number} is already {KINDS[number].__name__}")
        KINDS[number], NUMBERS[cls] = cls, number
        return cls

    return register


# Between the parent and a stub, about its start and its end.


@kind(1)
class Setup(NamedTuple):
    """The first message. The stub answers with Ready or Failure."""

    target: str
    torch_threads: int | None
    thread_variables: Mapping[str, str]
    concurrency: int
    args: object


@kind(32)
class Ready(NamedTuple):
    """The worker has initialized."""


@kind(3)
class Stop(NamedTuple):
    """The stub finalizes its worker and exits."""


@kind(4)
class Listen(NamedTuple):
    """The parent has begun to use the link, so the stub must start to read it."""


# From whichever end makes a call. The parent's calls have ids above 0, and a stub's have ids below 0.


class Request(NamedTuple):
    method: str
    args: list[object]
    kwargs: Mapping[str, object]
    fields: dict[str, object]  # The caller's `pb.context`.


@kind(2)
class Call(Request):
    """It is answered with Result or Failure, under the same call id."""


@kind(12)
class CallOnLoop(Request):
    """A Call from a stub that runs several at once. It blocks that stub's loop until it is answered."""


@kind(5)
class Stream(Request):
    """It is answered, on the link, with any number of Parts and then Result or Failure."""


@kind(6)
class Batch(Request):
    """Its one argument is a list. The Result holds a list as long, and the failures among them by their index."""


@kind(7)
class Tell(Request):
    """It has no call id and no answer."""


@kind(11)
class Sync(Request):
    """From a stub. Its Result comes once all that the stub has told before it has run."""


@kind(8)
class Cancel(NamedTuple):
    """Nobody waits for the call any more. It must still be answered."""


@kind(9)
class Taken(NamedTuple):
    """The stream's reader has taken parts, which makes room for more."""

    weight: int


@kind(10)
class MadeFor(NamedTuple):
    """Follows a call from a stub that runs several at once, and names the parent's call that has made it."""

    call_id: int


# From whichever end answers a call.


@kind(33)
class Result(NamedTuple):
    value: Any


@kind(34)
class Failure(NamedTuple):
    raised: tuple[str, str, str, str, int]  # The fields of a Raised.


@kind(35)
class Part(NamedTuple):
    value: Any


@kind(36)
class Skipped(NamedTuple):
    """The call was cancelled before its method began, which now never will. Its Result is still to come."""


# From the parent to the fork server.


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Given as JSON on the command line, because the fork server needs it to import pbbackend."""

    package_folder: str
    sys_path: list[str]
    parent_pid: int
    socket_fd: int
    sources_fd: int  # The versions of the files that the pool's processes have imported.
    hub: str
    preload: list[str]
    is_fork: bool  # Of the parent, which has imported pbbackend and `preload`.


@kind(64)
class Fork(NamedTuple):
    """Comes with descriptors: the stub's standard output, its standard error, two for its link, then its channel's."""

    stub: str


@kind(65)
class SendSignal(NamedTuple):
    """Only the fork server, which reaps the stubs, knows that a pid still belongs to one."""

    stub: str
    signal_number: int


# From the fork server to the parent.


@kind(96)
class Preloaded(NamedTuple):
    """The fork server takes requests from here on."""


@kind(97)
class Forked(NamedTuple):
    stub: str
    pid: int


@kind(98)
class ForkFailed(NamedTuple):
    stub: str
    reason: str


@kind(99)
class Exited(NamedTuple):
    stub: str
    exit_code: int  # Negative for a signal.


@kind(100)
class Suspended(NamedTuple):
    """A signal has stopped the stub, or has continued it."""

    stub: str
    is_suspended: bool
