"""Answers a call from the other process, in a stub or in the parent: runs the method, and sends what it gives."""

import contextlib
import contextvars
import threading
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pbbackend._util.raised import Raised
from pbbackend.errors import BadType, BadValue
from pbbackend.pool import messages
from pbbackend.pool._streams import WINDOW, weight_of
from pbbackend.pool._waiters import this_identity
from pbbackend.pool._wakeup import Wakeup, set_outcome
from pbbackend.pool.link import Link
from pbbackend.pool.outgoing import Outgoing, pack, pack_apart, pack_value

if TYPE_CHECKING:
    import asyncio

Work = Callable[[], Any]  # The method, with its arguments.
RunAsync = Callable[[Coroutine[Any, Any, Any]], Any]

our_folders = [f"{Path(__file__).parent}/"]  # Their frames are left off tracebacks. A stub adds its own.
current: contextvars.ContextVar["Answer | None"] = contextvars.ContextVar("pbbackend.answer", default=None)
_END = object()


def pack_failure(error: BaseException) -> Outgoing:
    return pack(messages.Failure, describe(error))


def describe(error: BaseException) -> Raised:
    """What our own code raises is a fault of the call, such as a wrong name or argument, so it names no line."""
    raised = Raised.of(error, ours=tuple(our_folders))
    if raised.file.startswith(tuple(our_folders)):
        return Raised(raised.type_name, raised.text, traceback="", file="", line=0)
    return raised


def pack_answer(kind: Callable[[object], messages.Message], value: object) -> Outgoing:
    """A Result or a Part."""
    try:
        return pack_value(kind, value)
    except (BadType, BadValue) as error:
        if isinstance(value, types.GeneratorType | types.AsyncGeneratorType):
            raise BadType("it is a generator: read it with stream() or astream()") from None
        raise type(error)(f"{'its result' if kind is messages.Result else 'a part'}: {error}") from None


def pack_batch_result(results: Any, count: int) -> Outgoing:
    """What answers a Batch. An exception in an item's place fails only that item."""
    if isinstance(results, str | bytes | dict | set) or not hasattr(results, "__len__"):
        raise BadType(f"it must return a list with a result for each item, not a {type(results).__name__}")
    if len(results) != count:
        raise BadValue(f"it returned {len(results)} results for a batch of {count}")
    values = list(results)
    failures = {index: describe(value) for index, value in enumerate(values) if isinstance(value, BaseException)}
    values = [None if index in failures else value for index, value in enumerate(values)]
    return pack_apart(lambda values: pack_answer(messages.Result, [values, failures]), values)


