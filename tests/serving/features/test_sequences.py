"""`sequence_batching`."""

import textwrap
import time

import pytest

from support.logs import until
from support.serving_scripts import Failure, differs_from_triton

START, END = {"sequence_start": True}, {"sequence_end": True}
CONTROLS = """
    names = "START", "END", "READY", "ID"
    result = [[value(each, name).item() for name in names] for each in requests]
"""
# Answers with the process, and all that the sequence has sent to it.
APPEND = """
    if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
        self.state[request.correlation_id()] = []
    self.state[request.correlation_id()].append(%r)
    result = [os.getpid(), self.state[request.correlation_id()]]
"""


def test_control_inputs_have_the_configs_values_and_an_empty_slot_is_filled(scripts):
    def step(sequence_id, marks):
        return scripts.run("direct", CONTROLS, batch=1, sequence_id=sequence_id, **marks)

    empty = [5, 0.0, False, 0]
    assert step(7, START) == [[6, 0.0, True, 7]]
    assert step(8, START) == [empty, [6, 0.0, True, 8]]
    assert step(7, {}) == [[5, 0.0, True, 7]]
    assert step(7, END) == [[5, 1.0, True, 7]]
    assert step(8, END) == [empty, [5, 1.0, True, 8]]
    shapes = "result = {each.name(): [*each.shape(), str(each.as_numpy().dtype)] for each in request.inputs()}"
    types = {"code": "object", "START": "int32", "END": "float32", "READY": "bool", "ID": "uint64"}
    found = scripts.run("direct", shapes, batch=1, sequence_id=9, **START, **END)
    assert found == {name: [1, 1, dtype] for name, dtype in types.items()}


def test_a_batch_has_one_request_of_each_sequence(scripts, stream):
    ids = "result = [each.correlation_id() for each in requests]"
    with scripts.holding("direct", batch=1, sequence_id=1, **START):
        steps = (1, {}), (1, END), (2, START), (2, END)
        sent = [stream.send("direct", ids, batch=1, sequence_id=number, **marks) for number, marks in steps]
        stream.wait_until_queued()
    assert [stream.result(each) for each in sent] == [[1, 2]] * 4


def test_a_sequence_waits_until_another_has_freed_its_slot(scripts, stream):
    for number in 1, 2:
        scripts.run("direct", "self.seen = []", batch=1, sequence_id=number, **START)
    note = "self.seen.append(request.correlation_id()); result = self.seen"
    sent = [stream.send("direct", note, batch=1, sequence_id=3, **marks) for marks in (START, END)]
    stream.wait_until_queued()
    assert scripts.run("direct", note, batch=1, sequence_id=2) == [2]
    assert scripts.run("direct", note, batch=1, sequence_id=1, **END) == [2, 1]
    assert stream.result(sent[-1]) == [2, 1, 3, 3]
    assert scripts.run("direct", "result = 1", batch=1, sequence_id=2, **END) == 1


def test_a_sequence_waits_for_a_slot_only_as_long_as_its_timeout(scripts):
    for number in 1, 2:
        scripts.run("direct", "pass", batch=1, sequence_id=number, **START)
    refusal = scripts.run("direct", "pass", batch=1, sequence_id=3, timeout=1000, **START)
    for number in 1, 2:
        assert scripts.run("direct", "result = 1", batch=1, sequence_id=number, **END) == 1
    assert refusal.startswith("UNAVAILABLE")
    assert "timeout" in refusal


def test_a_batch_waits_until_enough_of_its_slots_have_a_request(stream):
    ids = "result = [each.correlation_id() for each in requests]"
    first = stream.send("thrifty", ids, batch=1, sequence_id=1, **START, **END)
    stream.wait_until_queued()
    second = stream.send("thrifty", ids, batch=1, sequence_id=2, **START, **END)
    assert stream.result(first) == stream.result(second) == [1, 2]


def test_sequences_spread_over_the_instances_and_each_stays_on_its_own(stream):
    names = ["a", "b", "c", 4, 5, 6, 7, 8]  # Two more than the slots.
    last = {}
    for step, marks in enumerate([START, {}, {}, END]):
        for name in names:
            last[name] = stream.send("oldest", APPEND % step, batch=1, sequence_id=name, **marks)
    pids, histories = zip(*map(stream.result, last.values()), strict=True)
    assert list(histories) == [[0, 1, 2, 3]] * len(names)
    assert len(set(pids)) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch": 1}, ("sequence_id", "correlation ID")),
        ({"batch": 1, "sequence_id": 404}, ("START",)),
        ({"batch": 2, "sequence_id": 1, **START}, ("batch",)),
        pytest.param({"batch": 1, "sequence_id": "text", **START}, ("type",), marks=differs_from_triton("runs it")),
    ],
)
def test_a_request_that_fits_no_sequence_is_refused(scripts, options, words):
    refusal = scripts.run("direct", "pass", **options)
    assert refusal.startswith("INVALID_ARGUMENT")
    assert any(word in refusal for word in words)


