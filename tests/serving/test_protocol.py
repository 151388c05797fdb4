"""The protocols, as Triton's clients see them. Every test here also passes against the real Triton."""

import json
import queue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from support.logs import until
from support.serving import WAIT_S, either_server
from support.serving_wire import events, failure, grpc_channel, letters, message, mirror, stub_of, write_wire_models

CODES = {  # A TritonError's code, with its status in HTTP and in gRPC.
    "UNKNOWN": (400, "UNKNOWN"),
    "INTERNAL": (500, "INTERNAL"),
    "NOT_FOUND": (404, "NOT_FOUND"),
    "INVALID_ARG": (400, "INVALID_ARGUMENT"),
    "UNAVAILABLE": (503, "UNAVAILABLE"),
    "UNSUPPORTED": (501, "UNIMPLEMENTED"),
    "ALREADY_EXISTS": (400, "ALREADY_EXISTS"),
    "CANCELLED": (400, "CANCELLED"),
}
EMPTY_FINAL = 'parameters { key: "triton_enable_empty_final_response" value { bool_param: true } }'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocol")
    repository = write_wire_models(folder / "models", batched=True)
    with either_server(folder, repository, "--model-control-mode=explicit", "--load-model=*") as host:
        yield host


@pytest.fixture(scope="module")
def stub(server):
    with grpc_channel(server.grpc_port) as channel:
        yield stub_of(channel)


@pytest.fixture(params=["http", "grpc"])
def library(request):
    return getattr(tritonclient, request.param)


@pytest.fixture
def client(server, library):
    port = server.port if library is tritonclient.http else server.grpc_port
    with library.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield client


def tensor(library, name, values, dtype):
    array = np.array(values, dtype)
    datatype = tritonclient.utils.np_to_triton_dtype(array.dtype)
    return library.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)


def as_json(library):
    return {} if library is tritonclient.http else {"as_json": True}


def test_health_metadata_and_config(library, client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("rows", "1")) == (True,) * 3
    assert (client.is_model_ready("absent"), client.is_model_ready("rows", "2")) == (False, False)
    assert {"classification", "statistics"} <= set(client.get_server_metadata(**as_json(library))["extensions"])
    metadata = client.get_model_metadata("rows", **as_json(library))
    assert (metadata["versions"], metadata["platform"]) == (["1"], "python")
    inputs = {each["name"]: (each["datatype"], list(map(int, each["shape"]))) for each in metadata["inputs"]}
    assert inputs == {"s": ("BYTES", [-1, -1]), "f": ("FP32", [-1, -1])}
    config = client.get_model_config("letters", **as_json(library))
    assert config.get("config", config)["model_transaction_policy"] == {"decoupled": True}
    assert not client.get_system_shared_memory_status(**as_json(library))
    client.unregister_system_shared_memory()


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tensors_come_back_as_they_went(library, client, compression):
    large, strings = np.arange(300_000, dtype=np.float32), [b"\xff\0", b"", "é".encode()]
    inputs = [tensor(library, "f", large, np.float32), tensor(library, "s", strings, object)]
    keys = ["request_compression_algorithm", "response_compression_algorithm"]
    options = dict.fromkeys(keys if library is tritonclient.http else ["compression_algorithm"], compression)
    result = client.infer("mirror", inputs, **options)
    assert np.array_equal(result.as_numpy("f"), large)
    assert result.as_numpy("s").tolist() == strings


def test_a_model_gets_the_id_and_the_parameters(library, client):
    parameters = {"count": -3, "word": "é", "share": 0.5, "flag": False}
    inputs = [tensor(library, "b", [True], bool)]
    result = client.infer("mirror", inputs, request_id="r", priority=1, parameters=parameters | {"describe": True})
    assert json.loads(result.as_numpy("s")[0]) == {"id": "r", "parameters": parameters, "shapes": {"b": [1]}}
    with pytest.raises(InferenceServerException, match="reserved"):
        client.infer("mirror", inputs, parameters={"triton_mine": 1})


@pytest.mark.parametrize(
    ("model", "name", "values", "count", "expected"),
    [
        ("mirror", "f", [1, 5.5, 2, -2], 9, ["5.500000:1:pear", "2.000000:2", "1.000000:0:apple", "-2.000000:3"]),
        ("mirror", "u", [0, 255, 7], 2, ["255:1", "7:2"]),
        ("mirror", "pairs", [[-(1 << 31), 5], [3, 4]], 2, ["5:1", "4:3"]),
        ("rows", "f", [[1, 5], [7, 4]], 1, [["5.000000:1"], ["7.000000:0"]]),
    ],
)
def test_classification_gives_the_best_classes(library, client, model, name, values, count, expected):
    inputs = [tensor(library, name, values, {"f": np.float32, "u": np.uint8, "pairs": np.int32}[name])]
    result = client.infer(model, inputs, outputs=[library.InferRequestedOutput(name, class_count=count)])
    assert result.as_numpy(name).astype(str).tolist() == expected


