"""Models that call other models."""

import pytest

from support.serving_scripts import differs_from_triton

COUNT = "'[send(n) for n in range(%d)]; sender.send(flags=FINAL)'"
waits_for_ever = differs_from_triton("waits for ever")


def test_a_call_carries_its_id_marks_and_parameters(scripts):
    code = """
        inner = "result = [request.request_id(), request.correlation_id(), request.flags(), request.timeout()]"
        inner += " + [json.loads(request.parameters())]"
        result = read(call(
            "awaiting", inner, request_id="r", correlation_id="c", flags=3, timeout=10**9, parameters={"k": 1},
            model_version=1, trace=request.trace(),
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec())
    """
    assert scripts.run("plain", code) == ["r", "c", 3, 10**9, {"k": 1}]


def test_names_and_messages_can_be_bytes_as_a_tensor_holds_them(scripts):
    code = """
        import c_python_backend_utils
        inputs = [c_python_backend_utils.Tensor(b"code", np.array(["result = request.request_id()"], object))]
        inner = pb_utils.InferenceRequest(
            model_name=b"awaiting", request_id="é".encode(), inputs=inputs, requested_output_names=[b"result"]
        )
        result = [read(inner.exec()), pb_utils.is_model_ready(b"awaiting", b"1"), E("é".encode()).message()]
    """
    assert scripts.run("plain", code) == ["é", True, "é"]


def test_numbers_go_to_an_ensemble_and_back(scripts):
    code = """
        inputs = [pb_utils.Tensor(name, np.array([[1], [2]], np.int32)) for name in "ab"]
        found = pb_utils.InferenceRequest(model_name="diamond", inputs=inputs, requested_output_names=[]).exec()
        result = {each.name(): each.as_numpy().tolist() for each in found.output_tensors()}
    """
    assert scripts.run("plain", code) == {"first": [[2], [4]], "joined": [[6], [12]]}


def test_a_large_tensor_goes_both_ways(scripts):
    code = """result = len(read(call("awaiting", "result = '%s'" % ("x" * 500_000)).exec()))"""
    assert scripts.run("plain", code) == 500_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'absent', 'pass'", "absent"),
        ("'awaiting', 'pass', model_version=2", "awaiting"),
        ("'awaiting', 'pass', shape=(2,)", "shape"),
        ("'awaiting', '1 / 0'", "ZeroDivisionError"),
        ("'streaming', 'pass'", "decoupled=True"),
    ],
)
def test_a_call_that_fails_gives_a_response_with_an_error(scripts, arguments, message):
    result = scripts.run("plain", f"result = read(call({arguments}).exec())")
    assert result.startswith("error: ")
    assert message in result


def test_async_calls_run_at_the_same_time(scripts):
    code = """
        first = call("plain", "until((self.marks / 'second call').exists); result = 1").async_exec()
        second = call("batching", "self.mark('second call'); result = 2", shape=(1, 1)).async_exec()
        result = [read(each) for each in await asyncio.gather(first, second)]
    """
    assert scripts.run("awaiting", code) == [1, 2]


