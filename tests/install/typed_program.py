"""A user's program, for mypy --strict, which also fails if a line that is marked as a mistake is not one."""

from collections.abc import Sequence
from typing import assert_type

import pbbackend as pb
from pbbackend.federation import Config, Federation
from pbbackend.ipc import Lock, Ring
from pbbackend.tracking import MetricsSink, TBWriter


class Printer:
    def emit(self, records: Sequence[pb.Record]) -> None:
        for record in records:
            assert_type(record.message, str)


def main() -> None:
    log = pb.get_logger(__name__).bind(client=3)
    with pb.LogHub([pb.FileSink("run.log"), MetricsSink("metrics.jsonl"), Printer()]) as hub:
        log.info("step %d", 1, stacklevel=2)
        TBWriter().add_scalar("loss", 0.4, 12)
        assert_type(hub.stats().delivered, int)
        with pb.StubPool("random:Random", stubs=2, hub=hub) as pool:
            pool.submit("uniform", 0, 1).result()
    with Ring() as ring, Lock() as lock:
        assert_type(ring.get(timeout_s=1), bytes)
        assert_type(lock.owner_died, bool)
    assert_type(Federation(Config.load("run.toml"), out="runs/a").run().weights_sha256, str)


def mistakes(log: pb.Logger) -> None:
    log.info("a method of the C core", stacklevel="2")  # type: ignore[arg-type]
    Lock().acquire(timeout=1)  # type: ignore[call-arg]
    Ring().put("text")  # type: ignore[arg-type]
