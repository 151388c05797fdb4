"""A stub's worker, and the loops that answer calls to it: one at a time, or many at once on an asyncio loop."""

import contextvars
import os
import sys
import threading
import types
from collections.abc import Coroutine, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from pbbackend._core import native
from pbbackend._util import gpus, user_code
from pbbackend.log import get_logger
from pbbackend.log.fields import replace_fields
from pbbackend.pool import answers, messages
from pbbackend.pool.answers import Answer, pack_answer, pack_failure
from pbbackend.pool.channel import Channel, Encoded, Frame
from pbbackend.pool.outgoing import pack
from pbbackend.pool.stub_end import StubEnd

from ._capture import Capture

if TYPE_CHECKING:
    import asyncio

_Call, _Result, _Coroutine = messages.Call, messages.Result, types.CoroutineType


class Worker:
    def __init__(self, target: str) -> None:
        self._instance = user_code.load(target)()
        self._runner: asyncio.Runner | None = None

    @property
    def runner(self) -> "asyncio.Runner":
        """All of the worker's `async` methods run on its one loop."""
        import asyncio

        self._runner = self._runner or asyncio.Runner()
        return self._runner

    def run_async(self, work: Coroutine[Any, Any, Any]) -> Any:
        return self.runner.run(work, context=contextvars.copy_context())

    def call(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        function = getattr(self._instance, method, None)
        if not callable(function):
            raise AttributeError(self._describe_missing(method))
        return function(*args, **kwargs)

    def _describe_missing(self, method: str) -> str:
        kind = type(self._instance)
        names = [name for name in dir(kind) if not name.startswith("_") and name not in ("initialize", "finalize")]
        methods = ", ".join(name for name in names if callable(getattr(kind, name, None)))
        return f"{kind.__name__} has no method {method!r}. It has {methods or 'none'}"

    def call_if_defined(self, method: str, *args: object) -> None:
        if hasattr(self._instance, method) and type(result := self.call(method, args, {})) is _Coroutine:
            self.run_async(result)

    def release(self) -> None:
        self._instance = None


class Server:
    """Each way to serve sends Ready, and returns at Stop."""

    def __init__(self, channel: Channel, end: StubEnd, worker: Worker, capture: Capture) -> None:
        self._channel = channel
        self._end = end
        self._worker = worker
        self._capture = capture
        self._pid = os.getpid()
        self._tasks: set[asyncio.Task[None]] = set()
        end.on_tell = self._on_tell

    def _on_tell(self, request: messages.Request) -> None:
        replace_fields(request.fields)
        self._worker.call(request.method, request.args, request.kwargs)

    def _after_method(self) -> None:
        if self._capture.written:
            self._capture.flush()
        if os.getpid() != self._pid:  # A child that the worker forked must not answer in its place.
            os._exit(0)
        if "torch.cuda" in sys.modules and (fault := gpus.fault()):  # Even if the worker has caught the error.
            get_logger("pbbackend.stub").error("CUDA has faulted: %s", str(fault), exc_info=sys.exception())
            os._exit(messages.CUDA_FAULT_STATUS)

    # One call at a time.

    def serve(self) -> None:
        """A signal handler that raises between calls ends the stub: no call can fail."""
        channel = self._channel
        channel.send(channel.encode(pack(messages.Ready)))
        while True:
            channel.spin()
            frame = channel.receive()
            if frame.kind is _Call or frame.kind is messages.Batch:
                try:
                    reply = self._answer(frame)
                except BaseException as error:
                    reply = channel.encode(pack_failure(error), frame.call_id)
                channel.send(reply)
                del reply  # Or an idle stub would keep its arenas open.
            elif frame.kind is messages.Stream:
                self._stream(frame)
            elif frame.kind is messages.Listen:
                self._end.link.listen()
            else:
                return
            if native.context_var.get():
                replace_fields(None)

    def _answer(self, frame: Frame) -> Encoded:
        method, args, kwargs, fields = self._channel.decode_fields(frame)
        if fields:
            replace_fields(fields)
        self._capture.follow_levels()
        batch_size = 0 if frame.kind is _Call else len(args[0])
        try:
            result = self._worker.call(method, args, kwargs)
            if type(result) is _Coroutine:
                result = self._await(frame, result)
        finally:
            self._after_method()
        reply = answers.pack_batch_result(result, batch_size) if batch_size else pack_answer(_Result, result)
        return self._channel.encode(reply, frame.call_id)

    def _await(self, frame: Frame, work: Coroutine[Any, Any, Any]) -> object:
        self._end.link.catch_up_and_listen()
        try:
            return self._end.begin_answer(frame.call_id, _Call).finish(work, self._worker.run_async)
        finally:
            self._end.answers.clear()

    def _stream(self, frame: Frame) -> None:
        try:
            method, args, kwargs, fields = self._channel.decode_fields(frame)
            self._end.link.catch_up_and_listen()
        except Exception as error:
            self._end.link.send(pack_failure(error), frame.call_id)
            return
        replace_fields(fields)
        self._capture.follow_levels()
        start = partial(self._worker.call, method, args, kwargs)
        self._end.begin_answer(frame.call_id, frame.kind).run(start, self._worker.run_async, self._after_method)
        self._end.answers.clear()

    # Many calls at once.

    def serve_concurrently(self) -> None:
        self._worker.run_async(self._serve_on_loop())

    async def _serve_on_loop(self) -> None:
        import asyncio

        loop, channel = asyncio.get_running_loop(), self._channel
        empty = contextvars.Context()
        self._end.loop_thread = threading.get_ident()
        self._end.on_call = lambda *call: loop.call_soon_threadsafe(self._start_task, *call, context=empty)
        self._end.link.listen()
        is_readable = asyncio.Event()
        loop.add_reader(channel.socket, is_readable.set)
        try:
            channel.send(channel.encode(pack(messages.Ready)))
            while (frame := channel.receive_now()) is None or frame.kind is not messages.Stop:
                await is_readable.wait()
                is_readable.clear()
        finally:
            loop.remove_reader(channel.socket)

    def _start_task(self, answer: Answer, call_id: int, request: messages.Request) -> None:
        import asyncio

        def start() -> object:
            answers.current.set(answer)
            replace_fields(request.fields)
            self._capture.follow_levels()
            return self._worker.call(request.method, request.args, request.kwargs)

        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            del self._end.answers[call_id]

        task = asyncio.create_task(answer.run_async(start, self._after_method))
        self._tasks.add(task)
        task.add_done_callback(forget)