def test_threads_can_call_at_the_same_time(scripts):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(2) as threads:
            ask = lambda n: read(call("patient", f"result = [{n}, len(requests)]", shape=(1, 1)).exec())
            result = list(threads.map(ask, range(2)))
    """
    assert scripts.run("plain", code) == [[0, 2], [1, 2]]


@pytest.mark.parametrize(("model", "how"), [("plain", "%s.exec(True)"), ("awaiting", "await %s.async_exec(True)")])
def test_a_decoupled_call_gives_an_iterator_that_ends_with_an_empty_response(scripts, model, how):
    found = how % f"call('streaming', {COUNT % 200})"
    code = f"found = {found}; result = [[*map(read, found)] for _ in range(2)]"
    assert scripts.run(model, code) == [[*range(200), None]] * 2


def test_a_caller_can_begin_a_second_stream_before_it_has_read_the_first(scripts):
    inner = "[send('x' * 20_000) for _ in range(300)]; send(1, FINAL)"
    code = f"both = [call('streaming', {inner!r}).exec(True) for _ in range(2)]; result = len([*zip(*both)])"
    assert scripts.run("plain", code) == 301


@pytest.mark.parametrize(("model", "found"), [("awaiting", [1]), ("absent", ["error"])])
def test_any_model_can_be_called_as_decoupled(scripts, model, found):
    results = scripts.run("plain", f"result = [*map(read, call({model!r}, 'result = 1').exec(decoupled=True))]")
    assert [each if each == 1 else each[:5] for each in results] == found


def test_a_decoupled_model_passes_responses_on_from_a_thread(stream):
    code = f"""
        def work():
            for response in call("streaming", {COUNT % 3}).exec(decoupled=True):
                sender.send(response, 0 if response.output_tensors() else FINAL)
        threading.Thread(target=work).start()
    """
    assert stream.results(stream.send("streaming", code)) == [0, 1, 2]


@differs_from_triton("2.51 has no cancel()")
def test_cancelling_an_iterator_reaches_the_model(scripts):
    code = """
        found = call("streaming", "send(1); until(sender.is_cancelled); send(2, FINAL); self.mark('callee')").exec(True)
        found.cancel()
        result = [*map(read, found)]
    """
    assert scripts.run("plain", code) == [1, "error: it was cancelled"]
    scripts.wait_for("callee")


def test_a_model_can_ask_whether_another_is_ready(scripts):
    code = (
        "result = [pb_utils.is_model_ready(*each) for each in [['double'], ['double', '1'], ['double', '2'], ['no']]]"
    )
    assert scripts.run("plain", code) == [True, True, False, False]


@pytest.mark.parametrize("action", ["load", "unload"])
def test_nobody_can_load_or_unload_unless_the_mode_is_explicit(scripts, action):
    assert scripts.host.ask(f"/v2/repository/models/double/{action}", {}).status == 503
    if not scripts.host.is_triton:  # 2.51 can crash when this call fails.
        refusal = scripts.run("plain", f"pb_utils.{action}_model('double')")
        assert "TritonModelException: models can be loaded and unloaded only with" in refusal
    assert scripts.host.ask("/v2/models/double/ready").status == 200


def test_a_model_can_call_itself_on_another_instance(scripts):
    itself = "result = read(call('oldest', 'result = 7', shape=(1, 1), correlation_id=2, flags=3).exec())"
    assert scripts.run("oldest", itself, batch=1, sequence_id=1, sequence_start=True, sequence_end=True) == 7


@waits_for_ever
@pytest.mark.parametrize(
    ("model", "code"),
    [
        ("plain", "result = read(call('plain', 'pass').exec())"),
        ("plain", "result = read(call('around_plain', 'pass').exec())"),
        ("plain", "result = read(next(call('pipeline', 'send(1, FINAL)').exec(decoupled=True)))"),
        ("awaiting", "result = read(await call('awaiting', 'pass').async_exec())"),
        ("plain", """result = read(call('awaiting', "result = read(call('plain', 'pass').exec())").exec())"""),
    ],
    ids=["itself", "through an ensemble", "through a later step", "async", "through another"],
)
def test_a_call_that_could_never_run_fails_at_once(scripts, model, code):
    assert "would deadlock" in scripts.run(model, code)
    assert scripts.run(model, "result = 1") == 1


@waits_for_ever
def test_a_call_whose_response_must_follow_its_callers_fails_at_once(scripts):
    code = "result = read(call('patient', 'result = 1', (2, 1)).exec())"
    assert "would deadlock" in scripts.run("patient", code, batch=2)
    assert scripts.run("plain", code) == 1


@waits_for_ever
def test_of_two_requests_that_each_need_the_others_instance_one_fails_and_one_is_answered(scripts):
    then = "result = read(call(%r, 'result = 1').exec())"
    with scripts.holding("plain", then % "awaiting") as one:
        two = scripts.begin("awaiting", "self.hold('two'); " + then % "plain")
        scripts.wait_for("two.held")
        scripts.mark("two.released")
    results = sorted(map(str, map(scripts.result, (one, two))))
    assert results[0] == "1"
    assert "would deadlock" in results[1]


def test_waiting_for_a_busy_model_is_no_deadlock(scripts):
    with scripts.holding("awaiting"):
        waiting = scripts.begin("plain", "self.mark('calling'); result = read(call('awaiting', 'result = 1').exec())")
        scripts.wait_for("calling")
        assert scripts.run("batching", "result = 2", batch=1) == 2
    assert scripts.result(waiting) == 1


@differs_from_triton("does not restart an instance")
def test_the_death_of_either_side_ends_a_call(scripts):
    assert "lost a stub" in scripts.run("plain", "result = read(call('awaiting', 'os._exit(1)').exec())")
    inner = "os.kill(%d, 9); until(request.is_cancelled); self.mark('orphan')"
    assert "SIGKILL" in scripts.run("plain", f"call('awaiting', {inner!r} % os.getpid()).exec()")
    scripts.wait_for("orphan")
