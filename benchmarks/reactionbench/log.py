"""How soon the log and tracking react to a hung sink, a dead hub and a tracker's outage."""

import contextlib
import io
import itertools
import logging
import os
import resource
import select
import socket
import statistics
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pbbackend as pb
from pbbackend.tracking import MetricsSink, TBWriter, read_metrics
from reactionbench.timing import fork, have_ended, require, seconds_until

if TYPE_CHECKING:
    from pbbackend.training import Context

_IDLE_S = 3
_ROUNDS = 60


class _HungSink:
    def emit(self, records: Sequence[pb.Record]) -> None:
        threading.Event().wait()


def hung_sink(method: str, *, timeout_s: float) -> float:
    hub = pb.LogHub([pb.FileSink("run.log"), _HungSink()]).start()
    pb.get_logger("app").info("one")
    started = time.monotonic()
    result = getattr(hub, method)(timeout_s=timeout_s)
    taken_s = time.monotonic() - started
    hub.close(timeout_s=0)
    require(result.unwritten and "one" in Path("run.log").read_text(), f"{method} gave {result}")
    return taken_s


def dead_hub(*, ring_is_full: bool) -> float:
    """Until a writer's record reaches `logging` instead."""

    def serve() -> None:
        with pb.LogHub([pb.FileSink("run.log")], ring_bytes=4096) as hub:
            Path("unfinished").write_text(hub.name)
            Path("unfinished").rename("name")
            threading.Event().wait()

    def write() -> None:
        while not fell_back.is_set():
            pb.get_logger("app").warning("one of many")
            time.sleep(0 if ring_is_full else 0.01)

    class Fallback(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            fell_back.set()

    fell_back = threading.Event()
    logging.getLogger("app").addHandler(Fallback())
    host = fork(serve)
    seconds_until(Path("name").exists)
    pb.attach(Path("name").read_text())
    threading.Thread(target=write, daemon=True).start()
    seconds_until(lambda: Path("run.log").stat().st_size)
    if ring_is_full:
        host.suspend()
        time.sleep(0.1)  # The ring fills in a few milliseconds.
    require(not fell_back.is_set(), "the writer left a live hub")
    with contextlib.redirect_stderr(io.StringIO()):
        host.kill()
        taken_s = seconds_until(fell_back.is_set)
        seconds_until(lambda: have_ended([host]))
        pb.LogHub([pb.FileSink("run.log")]).start().close()  # Frees the shared memory of the killed hub.
    return taken_s


def idle_wake_ups() -> float:
    def switches() -> int:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_nvcsw + usage.ru_nivcsw

    with pb.LogHub([pb.FileSink("run.log"), pb.ConsoleSink(level="ERROR"), pb.LoggingSink()]) as hub:
        pb.get_logger("app").info("one")
        hub.flush()
        time.sleep(0.5)  # The hub polls for a while after a record.
        before = switches()
        time.sleep(_IDLE_S)
        return (switches() - before) / _IDLE_S


def point_in_file() -> float:
    path = Path("metrics.jsonl")
    with pb.LogHub([MetricsSink(path)]):
        TBWriter().add_scalar("loss", 0.5, 1)
        taken_s = seconds_until(lambda: path.stat().st_size)
    require([point.value for point in read_metrics(path)] == [0.5], "the file does not hold the point")
    return taken_s


def _round_s(silent_server: socket.socket | None) -> float:
    from pbbackend.federation import Config, Federation  # They import torch, which no other measurement should have.
    from pbbackend.training import Callback

    ends: list[float] = []

    class Timer(Callback):
        def on_round_end(self, context: "Context") -> None:
            if silent_server and not ends:
                require(select.select([silent_server], [], [], 60)[0], "MLflow made no request")
            ends.append(time.perf_counter())

        def on_train_end(self, context: "Context") -> None:
            if silent_server:
                silent_server.close()  # Or the run's end would wait for the request to time out.

    tracking = {"mlflow": f"http://127.0.0.1:{silent_server.getsockname()[1]}"} if silent_server else {}
    config = {
        "clients": {"callbacks": ["pbbackend.training:LogScalars"]},
        "train": {"rounds": _ROUNDS, "eval_every": _ROUNDS},
        "runtime": {"executor": "inline"},
        "tracking": tracking,
    }
    Federation(Config.from_dict(config), out=f"run-{time.time_ns()}", callbacks=[Timer()]).run()
    return statistics.mean(after - before for before, after in itertools.pairwise(ends[:-1]))


def tracker_outage() -> float:
    """A round's time while an MLflow server takes a request and never answers, over its time with no tracker."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    logging.root.addHandler(logging.NullHandler())
    before_s = _round_s(None)
    with socket.create_server(("127.0.0.1", 0)) as server:
        during_s = _round_s(server)
    return during_s / statistics.mean([before_s, _round_s(None)])
