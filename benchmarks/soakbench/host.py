"""The process under test: one hub, a federation, its live model behind HTTP, and the writers.

It prints its port once it serves and a second line once the federation has ended, and closes when its standard input
does.
"""

import contextlib
import logging
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

import pbbackend as pb
from pbbackend.federation import Federation
from pbbackend.serving import LiveModel
from pbbackend.tracking import MetricsSink
from pbbackend.training import Callback
from soakbench import workload
from soakbench.counters import CallCounter
from soakbench.plan import RING_BYTES, ROUNDS_A_SECOND, STUBS, WRITERS, Plan
from soakbench.processes import SERVING_VARIABLE

if TYPE_CHECKING:
    from pbbackend.training import Context

_ROTATE_BYTES = 16 << 20


class Pace(Callback):
    """Holds the rounds to a timetable, which begins once the model is served."""

    def __init__(self) -> None:
        self.go = threading.Event()
        self._began_at: float | None = None

    def on_round_start(self, context: "Context") -> None:
        self.go.wait()
        self._began_at = self._began_at or time.monotonic()
        time.sleep(max(self._began_at + context.round / ROUNDS_A_SECOND - time.monotonic(), 0))


@contextlib.contextmanager
def serving(pool: pb.StubPool, live: LiveModel) -> Iterator[int]:
    """Serves the live model over HTTP, and yields the port."""
    counter = CallCounter("host")

    async def predict(request: Request) -> Response:
        counter.log(workload.log.info)
        try:
            return JSONResponse(
                await pool.acall("predict", live.newest(), request.path_params["input_id"], timeout_s=120)
            )
        except pb.StubDied as error:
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
            plan.start("writer", stdin=their_input, stdout=subprocess.DEVNULL).wait()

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


def main() -> None:
    plan, live, pace = Plan.inherited(), LiveModel(), Pace()
    sinks = [pb.FileSink(plan.folder / "host.log", max_bytes=_ROTATE_BYTES), MetricsSink(plan.folder / "metrics.jsonl")]
    logging.root.addHandler(pb.Handler())
    with pb.LogHub(sinks, ring_bytes=RING_BYTES) as hub, ThreadPoolExecutor(1) as threads:
        federation = Federation(
            workload.config(plan, disturbed=True),
            out=plan.folder / "run",
            hub=hub,
            model=workload.Net,
            client=workload.StatefulClient,
            callbacks=[live, pace],
        )
        training = threads.submit(federation.run)
        try:
            with (
                pb.StubPool(
                    "soakbench.workload:Predictor", stubs=STUBS, hub=hub, max_restarts=1000, env={SERVING_VARIABLE: "1"}
                ) as pool,
                serving(pool, live) as port,
                writers(plan),
            ):
                while live.version is None and not training.done():
                    time.sleep(0.05)
                print(port, flush=True)
                training.add_done_callback(lambda _: print("trained", flush=True))
                pace.go.set()
                os.read(0, 1)
        finally:
            federation.stop()
            pace.go.set()
        training.result()


if __name__ == "__main__":
    main()
