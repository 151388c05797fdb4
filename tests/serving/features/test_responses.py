"""What a model sees of a request, and the ways in which it can respond."""

import pytest

from support.serving_scripts import Failure, differs_from_triton

CATCH = "try:\n    %s\nexcept pb_utils.TritonModelException as error:\n    self.seen = str(error)\n"


def test_a_request_has_tritons_values_and_types(scripts):
    code = """
        tensor, error = request.inputs()[0], E("no", E.NOT_FOUND)
        values = [
            request.inputs(), request.requested_output_names(), request.parameters(), tensor.shape(), tensor.name(),
            tensor.as_numpy()[0], pb_utils.InferenceResponse([]).output_tensors(), request.is_cancelled(),
        ]
        request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_ALL)
        result = [
            [type(each).__name__ for each in values],
            [request.flags(), request.correlation_id(), request.timeout(), request.trace().get_context()],
            [sorted(request.requested_output_names()), request.parameters()],
            [error.code() == E.NOT_FOUND, int(error.code()), pb_utils.InferenceResponse([]).error()],
            [self.args["model_instance_name"], pb_utils.triton_string_to_numpy("TYPE_BOOL") is bool],
        ]
    """
    assert scripts.run("plain", code, sequence_id="s", sequence_end=True, timeout=10**9, priority=1, own=True) == [
        ["list", "set", "str", "list", "str", "bytes", "list", "bool"],
        [2, "s", 10**9, None],
        [["result"], '{"own":true}'],
        [True, 2, None],
        ["plain_0", True],
    ]


@pytest.mark.parametrize("parameters", [{"sequence_start": 1}, {"priority": "high"}, {"timeout": True}])
def test_a_parameter_of_the_wrong_type_is_refused_by_name(scripts, parameters):
    refusal = scripts.run("plain", "pass", **parameters)
    assert refusal.startswith("INVALID_ARGUMENT")
    assert next(iter(parameters)) in refusal


def test_cancelling_reaches_a_model_in_execute(scripts):
    future = scripts.begin("plain", "self.mark('began'); until(request.is_cancelled); self.mark('saw it')")
    scripts.wait_for("began")
    future.cancel()
    scripts.wait_for("saw it")
    assert scripts.run("plain", "result = request.is_cancelled()") is False


def test_cancelling_reaches_a_sender_after_execute(scripts):
    code = """
        def work():
            send(1)
            until(sender.is_cancelled)
            sender.send(flags=FINAL)
            self.mark("sender saw it")
        threading.Thread(target=work).start()
    """
    with scripts.stream() as stream:
        assert stream.next_result(stream.send("streaming", code)) == (1, False)
    scripts.wait_for("sender saw it")


@pytest.mark.parametrize(
    ("code", "results"),
    [
        ("sender.send(flags=FINAL)", []),
        ("send(1); send(2, FINAL)", [1, 2]),
        ("[send(n) for n in range(500)]; sender.send(flags=FINAL)", list(range(500))),
        ("send('x' * 300_000); send('y' * 300_000); send(3, FINAL)", ["x" * 300_000, "y" * 300_000, 3]),
    ],
    ids=["none", "two", "many", "large"],
)
def test_a_decoupled_model_sends_any_number_of_responses_in_order(stream, code, results):
    assert stream.results(stream.send("streaming", code)) == results


def test_a_response_is_copied_when_it_is_sent(stream):
    code = """
        array = np.array(["1"], object)
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("result", array)]))
        array[0] = "2"
        sender.send(flags=FINAL)
    """
    assert stream.results(stream.send("streaming", code)) == [1]


def test_a_later_request_can_overtake_and_finish_an_earlier_one(stream):
    first = stream.send("streaming", "self.state['send'] = send")
    second = stream.send("streaming", "send(2, FINAL)")
    assert stream.results(second) == [2]
    stream.send("streaming", "self.state.pop('send')(1, FINAL); sender.send(flags=FINAL)")
    assert stream.results(first) == [1]


