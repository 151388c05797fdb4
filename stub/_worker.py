"""A stub's main function: it sets up, makes the worker, answers calls and finalizes."""

import contextlib
import faulthandler
import gc
import os
import random
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import pbbackend as pb
from pbbackend._util.raised import is_a_shortage
from pbbackend.log.routing import join_hub
from pbbackend.pool import answers, messages
from pbbackend.pool.channel import Channel
from pbbackend.pool.sockets import Closed
from pbbackend.pool.stub_end import StubEnd

from . import _exit_functions
from ._capture import Capture
from ._serving import Server, Worker

answers.our_folders.append(f"{Path(__file__).parent}/")

log = pb.get_logger("pbbackend.stub")


def main(name: str, fds: Sequence[int], *, hub: str) -> int:
    stdout, stderr, link_socket, link_page, *channel_fds = fds
    for fd, standard_fd in (stdout, 1), (stderr, 2):
        os.dup2(fd, standard_fd)
        os.close(fd)
    channel, link_channel = Channel.attach(channel_fds), Channel.attach([link_socket, link_page])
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
        is_concurrent = setup.concurrency > 1
        end = StubEnd(channel, link_channel, is_concurrent=is_concurrent)
        worker = Worker(setup.target)
        server = Server(channel, end, worker, capture)
        worker.call_if_defined("initialize", setup.args)
    except BaseException as error:
        is_shortage = is_a_shortage(error)
        if not is_shortage:  # The pool logs a shortage once, however often it tries.
            log.error("cannot start the worker", exc_info=error)
        channel.send(channel.encode(answers.pack_failure(error)))
        return messages.SHORTAGE_STATUS if is_shortage else 1
    del setup
    capture.flush()
    with contextlib.suppress(Closed):
        (server.serve_concurrently if is_concurrent else server.serve)()
    try:
        worker.call_if_defined("finalize")
    except Exception:
        log.exception("finalize() raised")
    worker.release()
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
