"""For a worker: calls to the object that its pool was given as `parent`. Any thread of a stub may make them.

What the parent's method raises arrives as StubError. After `timeout_s` the method is cancelled, and StubTimeout raised.
"""

from threading import get_ident
from typing import Any

from pbbackend.errors import Error
from pbbackend.pool import answers, messages, stub_end
from pbbackend.pool._streams import AsyncStream, Stream

__all__ = ["acall", "astream", "call", "listen", "stream", "tell"]


def call(method: str, /, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> Any:
    """Blocks until the parent's method has returned, and returns a copy of its result."""
    end = _this_stub()
    kind = messages.CallOnLoop if end.loop_thread == get_ident() and timeout_s is None else messages.Call
    return next(Stream(end.ask(kind, method, args, kwargs, timeout_s)))


async def acall(method: str, /, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> Any:
    """Like `call`. Cancelling the task cancels the parent's method."""
    return await anext(AsyncStream(_this_stub().ask(messages.Call, method, args, kwargs, timeout_s)))


def stream(method: str, /, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> Stream:
    """Starts a generator in the parent. `timeout_s` limits the wait for each part."""
    return Stream(_this_stub().ask(messages.Stream, method, args, kwargs, timeout_s))


def astream(method: str, /, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> AsyncStream:
    return AsyncStream(_this_stub().ask(messages.Stream, method, args, kwargs, timeout_s))


def tell(method: str, /, *args: Any, **kwargs: Any) -> None:
    """Has a plain method called on the parent's event loop, in the order told, and waits only if that is far behind."""
    _this_stub().tell(method, args, kwargs)


def listen() -> None:
    """Starts the thread that hears the parent during a call. Otherwise it starts when it is first needed."""
    _this_stub().link.listen()


def is_cancelled() -> bool:
    """Whether the caller of the running method has stopped waiting for it. False outside a call."""
    if (answer := answers.current.get()) is not None:
        return answer.is_cancelled
    return stub_end.this_stub is not None and stub_end.this_stub.is_last_call_cancelled()


def _this_stub() -> stub_end.StubEnd:
    if stub_end.this_stub is None:
        raise Error("only a stub has a parent to call: this process is not one, or was forked from one")
    return stub_end.this_stub