def test_the_calls_of_an_async_decoupled_model_run_at_the_same_time(stream):
    first = stream.send("async_streaming", "self.event = asyncio.Event(); await self.event.wait(); send(1, FINAL)")
    second = stream.send("async_streaming", "self.event.set(); send(2, FINAL)")
    assert (stream.results(first), stream.results(second)) == ([1], [2])


def test_an_async_models_tasks_go_on_between_its_calls(scripts):
    code = """
        async def later():
            await asyncio.to_thread(self.hold, "task")
            self.mark("task ended")
        self.task = asyncio.create_task(later())
    """
    assert scripts.run("awaiting", code) is None
    scripts.mark("task.released")
    scripts.wait_for("task ended")


def test_a_stream_can_go_on_after_an_error(stream):
    request_id = stream.send("streaming", "sender.send(pb_utils.InferenceResponse(error=E('first'))); send(2, FINAL)")
    assert (stream.results(request_id), stream.results(request_id)) == (["first"], [2])


@pytest.mark.parametrize(
    ("model", "code", "message"),
    [
        ("streaming", "1 / 0", "ZeroDivisionError"),
        ("streaming", "responses = [self.answer(1)]", "must return None"),
        pytest.param("async_streaming", "1 / 0", "ZeroDivisionError", marks=differs_from_triton("only logs it")),
        pytest.param("streaming", "del send, sender, request, requests", "dropped", marks=differs_from_triton("waits")),
        pytest.param("streaming", "os._exit(3)", "lost a stub", marks=differs_from_triton("waits")),
    ],
)
def test_a_fault_ends_a_stream_with_an_error_after_what_was_sent(stream, model, code, message):
    *sent, error = stream.results(stream.send(model, f"send(1); send(2); {code}"))
    assert sent == [1, 2]
    assert message in error


@pytest.mark.parametrize("code", ["sender.send()", "send(1, 2)", "sender.send(flags=FINAL); send(1)"])
def test_misusing_a_sender_raises(stream, code):
    stream.send("streaming", "self.seen = None\n" + CATCH % code + "self.state['kept'] = sender")
    assert stream.result(stream.send("streaming", "send(self.seen, FINAL)"))


@pytest.mark.parametrize(
    "how", ["answer()", "threading.Thread(target=answer).start()"], ids=["in execute", "from a thread"]
)
def test_a_model_that_is_not_decoupled_can_use_a_sender(scripts, how):
    code = f"answer = lambda: request.get_response_sender().send(self.answer(5), FINAL); {how}; responses = None"
    assert scripts.run("plain", code) == 5


def test_a_model_that_is_not_decoupled_cannot_send_twice(scripts):
    code = "sender = request.get_response_sender(); sender.send(self.answer(1)); self.seen = responses = None\n"
    assert scripts.run("plain", code + CATCH % "sender.send(self.answer(2))" + "sender.send(flags=FINAL)") == 1
    assert "one response" in scripts.run("plain", "result = self.seen")


@differs_from_triton("sends an output as the model made it")
@pytest.mark.parametrize(
    ("array", "fault"),
    [
        ("np.array([1], np.int32)", "has datatype INT32, but the config says BYTES"),
        ("np.array([['1']], object)", "has shape [1, 1], but the config says [1]"),
        ("np.array(['1', '2'], object)", "has shape [2], but the config says [1]"),
    ],
)
def test_an_output_that_contradicts_the_config_is_an_error(scripts, stream, array, fault):
    response = f"pb_utils.InferenceResponse([pb_utils.Tensor('result', {array})])"
    assert scripts.run("plain", f"response = {response}") == f"INTERNAL: output 'result' of model 'plain' {fault}"
    sent = stream.result(stream.send("streaming", f"sender.send({response}, FINAL)"))
    assert isinstance(sent, Failure)
    assert fault in sent


def test_a_process_that_a_model_spawns_can_import_the_model(scripts):
    code = """
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            result = pool.apply(until, (os.getpid,)) is None
    """
    assert scripts.run("plain", code) is True