def test_statistics_count_rows_and_executions(library, client):
    def counts():
        [entry] = client.get_inference_statistics("rows", **as_json(library))["model_stats"]
        return np.array([int(entry.get(key, 0)) for key in ("inference_count", "execution_count")])

    before = counts()
    client.infer("rows", [tensor(library, "f", [[1], [2], [3]], np.float32)])
    until(lambda: (counts() - before).tolist() == [3, 1])
    everything = client.get_inference_statistics(**as_json(library))["model_stats"]
    assert sorted(entry["name"] for entry in everything) == ["letters", "mirror", "rows"]


def test_a_client_unloads_and_loads_a_model(server, stub):
    def ready():
        return sorted(each.name for each in stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True)).models)

    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        client.unload_model("rows")
        until(lambda: ready() == ["letters", "mirror"])
        assert server.ask("/v2/repository/models/rows/load", b"").status == 200
        assert ready() == ["letters", "mirror", "rows"]
        client.load_model("rows")
        for name in ["absent"] if server.is_triton else ["absent", "../models/rows"]:  # Triton follows a path.
            with pytest.raises(InferenceServerException):
                client.load_model(name)
    assert failure(stub.RepositoryIndex, service_pb2.RepositoryIndexRequest(repository_name="x"))[0] == "UNIMPLEMENTED"


def test_log_settings_are_the_same_over_both(server):
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        assert client.update_log_settings({"log_warning": False}).settings["log_warning"].bool_param is False
        assert server.ask("/v2/logging").json["log_warning"] is False
        server.ask("/v2/logging", {"log_warning": True})
        assert client.get_log_settings().settings["log_warning"].bool_param is True


@pytest.mark.parametrize("code", CODES)
def test_a_models_error_keeps_its_code(server, stub, code):
    answer = server.ask("/v2/models/mirror/infer", {"inputs": [], "parameters": {"fail": code}})
    assert (answer.status, answer.json) == (CODES[code][0], {"error": "no"})
    assert failure(stub.ModelInfer, mirror(fail=code)) == (CODES[code][1], "no")


def test_what_does_not_exist_or_cannot_be_served_has_tritons_status(server, stub):
    statuses = {"absent": 404, "absent/ready": 400, "absent/stats": 400, "rows/versions/7": 404, "rows/infer": 405}
    assert {path: server.ask(f"/v2/models/{path}").status for path in statuses} == statuses
    statuses = {"absent/infer": 404, "absent/generate_stream": 404, "letters/infer": 501}
    assert {path: server.ask(f"/v2/models/{path}", {"inputs": []}).status for path in statuses} == statuses
    assert failure(stub.ModelInfer, message('model_name: "absent"'))[0] == "NOT_FOUND"
    assert failure(stub.ModelInfer, letters("A"))[0] == "UNIMPLEMENTED"


def test_json_may_be_nested_in_any_way_and_hold_what_is_not_finite(server):
    inputs = [
        {"name": "f", "datatype": "FP32", "shape": [3], "data": [float("nan"), [float("-inf"), 0.5]]},
        {"name": "s", "datatype": "BYTES", "shape": [3], "data": [["NaN", 'a, "b]'], "\\"]},
    ]
    outputs = server.ask("/v2/models/mirror/infer", {"inputs": inputs}).json["outputs"]
    assert {each["name"]: repr(each["data"]) for each in outputs} == {
        "f": "[nan, -inf, 0.5]",
        "s": repr(["NaN", 'a, "b]', "\\"]),
    }


def test_grpc_takes_typed_contents(stub):
    entries = {
        "f": ('"FP32" shape: 2 contents { fp32_contents: [1, 2.5] }', np.array([1, 2.5], np.float32).tobytes()),
        "u": ('"UINT8" shape: 2 contents { uint_contents: [1, 255] }', b"\1\xff"),
        "b": ('"BOOL" shape: 1 contents { bool_contents: true }', b"\1"),
        "s": ('"BYTES" shape: 2 contents { bytes_contents: ["a", ""] }', b"\1\0\0\0a\0\0\0\0"),
    }
    inputs = "".join(f'inputs {{ name: "{name}" datatype: {text} }}' for name, (text, _) in entries.items())
    response = stub.ModelInfer(message(f'model_name: "mirror" id: "r" {inputs}'))
    assert (response.model_name, response.model_version, response.id) == ("mirror", "1", "r")
    got = dict(zip((each.name for each in response.outputs), response.raw_output_contents, strict=True))
    assert got == {name: data for name, (_, data) in entries.items()}
    for wrong in (
        "fp64_contents: 1 }",
        "uint_contents: [1, 2] }",
        'uint_contents: 1 } } raw_input_contents: "a" inputs {',
    ):
        request = message(f'model_name: "mirror" inputs {{ name: "u" datatype: "UINT8" shape: 1 contents {{ {wrong} }}')
        assert failure(stub.ModelInfer, request)[0] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("model", "given", "expected"),
    [
        ("mirror", {"s": "a", "f": 1, "b": True}, {"s": "a", "f": 1.0, "b": True}),
        ("mirror", {"s": ["a"], "f": [1.5, 2], "u": []}, {"s": "a", "f": [1.5, 2.0], "u": []}),
        ("mirror", {"parameters": {"s": "inner"}, "id": "r"}, {"s": "inner", "id": "r"}),
        ("rows", {"f": list(range(30_000))}, {"f": list(range(30_000))}),
    ],
    ids=["values", "lists", "parameters", "large"],
)
def test_generate_converts_values_and_lists(server, model, given, expected):
    answer = server.ask(f"/v2/models/{model}/generate", given)
    assert answer.json == {"model_name": model, "model_version": "1", **expected}


