"""Answers the calls that stubs make to the object given as `parent`."""

import contextvars
import inspect
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from pbbackend._util.deadline import Deadline
from pbbackend.errors import BadType
from pbbackend.log import Logger
from pbbackend.log.fields import replace_fields
from pbbackend.pool import answers, messages
from pbbackend.pool._job_threads import JobThreads
from pbbackend.pool._loop_queue import LoopQueue
from pbbackend.pool._stub import Stub
from pbbackend.pool.answers import Answer, Work, pack_failure
from pbbackend.pool.channel import Frame
from pbbackend.pool.outgoing import pack_value

if TYPE_CHECKING:
    import asyncio

Methods = Mapping[str, Callable[..., Any]]

caller: contextvars.ContextVar[Stub | None] = contextvars.ContextVar("pbbackend.caller", default=None)


def public_methods(parent: object) -> Methods:
    """All that a stub can make the parent run. A name from a stub is only ever looked up in this table."""
    if parent is None:
        return {}
    if isinstance(parent, Mapping):
        methods = dict(parent)
    else:
        names = [name for name in dir(parent) if not name.startswith("_")]
        routines = [name for name in names if _is_method(inspect.getattr_static(parent, name, None))]
        methods = {name: getattr(parent, name) for name in routines}
    if inspect.ismodule(parent) or inspect.isclass(parent) or not methods or not all(map(callable, methods.values())):
        raise BadType(f"parent must be an object with public methods, or a dict of functions by name, not {parent!r}")
    return methods


def _is_method(member: object) -> bool:
    return isinstance(member, classmethod) or (callable(member) and not inspect.isclass(member))


class ParentMethods:
    """An `async def` method runs on an event loop: the host's, or else one of its own. Others get a thread each."""

    def __init__(self, methods: Methods, log: Logger) -> None:
        self.queue: LoopQueue | None = None
        self._methods = methods
        self.async_names = {name for name, method in methods.items() if _is_async(method)}
        self._log = log
        self._threads = JobThreads("pbbackend-parent")
        self._own_loop: tuple[LoopQueue, asyncio.Future[None], threading.Thread] | None = None
        self._lock = threading.Lock()

    def on_frame(self, stub: Stub, frame: Frame) -> None:
        """On the thread that reads the stub's link."""
        call_id = frame.call_id
        try:
            message = stub.link.channel.decode(frame)
            if isinstance(message, messages.Sync):
                self._loop_queue().put(stub.link.post, pack_value(messages.Result, None), call_id)
            elif isinstance(message, messages.Request):
                self._begin(stub, call_id, message)
            elif (answer := stub.answers.get(call_id)) is not None:
                if isinstance(message, messages.Taken):
                    answer.add_room(message.weight)
                elif isinstance(message, messages.MadeFor):
                    answer.made_for = int(message.call_id)
                else:
                    answer.cancel()
        except Exception as error:
            if call_id:
                stub.answers.pop(call_id, None)
                stub.link.post(pack_failure(error), call_id)
            else:
                self._log.error("a message from %s was dropped: %s", stub.name, error)

    def _begin(self, stub: Stub, call_id: int, request: messages.Request) -> None:
        method, args, kwargs, fields = request
        if method not in self._methods:
            if not self._methods:
                raise AttributeError(f"there is nothing to call {method!r} on: give the StubPool a `parent`")
            raise AttributeError(f"the parent has no method {method!r}. It has {', '.join(self._methods)}")
        work = partial(self._methods[method], *args, **kwargs)
        context = contextvars.Context()
        context.run(caller.set, stub)
        if fields:
            context.run(replace_fields, fields)
        if type(request) is messages.Tell:
            if method in self.async_names:
                raise BadType(f"tell() needs a plain method, but {method}() is async")
            self._loop_queue().put(context.run, self._run_told, stub, method, work)
            return
        answer = stub.answers[call_id] = Answer(stub.link, call_id, type(request))
        context.run(answers.current.set, answer)
        forget = partial(stub.answers.pop, call_id, None)
        if method in self.async_names:
            queue = self._loop_queue()
            queue.put(lambda: queue.start_task(answer.run_async(work, forget), context))
        else:
            self._threads.run(partial(context.run, answer.run, work, self._run_on_loop, forget))

    def _run_told(self, stub: Stub, method: str, work: Work) -> None:
        try:
            work()
        except Exception:
            self._log.exception("%s(), which %s told the parent to run, raised", method, stub.name)

    def _run_on_loop(self, work: Any) -> object:
        """For a plain method that has returned a coroutine, as a lambda or a decorator may."""
        import asyncio

        return asyncio.run_coroutine_threadsafe(work, self._loop_queue().loop).result()

    def _loop_queue(self) -> LoopQueue:
        if (queue := self.queue) is not None and not queue.loop.is_closed():
            return queue
        import asyncio

        with self._lock:
            if self._own_loop is None:
                runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
                stop = runner.get_loop().create_future()
                thread = threading.Thread(target=_run_until, args=(runner, stop), name="pbbackend-parent", daemon=True)
                thread.start()
                self._own_loop = LoopQueue(runner.get_loop()), stop, thread
            return self._own_loop[0]

    def close(self, deadline: Deadline) -> None:
        """For when every stub has gone."""
        self._threads.close(deadline)
        with self._lock:
            own_loop, self._own_loop = self._own_loop, None
        if own_loop is not None:
            queue, stop, thread = own_loop
            queue.put(stop.set_result, None)
            if thread is not threading.current_thread():
                deadline.join(thread)


def _is_async(method: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)


def _run_until(runner: "asyncio.Runner", stop: "asyncio.Future[None]") -> None:
    with runner:
        runner.get_loop().run_until_complete(stop)
