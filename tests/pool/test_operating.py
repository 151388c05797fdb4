"""A pool's name, its metrics, and flushing it."""

import logging
import math

import pytest

import pbbackend as pb
from pbbackend.pool import Histogram, _metrics
from pbbackend.testing import Collector
from support.logs import Hanging
from support.pools import WORKER


def outcomes(calls):
    return {outcome: count for outcome, count in calls.outcomes.items() if count}


def test_a_named_pool_shows_in_records_and_errors_and_counts_every_outcome_once(rig):
    pool = rig.make(name="ranker", max_queue=2)
    assert (pool.metrics().total.count, pool.health().stubs[0].name) == (0, "ranker-0")
    with pytest.raises(pb.PoolClosed, match="the pool ranker has not been started"):
        pool.call("echo")
    pool.start()
    for _ in range(10):
        pool.call("echo")
    with pytest.raises(pb.StubError, match=r"fail\(\) on ranker-0 raised"):
        pool.call("fail")

    held = rig.occupy(pool)
    with pytest.raises(pb.StubTimeout, match="before a stub of ranker could"):
        pool.call("echo", timeout_s=0.02)
    cancelled, waiting = pool.submit("echo"), pool.submit("echo")
    with pytest.raises(pb.PoolFull, match="give the pool ranker more"):
        pool.call("echo")
    assert cancelled.cancel()
    during = pool.metrics()
    rig.release()
    held.result(), waiting.result()
    assert (during.in_flight, during.queued, "hold" in during.methods) == (1, 1, False)

    with pytest.raises(pb.StubDied, match=r"^ranker-0 \(pid"):
        pool.call("end", "SIGKILL")
    pool.call("pid")
    with pytest.raises(pb.StubTimeout):
        pool.call("hold", "for ever", timeout_s=0.05)
    pool.call("pid")
    pool.close()
    with pytest.raises(pb.PoolClosed, match="the pool ranker is closed"):
        pool.call("pid")

    metrics = pool.metrics()
    assert {method: outcomes(calls) for method, calls in metrics.methods.items()} == {
        "echo": {"ok": 11, "timeout": 1, "refused": 1, "cancelled": 1},
        "fail": {"error": 1},
        "hold": {"ok": 1, "timeout": 1},
        "end": {"died": 1},
        "pid": {"ok": 2, "refused": 1},
    }
    assert (metrics.name, metrics.total.count, metrics.in_flight, metrics.restarts) == ("ranker", 21, 0, 2)
    echo, hold = metrics.methods["echo"], metrics.methods["hold"]
    assert (echo.duration.count, echo.wait.count, echo.wait.buckets[0]) == (11, 13, (0, 10))
    assert (echo.wait.quantile(0.5), echo.wait.quantile(1) >= 0.015, echo.wait.sum_s >= 0.015) == (0, True, True)
    assert hold.duration.sum_s >= 0.07
    assert during.methods["echo"].outcomes["ok"] == 10  # A snapshot does not change.
    assert ("ranker-0", "about to end by SIGKILL") in [(record.worker, record.message) for record in rig.logged()]


def test_method_names_from_outside_cannot_grow_the_metrics_without_limit(pool):
    for method in [["no text"], *(f"missing{number}" for number in range(_metrics.MAX_METHODS + 9))]:
        with pytest.raises(pb.StubError):
            pool.call(method)
    methods = pool.metrics().methods
    assert (len(methods), outcomes(methods["(other)"])) == (_metrics.MAX_METHODS, {"error": 11})


def test_quantiles_are_within_their_bucket():
    counts = _metrics.MethodCounts()
    for milliseconds in range(1, 1001):
        counts.durations.add(milliseconds / 1000)
    duration = _metrics.summed([counts.read()]).duration
    assert [duration.quantile(share) for share in (0.25, 0.5, 0.99)] == pytest.approx([0.25, 0.5, 0.99], rel=0.01)
    assert duration.sum_s == pytest.approx(500.5)
    assert math.isnan(_metrics.summed([]).duration.quantile(0.5))
    assert Histogram(((1.0, 0), (math.inf, 3)), 30.0).quantile(0.5) == 1
    with pytest.raises(ValueError, match="from 0 to 1"):
        duration.quantile(99)


@pytest.mark.parametrize("name", ["", "two words", "-x", "a\nb", "x" * 49, 7])
def test_a_name_that_would_not_be_one_word_is_refused(name):
    for make in lambda: pb.StubPool(WORKER, name=name), lambda: pb.LogHub([], name=name):
        with pytest.raises(pb.Error, match=r"^name "):
            make()


SPEAK = "log.info('logged'), print('printed'), os.write(1, b'line\\n'), os.write(2, b'unfinished')"
SPOKEN = ["line", "logged", "printed", "unfinished"]


def test_after_a_flush_caplog_has_all_that_a_stub_said(tmp_path, caplog, request):
    caplog.set_level(logging.INFO)
    pool = pb.StubPool(WORKER, stubs=1, args={"folder": tmp_path}, preload=[]).start()
    request.addfinalizer(pool.close)
    for _ in range(50):
        caplog.clear()
        pool.call("evaluate", SPEAK)
        assert pool.flush()
        assert sorted(caplog.messages) == SPOKEN

    sink = Collector()
    with pb.LogHub([sink]):  # The pool's private hub passes its records on to this one.
        for count in range(1, 21):
            pool.call("evaluate", SPEAK)
            assert pool.flush()
            assert len(sink.records) == count * len(SPOKEN)
    pool.close()
    assert pool.flush()


def test_a_flush_waits_for_the_sinks_but_not_for_calls(rig):
    sink = Hanging()
    with pb.LogHub([sink], export=False) as hub, rig.make(hub=hub) as pool:
        pool.call("evaluate", SPEAK)
        rig.occupy(pool)
        assert pool.flush(timeout_s=0.05).timed_out
        sink.released.set()
        assert pool.flush()
        assert sorted(sink.messages) == SPOKEN
        rig.release()


def test_a_flush_reaches_the_sinks_of_another_processs_hub_and_tells_of_its_death(box):
    box.isolate()
    owner = box.start("""
        class Slow:
            def emit(self, records):
                time.sleep(0.005)
                if records[0].message == "fail":
                    raise OSError
                counters()[0] += sum(record.logger != "pbbackend" for record in records)
        with pb.LogHub([Slow()]) as hub:
            say(hub.name)
            input()
    """)
    source = f"""
        with pb.StubPool({WORKER!r}, stubs=1, args={{"folder": "."}}) as pool:
            for count in range(1, 11):
                pool.call("evaluate", {SPEAK!r})
                assert pool.flush() and counters()[0] == 4 * count
            pool.call("evaluate", "log.info('fail')")
            say(pool.flush().unwritten)
            input()
            say(pool.flush(timeout_s=None).timed_out)
    """
    host = box.start(source, env={"PBBACKEND_HUB": owner.hear()})
    assert host.hear() == {"the hub's sinks": 1}
    owner.freeze()
    host.tell()
    owner.kill()
    assert host.hear() is True
    host.finish()
