"""`dynamic_batching`, `model_warmup` and statistics."""

import numpy as np

from support.logs import until
from support.serving_scripts import Failure, differs_from_triton

TOGETHER = "result = [each.request_id() for each in requests]"


def statistics(scripts, model):
    [entry] = scripts.host.ask(f"/v2/models/{model}/stats").json["model_stats"]
    return entry


def batches(scripts, stream, *requests):
    """Queues the requests behind a busy instance. Returns, for each, the positions of those in its batch."""
    with scripts.holding("batching", batch=4):
        ids = [stream.send("batching", TOGETHER, **{"batch": 1} | options) for options in requests]
        stream.wait_until_queued()
    return [[ids.index(each) for each in stream.result(request_id)] for request_id in ids]


def test_without_a_scheduler_each_request_runs_alone_and_in_order(scripts, stream):
    with scripts.holding("plain", "self.seen = []"):
        ids = [stream.send("plain", f"self.seen += [{n}] * len(requests); result = self.seen") for n in range(3)]
        stream.wait_until_queued()
    assert stream.result(ids[-1]) == [0, 1, 2]


def test_a_lone_request_does_not_wait_if_there_is_no_delay(scripts):
    assert scripts.run("batching", TOGETHER, batch=1, id="lone") == ["lone"]


def test_waiting_requests_share_a_batch_up_to_its_rows(scripts, stream):
    found = batches(scripts, stream, {"batch": 1}, {"batch": 2}, {"batch": 2}, {"batch": 2}, {"batch": 1})
    assert found == [[0, 1], [0, 1], [2, 3], [2, 3], [4]]


def test_requests_share_a_batch_only_with_the_same_inputs_and_shapes_unless_ragged(scripts, stream):
    def having(name, size):
        return {"extra": {name: np.zeros((1, size))}}

    requests = having("even", 2), having("even", 2), having("even", 3), having("ragged", 1), having("ragged", 5), {}
    assert batches(scripts, stream, *requests) == [[0, 1], [0, 1], [2], [3, 4], [3, 4], [5]]


def test_a_request_waits_for_a_preferred_size(scripts, stream):
    first = stream.send("patient", TOGETHER, batch=1)
    stream.wait_until_queued()
    second = stream.send("patient", TOGETHER, batch=1)
    assert stream.result(first) == stream.result(second) == [first, second]


def test_each_request_of_a_batch_has_its_own_outcome(stream):
    failing = stream.send("patient", "response = pb_utils.InferenceResponse(error=E('only this'))", batch=1)
    fine = stream.send("patient", "result = len(requests)", batch=1)
    assert (stream.result(failing), stream.result(fine)) == ("only this", 2)


def test_preserve_ordering_holds_a_response_back_for_an_earlier_one(scripts):
    with scripts.holding("patient", batch=2) as first:
        second = scripts.begin("patient", "self.mark('overtaken'); result = 2", batch=2)
        scripts.wait_for("overtaken")
        third = scripts.begin("patient", "self.mark('overtaken twice'); result = 3", batch=2)
        scripts.wait_for("overtaken twice")  # On the same instance as the second, which has therefore returned.
        assert scripts.run("plain", "result = 1") == 1
        assert not second.done()
    assert [scripts.result(each) for each in (first, second, third)] == [None, 2, 3]


def test_a_higher_priority_goes_first_and_an_unknown_one_is_the_default(scripts, stream):
    [order, *_] = batches(scripts, stream, *({"priority": level} for level in (0, 1, 99, 2)))
    assert order == [1, 0, 2, 3]


def test_a_level_refuses_what_exceeds_its_queue_size(scripts, stream):
    with scripts.holding("batching", batch=4):
        ids = [stream.send("batching", "result = 1", batch=1, priority=3) for _ in range(6)]
        stream.wait_until_queued()
        other_level = stream.send("batching", "result = 2", batch=1)
        stream.wait_until_queued()
    results = [stream.result(each) for each in ids]
    assert (results[:2], stream.result(other_level)) == ([1, 1], 2)
    assert "queue" in results[-1]