def test_an_idle_sequence_loses_its_slot_and_cannot_go_on(scripts):
    assert scripts.run("forgetful", "result = 1", sequence_id=1, **START) == 1
    assert scripts.run("forgetful", "result = 2", sequence_id=2, **START, **END) == 2  # It needs the only slot.
    assert "START" in scripts.run("forgetful", "pass", sequence_id=1)


@differs_from_triton("counts the time in execute() as idle")
def test_a_sequence_is_not_idle_while_it_runs(scripts, stream):
    with scripts.holding("forgetful", sequence_id=1, **START):
        time.sleep(0.1)
        last = stream.send("forgetful", "result = 1", sequence_id=1, **END)
        stream.wait_until_queued()
    assert stream.result(last) == 1


@differs_from_triton("may run both at once")
def test_a_sequence_that_reuses_an_id_waits_for_the_end_of_the_earlier_one(scripts, stream):
    with scripts.holding("direct", textwrap.dedent(APPEND % 0), batch=1, sequence_id=1, **START):
        steps = enumerate([{}, END, START, END], 1)
        sent = [stream.send("direct", APPEND % n, batch=1, sequence_id=1, **marks) for n, marks in steps]
        stream.wait_until_queued()
    assert [stream.result(each)[1] for each in sent] == [[0, 1], [0, 1, 2], [3], [3, 4]]


def test_a_sequence_passes_through_an_ensemble(scripts):
    steps = [scripts.run("around_direct", APPEND % n, sequence_id=5, **marks) for n, marks in enumerate([START, END])]
    assert steps[1][1] == [0, 1]


@differs_from_triton("does not restart an instance")
def test_a_sequence_whose_stub_died_gets_errors_and_those_of_other_stubs_go_on(scripts, stream):
    pids = {name: scripts.run("oldest", APPEND % 0, batch=1, sequence_id=name, **START)[0] for name in "abcd"}
    with scripts.holding("oldest", "os.kill(os.getpid(), 9)", batch=1, sequence_id="a") as dying:
        queued = stream.send("oldest", APPEND % 1, batch=1, sequence_id="a")
        stream.wait_until_queued()
    assert "SIGKILL" in scripts.result(dying)
    assert "its state is lost" in stream.result(queued)
    found = {name: scripts.run("oldest", APPEND % 2, batch=1, sequence_id=name, **END) for name in pids}
    lost = {name for name in pids if pids[name] == pids["a"]}
    assert len(lost) == 2
    for name, result in found.items():
        assert "UNAVAILABLE: sequence" in result if name in lost else result == [pids[name], [0, 2]]
    assert scripts.run("oldest", APPEND % 3, batch=1, sequence_id="a", **START, **END)[1] == [3]


@differs_from_triton("does not restart an instance")
def test_a_sequence_that_had_not_begun_survives_the_death_of_its_stub(scripts, stream):
    with scripts.holding("direct", "os.kill(os.getpid(), 9)", batch=1, sequence_id=1, **START):
        sent = [stream.send("direct", APPEND % n, batch=1, sequence_id=2, **m) for n, m in enumerate([START, END])]
        stream.wait_until_queued()
    assert stream.result(sent[1])[1] == [0, 1]


def test_cancelling_a_waiting_request_ends_its_sequence(scripts):
    def failures():
        return scripts.host.ask("/v2/models/direct/stats").json["model_stats"][0]["inference_stats"]["fail"]["count"]

    before = failures()
    with scripts.holding("direct", "self.seen = []", batch=1, sequence_id=1, **START):
        with scripts.stream() as stream:
            stream.send("direct", "self.seen.append(1)", batch=1, sequence_id=1)
            stream.wait_until_queued()
        # Triton counts it only once the instance is free.
        time.sleep(0.5) if scripts.host.is_triton else until(lambda: failures() > before)
    assert isinstance(scripts.run("direct", "self.seen.append(2)", batch=1, sequence_id=1, **END), Failure)
    assert scripts.run("direct", "result = self.seen", batch=1, sequence_id=2, **START, **END) == []


def test_an_iterative_sequence_runs_a_request_again_for_as_long_as_it_is_rescheduled(stream):
    code = """
        steps = self.state.setdefault(request.request_id(), [])
        steps.append(request.flags())
        send(steps, FINAL * (len(steps) == 3))
        if len(steps) < 3:
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
    """
    for each in [stream.send("iterative", code) for _ in range(2)]:  # The second needs the first one's slot.
        assert stream.results(each) == [[1], [1, 0], [1, 0, 0]]


def test_a_cancelled_iterative_sequence_frees_its_slot(scripts):
    with scripts.stream() as stream:
        code = "send(1); time.sleep(0.005); request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)"
        assert stream.next_result(stream.send("iterative", code)) == (1, False)
    with scripts.stream() as stream:
        assert stream.results(stream.send("iterative", "send(2, FINAL)")) == [2]


@differs_from_triton("leaves the client waiting")
def test_only_an_iterative_sequence_can_reschedule(scripts):
    code = "request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE); response = None"
    assert "RESCHEDULE" in scripts.run("plain", code)