class Answer:
    """The state of one call. The link's reader calls `cancel` and `add_room`, and one thread or task does the rest."""

    def __init__(self, link: Link, call_id: int, kind: type[messages.Message], batch_size: int = 0) -> None:
        self.is_cancelled = False
        self.has_begun = False  # On an event loop.
        self.made_for = 0  # In the parent: the id of the call that waits for this one in the stub, if that is known.
        self._link = link
        self.id = call_id
        self._kind = kind
        self._batch_size = batch_size
        self._allowed = WINDOW  # Only the link's reader changes it.
        self._sent = 0
        self._wakeup = Wakeup()
        self._task: asyncio.Task[Any] | None = None
        self._thread = 0

    @property
    def blocks_loop(self) -> bool:
        """In the parent: whether no other call of the stub can go on before it ends."""
        return self._kind is messages.CallOnLoop

    def runs_here(self) -> bool:
        """False in a task or a thread that the method has started, for which it need not be waiting."""
        return this_identity() == (self._thread if self._task is None else id(self._task))

    def cancel(self) -> None:
        if self.is_cancelled:  # A second CancelledError would cut the method's clean-up short.
            return
        self.is_cancelled = True
        self._wakeup.notify()
        if (task := self._task) is not None:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                task.get_loop().call_soon_threadsafe(self._cancel_task)

    def _cancel_task(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def add_room(self, weight: int) -> None:
        self._allowed += weight
        self._wakeup.notify()

    def _may_go_on(self) -> bool:
        return self._sent < self._allowed or self.is_cancelled

    # On a thread.

    def run(self, work: Work, run_async: RunAsync, before_sending: Callable[[], object]) -> None:
        self._thread = threading.get_ident()
        try:
            try:
                result = None if self.is_cancelled else self.finish(work(), run_async)
            finally:
                before_sending()
            self._link.send(self._pack_result(result), self.id)
        except BaseException as error:
            self._link.send(pack_failure(error), self.id)

    def finish(self, returned: Any, run_async: RunAsync) -> object:
        """Takes what the method returned to its end, and gives its result."""
        is_stream = self._kind is messages.Stream
        if type(returned) is types.CoroutineType or (is_stream and isinstance(returned, AsyncIterator)):
            return run_async(self._finish_async(returned))
        if not is_stream:
            return returned
        try:
            parts = _iterator(returned)
            while self._wakeup.wait(self._may_go_on) and not self.is_cancelled:
                if (part := next(parts, _END)) is _END:
                    break
                self._link.send(self._pack_part(part), self.id)
        finally:
            if isinstance(returned, types.GeneratorType):
                returned.close()
        return None

    def _pack_result(self, result: object) -> Outgoing:
        if self._kind is messages.Batch and not self.is_cancelled:
            return pack_batch_result(result, self._batch_size)
        return pack_answer(messages.Result, result)

    def _pack_part(self, part: object) -> Outgoing:
        message = pack_answer(messages.Part, part)
        self._sent += weight_of(message.fits_frame)
        return message

    # On an event loop.

    async def run_async(self, work: Work, before_sending: Callable[[], object]) -> None:
        self.has_begun = True  # First, so that whoever has cancelled it and finds this false knows that it never runs.
        try:
            try:
                result = None if self.is_cancelled else await self._finish_async(work())
            finally:
                before_sending()
            await self._send_async(self._pack_result(result))
        except BaseException as error:
            self._link.post(pack_failure(error), self.id)

    async def _finish_async(self, returned: Any) -> object:
        import asyncio

        self._task = asyncio.current_task()
        try:
            if type(returned) is types.CoroutineType:
                if self.is_cancelled:
                    returned.close()
                    raise asyncio.CancelledError
                returned = await returned
            if self._kind is not messages.Stream:
                return returned
            await self._stream_async(returned if isinstance(returned, AsyncIterator) else _iterator(returned))
            return None
        finally:
            self._task = None
            if isinstance(returned, types.AsyncGeneratorType):
                await returned.aclose()
            elif isinstance(returned, types.GeneratorType):
                returned.close()

    async def _stream_async(self, parts: AsyncIterator[object] | Iterator[object]) -> None:
        import asyncio

        while await self._wakeup.wait_async(self._may_go_on) and not self.is_cancelled:
            part = await anext(parts, _END) if isinstance(parts, AsyncIterator) else next(parts, _END)
            if part is _END:
                return
            await self._send_async(self._pack_part(part))
            await asyncio.sleep(0)  # A generator that never waits must not keep the other calls from running.

    async def _send_async(self, message: Outgoing) -> None:
        """Copies its arrays before any other task can change them, and returns once it is sent."""
        import asyncio

        loop = asyncio.get_running_loop()
        sent = loop.create_future()
        if not self._link.post_copy(message, self.id, partial(_report_sent, sent)):
            await sent


def _report_sent(sent: "asyncio.Future[object]", error: Exception | None) -> None:
    with contextlib.suppress(RuntimeError):  # Its loop has closed.
        sent.get_loop().call_soon_threadsafe(set_outcome, sent, None, error)


def _iterator(returned: object) -> Iterator[object]:
    if not isinstance(returned, Iterator):
        raise BadType(f"it returned a {type(returned).__name__}, but a stream needs a generator: use `yield`")
    return returned