def test_generate_finds_shapes_and_passes_other_keys_as_parameters(server):
    def described(model, **given):
        return json.loads(server.ask(f"/v2/models/{model}/generate", given | {"describe": True}).json["s"])

    found = described("mirror", pairs=[1, 2, 3, 4, 5, 6], heat=0.5, parameters={"top": 3})
    assert found == {"id": "", "parameters": {"heat": 0.5, "top": 3}, "shapes": {"pairs": [2, 3]}}
    assert described("rows", f=[1, 2, 3])["shapes"] == {"f": [1, 3]}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"pairs": [1, 2, 3]}, "'pairs'"),
        ({"b": [True, True]}, "'b'"),
        ({"stop": ["a"]}, "'stop'"),
        ({"s": "a", "parameters": {"s": "b"}}, "'s'"),
        ({"fail": "INTERNAL"}, "no"),
    ],
)
def test_generate_refuses_what_does_not_fit(server, given, named):
    answer = server.ask("/v2/models/mirror/generate", given)
    assert answer.status == 400
    assert named in answer.error


@pytest.mark.parametrize(
    ("text", "status", "expected"),
    [("ab.", 200, "ab"), ("aB", 200, "aB"), ("aeb.", 200, "a!b"), ("e.", 400, "!"), (".", 200, "")],
)
def test_generate_stream_sends_an_event_for_each_response(server, text, status, expected):
    with server.connect() as connection:
        connection.request("POST", "/v2/models/letters/generate_stream", json.dumps({"text": text}))
        response = connection.getresponse()
        assert (response.status, response.getheader("Content-Type")) == (status, "text/event-stream; charset=utf-8")
        sent = events(response.read())
    identity = {"model_name": "letters", "model_version": "1"}
    assert sent == [{"error": "no"} if letter == "!" else identity | {"text": letter} for letter in expected]


def test_generate_needs_exactly_one_response(server):
    assert server.ask("/v2/models/letters/generate", {"text": "a."}).json["text"] == "a"
    assert "exactly 1 response" in server.ask("/v2/models/letters/generate", {"text": "ab."}).error


def brief(response):
    """Its letter or its error, and whether it is marked as the last."""
    inner = response.infer_response
    text = response.error_message or b"".join(inner.raw_output_contents)[4:].decode()
    return text, inner.parameters["triton_final_response"].bool_param


@pytest.mark.parametrize(
    ("text", "more", "expected"),
    [
        ("a.", "", [("a", False)]),
        ("a.", EMPTY_FINAL, [("a", False), ("", True)]),
        ("aB", EMPTY_FINAL, [("a", False), ("B", True)]),
        ("aeb.", "", [("a", False), ("no", False), ("b", False)]),
        ("aE", "", [("a", False), ("no", True)]),
        (".", "", []),
    ],
    ids=lambda value: "empty final" if value == EMPTY_FINAL else None,
)
def test_a_stream_marks_the_last_response(stub, text, more, expected):
    responses = list(stub.ModelStreamInfer(iter([letters(text, more)]), timeout=WAIT_S))
    assert list(map(brief, responses)) == expected
    assert all(each.infer_response.id == text for each in responses)


def test_an_error_ends_a_stream_only_if_its_client_asks(stub):
    requests = [mirror("a"), mirror("b", fail="NOT_FOUND"), message('model_name: "absent" id: "c"'), mirror("d")]
    responses = stub.ModelStreamInfer(iter(requests), timeout=WAIT_S)
    got = [(each.infer_response.id, bool(each.error_message)) for each in responses]
    assert got == [("a", False), ("b", True), ("c", True), ("d", False)]
    responses = stub.ModelStreamInfer(iter(requests[:2]), timeout=WAIT_S, metadata=[("triton_grpc_error", "true")])
    assert next(responses).infer_response.id == "a"
    assert (responses.code().name, responses.details()) == ("NOT_FOUND", "no")


def test_a_stream_takes_more_requests_than_a_queue_holds(server):
    arrived = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
        client.start_stream(lambda result, error: arrived.put(error or result.get_response().id))
        inputs = [tensor(tritonclient.grpc, "b", [True], bool)]
        for number in range(300):
            client.async_stream_infer("mirror", inputs, request_id=str(number))
        assert [arrived.get(timeout=WAIT_S) for _ in range(300)] == list(map(str, range(300)))


def test_grpcs_own_health_check_says_serving(server):
    with grpc_channel(server.grpc_port) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=WAIT_S) == b"\x08\x01"
