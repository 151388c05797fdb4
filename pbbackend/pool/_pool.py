"""StubPool: the public class, which checks its options and leaves the work to a Dispatcher."""

import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar

from pbbackend._util import short_names
from pbbackend._util.deadline import Deadline
from pbbackend._util.machine import usable_cpus
from pbbackend.errors import BadType, HubError, PoolClosed, StubDied
from pbbackend.log import Flushed, LogHub
from pbbackend.log.routing import current_hub, start_private_hub
from pbbackend.pool import _metrics
from pbbackend.pool._asyncio_calls import LoopCall
from pbbackend.pool._batches import Item
from pbbackend.pool._call import BlockingCall
from pbbackend.pool._dispatcher import Dispatcher
from pbbackend.pool._future import FutureCall, cancel_anyway, wait_for
from pbbackend.pool._health import Health, StubHealth
from pbbackend.pool._loop_queue import LoopQueue
from pbbackend.pool._on_a_thread import await_on_a_thread
from pbbackend.pool._options import checked_count, refuse_patched_modules, stub_settings
from pbbackend.pool._parent_methods import public_methods
from pbbackend.pool._slot import Slot, pool_title, stub_names
from pbbackend.pool._stream_call import StreamCall
from pbbackend.pool._streams import AsyncStream, Stream
from pbbackend.pool._wakeup import set_outcome
from pbbackend.pool._watcher import Listener

_Reader = TypeVar("_Reader", Stream, AsyncStream)