@differs_from_triton("refuses it only once an instance is free")
def test_a_request_is_refused_when_its_time_in_the_queue_is_over(scripts):
    with scripts.holding("batching", "self.seen = []", batch=4):
        for options in {"priority": 4}, {"priority": 3, "timeout": 1000}:
            refusal = scripts.run("batching", "self.seen.append(1)", batch=1, **options)
            assert refusal.startswith("UNAVAILABLE")
            assert "timeout expired" in refusal
    assert scripts.run("batching", "result = self.seen", batch=1) == []


def test_a_timeout_applies_only_where_the_policy_allows_it_and_delay_only_puts_a_request_last(scripts, stream):
    with scripts.holding("batching", "time.sleep(0.01)", batch=4):
        ignored = [stream.send("batching", "time.sleep(0.01); result = 1", batch=4, timeout=1) for _ in range(3)]
        late = stream.send("batching", "result = time.monotonic()", batch=4, priority=5, timeout=1)
        rejected = stream.send("batching", "result = 1", batch=4, priority=4)
        patient = stream.send("batching", "result = time.monotonic()", batch=4, priority=5)
        stream.wait_until_queued()
    assert [stream.result(each) for each in ignored] == [1, 1, 1]
    assert isinstance(stream.result(rejected), Failure)
    assert stream.result(patient) < stream.result(late)


@differs_from_triton("runs those that it has already handed on")
def test_a_cancelled_request_never_runs(scripts):
    def failures():
        return statistics(scripts, "plain")["inference_stats"]["fail"]["count"]

    before = failures()
    with scripts.holding("plain", "self.seen = []"):
        with scripts.stream() as stream:
            for _ in range(3):
                stream.send("plain", "self.seen.append(1)")
            stream.wait_until_queued()
        until(lambda: failures() == before + 3)
    assert scripts.run("plain", "result = self.seen") == []


def test_warmup_ran_its_samples_before_the_first_request(scripts):
    assert scripts.run("batching", "result = self.state['warmup']", batch=1) == [[3, [[0, 0]], [1, 3]]] * 6


@differs_from_triton("does not restart an instance")
def test_a_death_fails_only_the_batch_that_was_running_and_the_new_stub_warms_up(scripts, stream):
    with scripts.holding("batching", "os.kill(os.getpid(), 9)", batch=4) as dying:
        waiting = [stream.send("batching", "result = len(self.state['warmup'])", batch=1) for _ in range(3)]
        stream.wait_until_queued()
    assert "SIGKILL" in scripts.result(dying)
    assert [stream.result(each) for each in waiting] == [6, 6, 6]


def test_statistics_count_rows_requests_and_executions(scripts, stream):
    def counts():
        entry = statistics(scripts, "patient")
        stages = entry["inference_stats"]
        pairs = sum(each["compute_infer"]["count"] for each in entry["batch_stats"] if each["batch_size"] == 2)
        by_stage = [stages[stage]["count"] for stage in ("success", "fail", "queue", "compute_infer")]
        return np.array([entry["inference_count"], entry["execution_count"], pairs, *by_stage])

    before = counts()
    for each in [stream.send("patient", "time.sleep(0.01)", batch=rows) for rows in (1, 1, 2)]:
        stream.result(each)
    until(lambda: (counts() - before)[1] == 2)
    assert list(counts() - before) == [4, 2, 2, 3, 0, 3, 3]
    entry = statistics(scripts, "patient")
    assert entry["inference_stats"]["success"]["ns"] > entry["inference_stats"]["compute_infer"]["ns"] >= 30_000_000
    assert (entry["name"], entry["version"], entry["last_inference"] > 10**12) == ("patient", "1", True)


@differs_from_triton("2.51 counts it as a success")
def test_statistics_count_an_error_response_as_a_failure(scripts):
    before = statistics(scripts, "plain")
    assert scripts.run("plain", "response = pb_utils.InferenceResponse(error=E('no'))") == "INTERNAL: no"
    after = statistics(scripts, "plain")
    assert after["inference_count"] == before["inference_count"]
    assert after["inference_stats"]["fail"]["count"] == before["inference_stats"]["fail"]["count"] + 1
