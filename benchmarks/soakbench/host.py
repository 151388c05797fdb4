"""The process under test: one hub, a federation, its live model behind HTTP, and the writers.

It prints its port once it serves. Then it runs each line of its standard input as one of its `Commands`, and prints a
line when that is done. It closes once the input and the federation have ended.
"""

import contextlib
import errno
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TextIO, cast

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

import pbbackend as pb
from pbbackend.serving import LiveModel
from pbbackend.tracking import MetricsSink
from soakbench import workload
from soakbench.counters import CallCounter
from soakbench.plan import RING_BYTES, STUBS, WRITERS, Plan
from soakbench.processes import CONSOLE_READER, SERVING_VARIABLE
from soakbench.training import Training

_ROTATE_BYTES = 16 << 20
_DESCRIPTORS = 512
_CALL_TIMEOUT_S = 120


@contextlib.contextmanager
def serving(pool: pb.StubPool, live: LiveModel) -> Iterator[int]:
    """Serves the live model over HTTP, and yields the port."""
    counter = CallCounter("host")

    async def predict(request: Request) -> Response:
        counter.log(workload.log.info)
        try:
            return JSONResponse(
                await pool.acall("predict", live.newest(), request.path_params["input_id"], timeout_s=_CALL_TIMEOUT_S)
            )
        except (pb.Error, OSError) as error:
            return PlainTextResponse(str(error).partition("\n")[0], 503)

    app = Starlette(routes=[Route("/{input_id:int}", predict)])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_keep_alive=120))
    with socket.socket(proto=socket.IPPROTO_TCP) as listener, ThreadPoolExecutor(1) as threads:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        running = threads.submit(server.run, [listener])
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
        running.result()


@contextlib.contextmanager
def writers(plan: Plan) -> Iterator[None]:
    """Replaces each writer that is killed."""
    over = threading.Event()
    their_input, ours = os.pipe()

    def keep_one_running() -> None:
        while not over.is_set():
            try:
                plan.start("writer", stdin=their_input, stdout=subprocess.DEVNULL).wait()
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
                over.wait(0.05)

    with ThreadPoolExecutor(WRITERS) as threads:
        keepers = [threads.submit(keep_one_running) for _ in range(WRITERS)]
        try:
            yield
        finally:
            over.set()
            os.close(ours)
    os.close(their_input)
    for keeper in keepers:
        keeper.result()


@contextlib.contextmanager
def console() -> Iterator[TextIO]:
    """A pipe to a process that reads and discards, unless it is stopped."""
    with subprocess.Popen([CONSOLE_READER], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as reader:
        yield cast(TextIO, reader.stdin)


class Commands:
    """The parts of faults that only the host itself can do. They run on its main thread."""

    def __init__(self, pool: pb.StubPool, live: LiveModel, training: Training) -> None:
        self._pool, self._live, self._training = pool, live, training
        self.stop_training, self.resume_training = training.stop, training.resume

    def use_up_descriptors(self, duration_s: float) -> None:
        """Between two rounds, because a run that cannot write its folder fails, as it should."""
        with self._training.held(), contextlib.ExitStack() as taken:
            until = time.monotonic() + duration_s
            while True:
                try:
                    taken.callback(os.close, os.dup(0))
                except OSError:
                    if time.monotonic() > until:
                        return
                    time.sleep(0.01)

    def interrupt_call(self, delay_s: float) -> None:
        was_raised = False

        def interrupt(*_: object) -> None:
            nonlocal was_raised
            was_raised = True
            raise KeyboardInterrupt

        def report_others(unraisable: "sys.UnraisableHookArgs") -> None:
            """If it lands in a finalizer, Python prints it and goes on."""
            if unraisable.exc_type is not KeyboardInterrupt:
                sys.__unraisablehook__(unraisable)

        sys.unraisablehook = report_others
        signal.signal(signal.SIGALRM, interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay_s)
            while not was_raised:
                with contextlib.suppress(pb.StubDied):
                    self._pool.call("predict", self._live.newest(), 0, timeout_s=_CALL_TIMEOUT_S)

    def show_progress(self) -> None:
        while True:
            with contextlib.suppress(pb.StubDied):
                self._pool.call("show_progress", timeout_s=_CALL_TIMEOUT_S)
                return


def main() -> None:
    plan, live = Plan.inherited(), LiveModel()
    resource.setrlimit(resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    files = pb.FileSink(plan.host_log, max_bytes=_ROTATE_BYTES), MetricsSink(plan.folder / "metrics.jsonl")
    logging.root.addHandler(pb.Handler())
    with (
        console() as stream,
        pb.LogHub([*files, pb.ConsoleSink(stream)], ring_bytes=RING_BYTES) as hub,
        ThreadPoolExecutor(1) as thread,
    ):
        training = Training(plan, hub, live, thread)
        try:
            with (
                pb.StubPool(
                    "soakbench.workload:Predictor", stubs=STUBS, hub=hub, max_restarts=1000, env={SERVING_VARIABLE: "1"}
                ) as pool,
                serving(pool, live) as port,
                writers(plan),
            ):
                training.wait_until_begun()
                print(port, flush=True)
                training.release()
                commands = Commands(pool, live, training)
                for name, *args in map(str.split, sys.stdin):
                    getattr(commands, name)(*map(float, args))
                    print("done", flush=True)
                training.wait()
        finally:
            training.stop()


if __name__ == "__main__":
    main()