class StubPool:
    """Runs one instance of a class in each of several processes, and calls its methods on whichever is free.

    `worker` is "file.py:Class" or "package.module:Class". The class may have `initialize(args)` and `finalize()`.
    Stubs log to `hub`; by default, to wherever this process logs. They are forked from a clean process that has
    imported `preload` (by default numpy and torch, if this process has), use `threads` threads each for torch, and
    have `env` added to their environment. A stub that dies is replaced, up to `max_restarts` times in a row. Calls
    get a stub in the order that they were made; while `max_queue` of them wait, another raises PoolFull. A stub
    that takes more than `start_timeout_s` to import and initialize its worker is killed. With `name="ranker"`, the
    stubs are ranker-0, ranker-1 and so on. A stub runs up to `concurrency` calls of `async` methods at once. Workers
    can call the public methods of `parent`, through `pb.parent`.

    Any thread may use it. `async with` starts and closes it without blocking the event loop.
    """

    def __init__(
        self,
        worker: str,
        *,
        name: str | None = None,
        stubs: int | None = None,
        hub: LogHub | None = None,
        args: object = None,
        threads: int | None = None,
        preload: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        max_restarts: int = 5,
        max_queue: int | None = 10_000,
        start_timeout_s: float | None = 1800.0,
        concurrency: int = 1,
        parent: object = None,
        max_batch: int = 32,
        max_wait_s: float = 0.002,
    ) -> None:
        self.name = None if name is None else short_names.checked(name)
        self._title = pool_title(self.name)
        self._stubs = checked_count("stubs", usable_cpus() if stubs is None else stubs, least=1)
        self._max_restarts = checked_count("max_restarts", max_restarts, least=0)
        self._max_queue = None if max_queue is None else checked_count("max_queue", max_queue, least=0)
        self._concurrency = checked_count("concurrency", concurrency, least=1)
        self._parent = public_methods(parent)
        self._listener: Listener | None = None
        self._settings = stub_settings(
            worker,
            args=args,
            threads=threads,
            preload=preload,
            env=env,
            start_timeout_s=start_timeout_s,
            concurrency=concurrency,
            max_batch=max_batch,
            max_wait_s=max_wait_s,
        )
        if hub is not None and not isinstance(hub, LogHub):
            raise BadType(f"hub must be a LogHub or None, not {hub!r}")
        self._hub = hub
        self._dispatcher: Dispatcher | None = None
        self._lock = threading.RLock()

    def start(self) -> Self:
        """Returns once every stub has initialized. If one cannot, raises StubDied and leaves nothing running."""
        try:
            self._launch().wait_until_started()
        except BaseException:
            self._close_at_once()
            raise
        return self

    def _launch(self) -> Dispatcher:
        """The half of `start` that does not wait."""
        with self._lock:
            dispatcher = self._dispatcher
            if dispatcher is not None and dispatcher.table.is_open and dispatcher.pid == os.getpid():
                return dispatcher
            refuse_patched_modules()
            if self._hub is not None and not self._hub.is_open:
                raise HubError(f"the hub of {self._title} is not open: start it first")
            shared = self._hub or current_hub()
            hub = shared or start_private_hub()
            try:
                slots = [Slot(name, self._max_restarts) for name in stub_names(self.name, self._stubs)]
                self._dispatcher = Dispatcher(
                    self.name,
                    slots,
                    self._settings,
                    hub,
                    owns_hub=shared is None,
                    parent=self._parent,
                    listener=self._listener,
                )
            except BaseException:
                if shared is None:
                    hub.close()
                raise
            return self._dispatcher

    def _wait_until_started(self, dispatcher: Dispatcher) -> None:
        try:
            dispatcher.wait_until_started()
        except BaseException:
            dispatcher.close_at_once()
            raise

    def _running_dispatcher(self) -> Dispatcher:
        dispatcher = self._dispatcher
        if dispatcher is None:
            raise PoolClosed(f"{self._title} has not been started: use `with`, or call start()")
        if dispatcher.pid != os.getpid():
            raise PoolClosed(
                f"{self._title} belongs to process {dispatcher.pid}: start a pool after forking, not before"
            )
        return dispatcher

    def call(self, method: str, /, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> Any:
        """Waits for a free stub, calls the method there, and returns a copy of the result.

        Raises StubError if the method raised, and StubDied if the stub did not survive it. After `timeout_s`, which
        includes the wait for a stub, raises StubTimeout. A stub that spends all of `timeout_s` on the call is replaced.
        """
        dispatcher = self._running_dispatcher()
        if self._parent:
            dispatcher.table.refuse_to_block_parent_loop("call()", "acall()")
        if self._concurrency > 1:
            return wait_for(dispatcher.submit(FutureCall(method, args, kwargs, timeout_s), max_queue=self._max_queue))
        return dispatcher.call(BlockingCall(method, args, kwargs, timeout_s), self._max_queue)

    def submit(self, method: str, /, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> Future[Any]:
        """Like `call`, but returns at once. Arrays and tensors are read when the call starts: leave them unchanged.

        PoolFull and PoolClosed are raised here. The future can be cancelled until a stub takes the call.
        """
        call = FutureCall(method, args, kwargs, timeout_s)
        call.is_awaited = False
        return self._running_dispatcher().submit(call, max_queue=self._max_queue)

    async def acall(self, method: str, /, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> Any:
        """Like `submit`, and awaits the result.

        Cancelling returns at once and never costs a stub. A call that is waiting is withdrawn. In one that has
        started, `pb.is_cancelled()` turns true and an `async` method gets CancelledError.
        """
        return await self._await_call(LoopCall(method, args, kwargs, timeout_s), self._max_queue)

    async def _await_call(self, call: LoopCall, max_queue: int | None) -> Any:
        import asyncio

        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._running_dispatcher().begin_on_loop(call, loop, partial(set_outcome, future), max_queue)
        try:
            return await future
        except asyncio.CancelledError:
            call.cancel()
            raise
        finally:
            del future  # An error's traceback refers to this frame.

    def cancel(self, future: Future[Any]) -> bool:
        """Cancels a call from `submit` as a cancelled `acall` is, even if it has started. False if it has ended."""
        return cancel_anyway(future)

    def stream(self, method: str, /, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> Stream:
        """Starts a generator in a stub, and returns an iterator over copies of what it yields.

        The generator runs at most 32 parts ahead of the reader. `timeout_s` limits the wait for each part. Closing or
        dropping the iterator closes the generator. PoolFull and PoolClosed are raised here.
        """
        return self._stream(Stream, method, args, kwargs, timeout_s)

    def astream(self, method: str, /, *args: Any, timeout_s: float | None = None, **kwargs: Any) -> AsyncStream:
        """Like `stream`, for `async for`."""
        return self._stream(AsyncStream, method, args, kwargs, timeout_s)

    def _stream(
        self, kind: type[_Reader], method: str, args: Sequence[object], kwargs: dict[str, Any], timeout_s: float | None
    ) -> _Reader:
        dispatcher = self._running_dispatcher()
        call = StreamCall(method, args, kwargs, timeout_s, dispatcher.table, dispatcher.exchange)
        reader = kind(call)  # First, so that its finalizer cancels the call after Ctrl-C.
        try:
            dispatcher.begin(call, self._max_queue, sends_here=False)
        except Exception:
            call.finish()
            raise
        return reader

    def call_batched(self, method: str, item: Any, /, *, timeout_s: float | None = None) -> Any:
        """Like `call`, but the method gets a list of up to `max_batch` callers' items, and returns a result for each.

        An item waits up to `max_wait_s` for others, and longer only while no stub is free. An exception that the method
        returns in an item's place fails only that call.
        """
        dispatcher, call = self._running_dispatcher(), Item(method, item, timeout_s)
        dispatcher.table.refuse_to_block_parent_loop("call_batched()", "acall_batched()")
        with dispatcher.batches.holding(call, self._max_queue):
            call.wakeup.wait(call.is_done)
        return call.outcome()

    async def acall_batched(self, method: str, item: Any, /, *, timeout_s: float | None = None) -> Any:
        """Like `call_batched`. A running batch is cancelled once all of its calls are."""
        call = Item(method, item, timeout_s)
        with self._running_dispatcher().batches.holding(call, self._max_queue):
            await call.wakeup.wait_async(call.is_done)
        return call.outcome()

    def resize(self, stubs: int, *, wait: bool = True) -> None:
        """Starts or retires stubs, and replaces those that were given up. A retired stub first finishes its calls.

        With `wait`, it returns once every stub has initialized. If one cannot, it raises StubDied, and the pool
        goes back to the size that it had.
        """
        dispatcher, before = self._running_dispatcher(), self._stubs
        if wait:
            dispatcher.table.refuse_to_block_parent_loop("resize()", "wait=False")
        dispatcher.resize(checked_count("stubs", stubs, least=1), self._max_restarts)
        self._stubs = stubs
        if wait:
            try:
                dispatcher.wait_until_started()
            except StubDied:
                if before < stubs:
                    self.resize(before, wait=False)
                raise

    def health(self) -> Health:
        """What the pool knows now. It asks no stub, so it returns at once."""
        dispatcher = self._dispatcher
        if dispatcher is not None and dispatcher.pid == os.getpid():
            return dispatcher.health()
        stubs = tuple(StubHealth(name, "stopped", None, 0.0, 0, None) for name in stub_names(self.name, self._stubs))
        return Health(stubs, queued=0, is_open=False)

    def metrics(self) -> _metrics.Metrics:
        """Counts and times of the calls since the last start. It asks no stub, and still answers after `close`."""
        dispatcher = self._dispatcher
        if dispatcher is not None and dispatcher.pid == os.getpid():
            return dispatcher.metrics()
        return _metrics.snapshot(self.name, {})

    def flush(self, *, timeout_s: float | None = 30.0) -> Flushed:
        """Waits until every sink, and the host's `logging`, has all that the stubs have logged or printed so far.

        It does not wait for calls. The result is true if nothing is missing, as that of `LogHub.flush` is.
        """
        return self._running_dispatcher().flush(Deadline(timeout_s))

    def close(self, *, timeout_s: float | None = 30.0) -> None:
        """Refuses new calls, finishes those already made, and lets the stubs finalize. `timeout_s` ends all of that.

        It may be called again, and does nothing in a forked child.
        """
        if self._dispatcher is not None:
            self._dispatcher.close(Deadline(timeout_s), drain=True)

    def _close_at_once(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.close_at_once()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._close_at_once()

    async def __aenter__(self) -> Self:
        import asyncio

        is_wanted = True
        if self._listener is None or self._listener.queue.loop.is_closed():
            self._listener = Listener(LoopQueue(asyncio.get_running_loop()), None, None)

        def start() -> None:
            dispatcher = self._launch()
            if is_wanted:
                self._wait_until_started(dispatcher)
            else:
                dispatcher.close_at_once()

        def cancel_start() -> None:
            nonlocal is_wanted
            is_wanted = False
            self._close_at_once()

        await await_on_a_thread(start, interrupt=cancel_start)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await await_on_a_thread(lambda: self.__exit__(kind), interrupt=self._close_at_once)
