"""A stub's main function: it sets up, makes the worker, answers calls and finalizes."""

import contextlib
import contextvars
import faulthandler
import gc
import os
import random
import signal
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pbbackend as pb
from pbbackend._core import native
from pbbackend._util import user_code
from pbbackend._util.raised import Raised, is_a_shortage
from pbbackend.errors import BadType, BadValue
from pbbackend.log.fields import replace_fields
from pbbackend.log.routing import join_hub
from pbbackend.pool import messages
from pbbackend.pool.channel import Channel, Closed, Encoded, Frame
from pbbackend.pool.outgoing import PLAIN_TYPES, Outgoing, pack, pack_likely_plain

from . import _exit_functions
from ._capture import Capture

_OURS = (f"{Path(__file__).parent}/",)

log = pb.get_logger("pbbackend.stub")


def main(name: str, fds: Sequence[int], *, hub: str) -> int:
    stdout, stderr, *channel_fds = fds
    for fd, standard_fd in (stdout, 1), (stderr, 2):
        os.dup2(fd, standard_fd)
        os.close(fd)
    channel = Channel.attach(channel_fds)
    os.environ[messages.STUB_VARIABLE] = name
    faulthandler.enable(2)
    signal.signal(messages.STACK_SIGNAL, signal.SIG_DFL)
    faulthandler.register(messages.STACK_SIGNAL, 2, chain=True)
    _exit_functions.drop_inherited()

    try:
        setup = channel.decode(channel.receive())
        assert isinstance(setup, messages.Setup)
        join_hub(hub, worker=name)
        capture = Capture()
        _set_up_libraries(setup)
        worker = _Worker(setup.target)
        worker.call_if_defined("initialize", setup.args)
    except BaseException as error:
        is_shortage = is_a_shortage(error)
        if not is_shortage:  # The pool logs a shortage once, however often it tries.
            log.error("cannot start the worker", exc_info=error)
        channel.send(channel.encode(_failure(error)))
        return messages.SHORTAGE_STATUS if is_shortage else 1
    del setup
    capture.flush()
    with contextlib.suppress(Closed):
        channel.send(channel.encode(pack(messages.Ready)))
        _serve(channel, worker, capture)
    try:
        worker.call_if_defined("finalize")
    except Exception:
        log.exception("finalize() raised")
    del worker
    gc.collect()  # Closes the files that it held, which `os._exit` would leave unwritten.
    _exit_functions.run()
    capture.flush()
    return 0


def _set_up_libraries(setup: messages.Setup) -> None:
    """Sets their threads, and seeds them: a fork gives every stub the fork server's random state."""
    os.environ.update(setup.thread_variables)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(random.getrandbits(63))
        if setup.torch_threads is not None:
            sys.modules["torch"].set_num_threads(setup.torch_threads)


class _Worker:
    def __init__(self, target: str) -> None:
        self._instance = user_code.load(target)()
        self._runner: Any = None

    def call(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        function = getattr(self._instance, method, None)
        if not callable(function):
            raise AttributeError(self._describe_missing(method))
        result = function(*args, **kwargs)
        if type(result) is not types.CoroutineType:
            return result
        import asyncio

        self._runner = self._runner or asyncio.Runner()
        return self._runner.run(result, context=contextvars.copy_context())

    def _describe_missing(self, method: str) -> str:
        kind = type(self._instance)
        names = [name for name in dir(kind) if not name.startswith("_") and name not in ("initialize", "finalize")]
        methods = ", ".join(name for name in names if callable(getattr(kind, name, None)))
        return f"{kind.__name__} has no method {method!r}. It has {methods or 'none'}"

    def call_if_defined(self, method: str, *args: object) -> None:
        if hasattr(self._instance, method):
            self.call(method, args, {})


def _failure(error: BaseException) -> Outgoing:
    """What is raised in this file is a fault of the call, such as a wrong name or argument, so it names no line."""
    raised = Raised.of(error, ours=_OURS)
    if raised.file == __file__:
        raised = Raised(raised.type_name, raised.text, traceback="", file="", line=0)
    return pack(messages.Failure, raised)


def _serve(channel: Channel, worker: _Worker, capture: Capture) -> None:
    """Answers each Call, until Stop. A signal handler that raises between calls ends the stub: no call can fail."""
    pid = os.getpid()
    while (frame := channel.receive()).kind is not messages.Stop:
        try:
            reply = _answer(channel, frame, worker, capture, pid)
        except BaseException as error:
            reply = channel.encode(_failure(error), frame.call_id)
        channel.send(reply)
        del reply  # Or an idle stub would keep its arenas open.
        if native.context_var.get():
            replace_fields(None)


def _answer(channel: Channel, frame: Frame, worker: _Worker, capture: Capture, pid: int) -> Encoded:
    method, args, kwargs, fields = channel.decode_fields(frame)
    if fields:
        replace_fields(fields)
    capture.follow_levels()
    try:
        result = worker.call(method, args, kwargs)
    finally:
        if capture.written:
            capture.flush()
        if os.getpid() != pid:  # A child that the worker forked must not answer in its place.
            os._exit(0)
    pack_result = pack_likely_plain if type(result) in PLAIN_TYPES else pack
    try:
        return channel.encode(pack_result(messages.Result, result), frame.call_id)
    except (BadType, BadValue) as error:
        raise type(error)(f"its result: {error}") from None
