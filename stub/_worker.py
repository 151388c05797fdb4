"""A stub's life: set up, make the worker, answer calls, finalize."""

import atexit
import contextlib
import contextvars
import faulthandler
import gc
import logging
import os
import random
import signal
import socket
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pbbackend as pb
from pbbackend._util import user_code
from pbbackend._util.raised import Raised
from pbbackend.errors import BadType, BadValue
from pbbackend.ipc import Arena, codec
from pbbackend.log.fields import replace_fields
from pbbackend.log.routing import join_hub
from pbbackend.pool import _channel
from pbbackend.pool._stub import STACK_SIGNAL, map_receipt
from pbbackend.pool._template import THREAD_VARIABLES

from ._capture import Capture

_OURS = (f"{Path(__file__).parent}/",)

log = pb.get_logger("pbbackend.stub")


def main(name: str, fds: Sequence[int], *, hub: str) -> int:
    socket_fd, stdout, stderr, receipt_fd, requests, replies = fds
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    channel = _channel.Channel(
        socket.socket(fileno=socket_fd), incoming=Arena.from_fd(requests), outgoing=Arena.from_fd(replies)
    )
    channel.socket.setblocking(True)  # Whatever default timeout a preloaded module has set.
    receipt = map_receipt(receipt_fd)
    for fd in stdout, stderr, receipt_fd, requests, replies:
        os.close(fd)
    os.environ["PBBACKEND_STUB"] = name
    faulthandler.enable(2)
    signal.signal(STACK_SIGNAL, signal.SIG_DFL)
    faulthandler.register(STACK_SIGNAL, 2, chain=True)
    _renew_exit_functions()

    try:
        setup = channel.receive()
        join_hub(hub, worker=name)
        capture = Capture()
        _set_up_libraries(setup["threads"])
        worker = _Worker(setup["target"])
        worker.call_if_defined("initialize", setup["args"])
    except BaseException as error:
        log.error("cannot start the worker", exc_info=error)
        channel.send(_failure(error))
        return 1
    del setup
    capture.flush()
    with contextlib.suppress(_channel.Closed):
        channel.send(codec.Packed([True, None]))
        _serve(channel, receipt, worker, capture)
    try:
        worker.call_if_defined("finalize")
    except Exception:
        log.exception("finalize() raised")
    del worker
    gc.collect()  # Closes the files that it held, which `os._exit` would leave unwritten.
    atexit._run_exitfuncs()
    capture.flush()
    return 0


def _renew_exit_functions() -> None:
    """Those of the preloaded modules belong to the template, but these two clear up after whichever process ends."""
    atexit._clear()
    atexit.register(logging.shutdown)
    if "multiprocessing.util" in sys.modules:
        atexit.register(sys.modules["multiprocessing.util"]._exit_function)


def _set_up_libraries(threads: int) -> None:
    """A fork copies the template's random state into every stub."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(random.getrandbits(63))
        sys.modules["torch"].set_num_threads(threads)


class _Worker:
    def __init__(self, target: str) -> None:
        self._instance = user_code.load(target)()
        self._runner: Any = None

    def call(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        function = getattr(self._instance, method, None)
        if not callable(function):
            raise AttributeError(self._lacks(method))
        result = function(*args, **kwargs)
        if type(result) is not types.CoroutineType:
            return result
        import asyncio

        self._runner = self._runner or asyncio.Runner()
        return self._runner.run(result, context=contextvars.copy_context())

    def _lacks(self, method: str) -> str:
        kind = type(self._instance)
        names = [name for name in dir(kind) if not name.startswith("_") and name not in ("initialize", "finalize")]
        methods = ", ".join(name for name in names if callable(getattr(kind, name, None)))
        return f"{kind.__name__} has no method {method!r}. It has {methods or 'none'}"

    def call_if_defined(self, method: str, *args: object) -> None:
        if hasattr(self._instance, method):
            self.call(method, args, {})


def _failure(error: BaseException) -> codec.Packed:
    """What is raised in this file is a fault of the call, such as a wrong name or argument, and gets no place."""
    raised = Raised.of(error, ours=_OURS)
    return codec.Packed([False, raised._replace(traceback="", file="", line=0) if raised.file == __file__ else raised])


def _serve(channel: _channel.Channel, receipt: memoryview, worker: _Worker, capture: Capture) -> None:
    """Until told to stop. A signal handler that raises between calls ends the stub: there is no call to answer."""
    pid, stop = os.getpid(), channel.encode(codec.Packed(None))[0]
    while (message := _channel.receive_message(channel.socket))[0] != stop:
        receipt[0] = 1
        try:
            data, fds, reply = _answer(channel, message, worker, capture, pid)
        except BaseException as error:
            data, fds = channel.encode(reply := _failure(error))
        _channel.send_message(channel.socket, data, fds)
        del reply  # Not before, because it keeps its arenas' descriptors open.
        replace_fields(None)


def _answer(
    channel: _channel.Channel, message: _channel.Message, worker: _Worker, capture: Capture, pid: int
) -> tuple[bytes, Sequence[int], codec.Packed]:
    method, args, kwargs, fields = channel.decode(message)
    if fields:
        replace_fields(fields)
    capture.follow_levels()
    try:
        result = worker.call(method, args, kwargs)
    finally:
        capture.flush()
        if os.getpid() != pid:  # A child that the worker forked must not answer in its place.
            os._exit(0)
    try:
        reply = codec.Packed([True, result])
        return *channel.encode(reply), reply
    except (BadType, BadValue) as error:
        raise type(error)(f"its result: {error}") from None
