"""The reading end of a stream, in the parent or in a stub."""

from collections import deque
from typing import Any, Self

from pbbackend.pool._wakeup import Wakeup

WINDOW = 32  # The weight of the parts that a generator may be ahead of its reader.
_LARGE_WEIGHT = 8
_END = object()


def weight_of(fits_frame: bool) -> int:
    return 1 if fits_frame else _LARGE_WEIGHT


class Inbox:
    """The parts that have arrived and are unread. One thread fills it, and a subclass speaks to the other end."""

    def __init__(self, wait_s: float | None = None) -> None:
        self.wait_s = wait_s  # For a subclass that leaves the timing to the reader.
        self.wakeup = Wakeup()
        self.is_ended = False
        self._is_closed = False
        self._needs_cancel = True  # Until `end`. So a `close` that Ctrl-C has cut short can be repeated.
        self._parts: deque[tuple[object, int]] = deque()
        self._error: BaseException | None = None
        self.unreported = 0  # The weight that has been taken since the last `report_taken`.

    def report_taken(self, weight: int) -> None:
        raise NotImplementedError

    def cancel(self, *, in_finalizer: bool) -> None:
        """A finalizer can run on any thread, under any lock."""
        raise NotImplementedError

    def timeout_error(self) -> Exception:
        raise NotImplementedError

    def before_waiting(self) -> None:
        """Its reader asks for a part."""

    def before_blocking(self) -> None:
        """The same, from a reader that blocks its thread."""
        self.before_waiting()

    def put(self, part: object, weight: int) -> None:
        if not self.is_ended:
            self._parts.append((part, weight))
            self.wakeup.notify()

    def end(self, error: BaseException | None) -> None:
        """The reader gets the error after the parts that came before it."""
        self._needs_cancel = False
        if not self.is_ended:
            self._error, self.is_ended = error, True
            self.wakeup.notify()

    def close(self, *, in_finalizer: bool = False) -> None:
        self._is_closed = self.is_ended = True
        self._parts.clear()
        if self._needs_cancel:
            self.cancel(in_finalizer=in_finalizer)
            self.wakeup.notify()

    def is_ready(self) -> bool:
        return self.is_ended or bool(self._parts)

    def take(self) -> object:
        """Once it is ready: the next part, or _END."""
        if self._is_closed:
            return _END
        try:
            part, weight = self._parts.popleft()
        except IndexError:
            if not self.is_ended:
                raise RuntimeError("a stream can have only one reader at a time") from None
        else:
            self.unreported += weight
            if self.unreported >= WINDOW // 2 and not self.is_ended:
                weight, self.unreported = self.unreported, 0
                self.report_taken(weight)
            return part
        if self._error is None:
            return _END
        try:
            raise self._error
        finally:
            self._error = None


class _Reader:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox

    def close(self) -> None:
        """Cancels the generator, and drops the unread parts. It returns at once, and any thread may call it."""
        self._inbox.close()

    cancel = close

    def __del__(self) -> None:
        if hasattr(self, "_inbox"):  # Or Ctrl-C came in `__init__`.
            self._inbox.close(in_finalizer=True)


class Stream(_Reader):
    """An iterator over what a generator yields in another process. Closing or dropping it cancels the generator."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        inbox = self._inbox
        try:
            inbox.before_blocking()
            if not inbox.wakeup.wait(inbox.is_ready, inbox.wait_s):
                raise inbox.timeout_error()
            part = inbox.take()
        except BaseException:
            inbox.close()
            raise
        if part is _END:
            raise StopIteration
        return part

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Reader):
    """Like a Stream, for `async for`. Cancelling the task that waits in it also cancels the generator."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        inbox = self._inbox
        try:
            inbox.before_waiting()
            if not inbox.is_ready():
                if not await inbox.wakeup.wait_async(inbox.is_ready, inbox.wait_s):
                    raise inbox.timeout_error()
            elif not inbox.unreported:  # Or a quick generator would keep every other task from running.
                import asyncio

                await asyncio.sleep(0)
            part = inbox.take()
        except BaseException:
            inbox.close()
            raise
        if part is _END:
            raise StopAsyncIteration
        return part

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
