"""The API that a model.py uses, and the responses, records and metrics that result."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.logs import until
from support.serving_models import result_of, script


def line_of(repository, text):
    lines = (repository / "script" / "1" / "model.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def samples(server):
    families = text_string_to_metric_families(server.ask("/metrics").body.decode())
    return {(each.name, *sorted(each.labels.items())): each.value for family in families for each in family.samples}


def test_each_instance_has_a_process_and_arguments_of_its_own(server, repository):
    folder = repository / "pair"
    with ThreadPoolExecutor() as threads:
        codes = [f"self.hold('{name}'); result = [os.getpid(), self.args, pb_utils.get_model_dir()]" for name in "ab"]
        answers = [threads.submit(script, server, code, model="pair") for code in codes]
        until(lambda: (folder / "a.held").exists() and (folder / "b.held").exists())
        assert server.ask("/v2/models/pair/ready").status == 200  # A busy model is still ready.
        for name in "ab":
            (folder / f"{name}.released").touch()
        pids, arguments, folders = zip(*(result_of(answer.result()) for answer in answers), strict=True)
    assert len(set(pids)) == 2
    assert set(folders) == {str(folder / "1")}
    for args in arguments:
        assert json.loads(args.pop("model_config")) == server.ask("/v2/models/pair/config").json
    shared = {"model_name": "pair", "model_version": "1", "model_repository": str(folder)}
    keys = "model_instance_name", "model_instance_kind", "model_instance_device_id"
    assert sorted(arguments, key=lambda args: args["model_instance_name"]) == [
        shared | dict(zip(keys, own, strict=True)) for own in [("pair_0_0", "CPU", "0"), ("pair_1_0", "GPU", "3")]
    ]


def test_a_request_has_its_id_outputs_and_parameters_and_a_response_its_own(server):
    code = "result = [request.request_id(), sorted(request.requested_output_names()), json.loads(request.parameters())]"
    answer = script(server, code, id="r7", parameters={"temperature": 0.5, "priority": 1})
    assert result_of(answer) == ["r7", ["result"], {"temperature": 0.5}]
    answer = script(server, "responses = [pb_utils.InferenceResponse(parameters={'cached': True})]")
    assert answer.json["parameters"] == {"cached": True}


def test_neither_the_host_nor_a_numpy_model_loads_torch(server):
    assert result_of(script(server, "import sys; result = 'torch' in sys.modules", model="pair")) is False
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_a_models_stub_loads_neither_the_config_parser_nor_the_front_end(server):
    loaded = result_of(script(server, "import sys; result = list(sys.modules)", model="pair"))
    assert "numpy" in loaded
    assert {"google.protobuf", "grpc", "pydantic", "starlette", "tritonclient"}.isdisjoint(loaded)


def test_records_reach_the_console_with_the_models_file_line_and_request(server, repository):
    script(server, "self.speak('first')", id="r1")
    server.shows("plain first 100%s")
    for level, word in ("INFO", "info"), ("WARNING", "warn"), ("ERROR", "error"), ("WARNING", "plain"):
        line = line_of(repository, f'"{word} ')
        assert re.search(
            rf"{level} +stub-0 model\.py:{line} \[model=script request_id=r1\] {word} first", server.console
        )
    assert "verbose first" not in server.console


def test_a_client_switches_each_level_on_and_off(server, client):
    before = client.get_log_settings()
    assert client.update_log_settings({"log_verbose_level": 1, "log_info": False})["log_verbose_level"] == 1
    script(server, "self.speak('second')")
    assert client.update_log_settings(before) == before
    script(server, "self.speak('third')")
    server.shows("plain third")
    shown = [text in server.console for text in ("verbose second", "info second", "verbose third", "info third")]
    assert shown == [True, False, False, True]


def test_metrics_of_every_kind_appear_under_their_own_names(server):
    code = """if True:
        Family = pb_utils.MetricFamily
        Family("spent_ns", "Time spent.", Family.COUNTER).Metric({"step": 'a"b'}).increment(2.5)
        gauge = Family(name="depth", description="Depth.", kind=Family.GAUGE).Metric()
        gauge.set(10)
        gauge.increment(-3)
        histogram = Family("size", "Size.", Family.HISTOGRAM).Metric(labels={}, buckets=[1, 10])
        for value in 1, 5, 50:
            histogram.observe(value)
        result = gauge.value()
    """
    assert result_of(script(server, code)) == 7
    page = server.ask("/metrics").body.decode()
    assert '# TYPE spent_ns counter\nspent_ns{step="a\\"b"} 2.5\n' in page
    assert "# TYPE depth gauge\ndepth 7.0\n" in page
    found = samples(server)
    assert [found["size_bucket", ("le", bound)] for bound in ("1.0", "10.0", "+Inf")] == [1, 2, 3]
    assert (found["size_count",], found["size_sum",]) == (3, 56)


def test_stubs_share_a_counter_and_it_outlives_them(server):
    make = "counter = pb_utils.MetricFamily('shared_total', '', pb_utils.MetricFamily.COUNTER).Metric()\n"
    with ThreadPoolExecutor() as threads:
        code = make + "for _ in range(3000): counter.increment(1)"
        list(threads.map(lambda model: result_of(script(server, code, model=model)), ["pair", "pair", "script"]))
    assert script(server, make + "counter.increment(1); os.kill(os.getpid(), 9)").status == 503
    assert result_of(script(server, make + "result = counter.value()")) == samples(server)["shared_total",] == 9001


def test_a_response_parameter_that_json_cannot_hold_gives_a_500(server):
    answer = script(server, "responses = [pb_utils.InferenceResponse(parameters={'half': chr(0xD800)})]")
    assert answer.status == 500
    assert "parameters cannot be sent as JSON" in answer.error


def test_the_server_counts_requests_by_status(server):
    labels = ("model", "automatic"), ("version", "1")
    key = ("pbbackend_requests_total", labels[0], ("status", "400"), labels[1])
    before = samples(server).get(key, 0)
    server.ask("/v2/models/automatic/infer", {})
    found = samples(server)
    assert found[key] == before + 1
    assert (found["pbbackend_stubs_ready", *labels], found["pbbackend_stub_restarts_total", *labels]) == (1, 0)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("F('misused', '', F.COUNTER).Metric().increment(-1)", "a counter can only go up"),
        ("F('misused', '', F.COUNTER).Metric().set(1)", "a counter has no set()"),
        ("F('misused', '', F.COUNTER); F('misused', '', F.GAUGE)", "is already a counter"),
        ("F('misused', '', F.COUNTER).Metric({'a b': 'c'})", "cannot name a label"),
        ("F('two words', '', F.GAUGE)", "cannot name a metric"),
        ("F('pbbackend_stubs_ready', '', F.GAUGE)", "cannot name a metric"),
        ("F('unsorted', '', F.HISTOGRAM).Metric(buckets=[2, 1])", "buckets must rise"),
        ("F('unsorted', '', F.HISTOGRAM).Metric()", "needs buckets"),
        ("F('misused', '', F.COUNTER).Metric({'a': 'x' * (5 << 20)})", "4 MiB for metrics are full"),
        ("pb_utils.Tensor('t', [1])", "tensor 't' needs a numpy array"),
        ("pb_utils.Tensor('t', np.array([1j]))", "tensor 't' has dtype complex128"),
        ("request.inputs()[0].to_dlpack()", "DLPack cannot carry"),
    ],
)
def test_misuse_raises_triton_model_exception(server, code, message):
    answer = script(server, f"F = pb_utils.MetricFamily; {code}")
    assert answer.status == 500
    assert "TritonModelException" in answer.error
    assert message in answer.error


def test_tensors_pass_through_dlpack_without_torch(server):
    code = """if True:
        tensor = pb_utils.Tensor("t", np.arange(6, dtype=np.int16).reshape(2, 3).T)
        again = pb_utils.Tensor.from_dlpack("u", tensor.to_dlpack())
        result = [np.from_dlpack(again).tolist(), again.shape(), again.triton_dtype(), again.is_cpu()]
    """
    assert result_of(script(server, code, model="pair")) == [[[0, 3], [1, 4], [2, 5]], [3, 2], 7, True]


def test_tensors_pass_through_dlpack_to_and_from_torch(server):
    code = """if True:
        import torch
        from torch.utils.dlpack import from_dlpack, to_dlpack
        result = []
        for dtype in torch.float32, torch.bfloat16, torch.bool:
            original = torch.tensor([0, 1.5, -2]).to(dtype)
            for source in original, to_dlpack(original):
                tensor = pb_utils.Tensor.from_dlpack("t", source)
                for back in from_dlpack(tensor), from_dlpack(tensor.to_dlpack()):
                    result.append(back.dtype == dtype and torch.equal(back, original))
    """
    assert result_of(script(server, code)) == [True] * 12


@pytest.mark.parametrize(
    ("argument", "status"),
    [
        ("", 500),
        (", E.INVALID_ARG", 400),
        (", E.NOT_FOUND", 404),
        (", code=E.UNAVAILABLE", 503),
        (", E.UNSUPPORTED", 501),
    ],
)
def test_a_triton_error_becomes_its_status(server, argument, status):
    answer = script(
        server, f"E = pb_utils.TritonError; responses = [pb_utils.InferenceResponse(error=E('no'{argument}))]"
    )
    assert (answer.status, answer.json) == (status, {"error": "no"})


def test_an_exception_gives_a_500_and_a_traceback_in_the_log_and_the_stub_lives(server):
    pid = result_of(script(server, "result = os.getpid()"))
    answer = script(server, "self.speak()")
    assert answer.status == 500
    assert "model 'script' raised TypeError" in answer.error
    server.shows(r"execute\(\) raised\n\s+Traceback")
    assert script(server, "raise SystemExit(3)").status == 500
    assert result_of(script(server, "result = os.getpid()")) == pid


@pytest.mark.parametrize("responses", ["None", "[]", "[1]", "[pb_utils.InferenceResponse()] * 2"])
def test_execute_must_give_one_response_a_request(server, responses):
    answer = script(server, f"responses = {responses}")
    assert answer.status == 500
    assert "one InferenceResponse for each request" in answer.error


def test_a_model_is_unready_while_its_is_ready_returns_false(server, client, repository):
    flag = repository / "script" / "unready"
    flag.touch()
    until(lambda: not client.is_model_ready("script"))
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("echo")) == (True, False, True)
    flag.unlink()
    until(client.is_server_ready)
