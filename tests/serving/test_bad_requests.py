import json
import struct

import pytest

from support.serving import Answer, write_model
from support.serving_models import SCRIPT, SCRIPT_CONFIG, script

ECHO, ADD_SUB = "/v2/models/echo/infer", "/v2/models/add_sub/infer"
HEAD_LENGTH = "Inference-Header-Content-Length"


def entry(name, shape=(1, 4), data=(1, 2, 3, 4), datatype="FP32"):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (entry("B", [1, 3], [1, 2, 3]), "input 'B' has shape [1, 3], but the model takes [-1, 4]"),
        (entry("B", [4]), "input 'B' has shape [4], but"),
        (entry("B", [-1, 4]), "input 'B' has shape [-1, 4], but"),
        (entry("B", [1.0, 4]), "input 'B' has shape [1.0, 4], but"),
        (entry("B", "1,4"), "input 'B' has '1,4' as its \"shape\", which must be a list"),
        (entry("B", datatype="FP64"), "input 'B' has datatype 'FP64', but the model takes FP32"),
        (entry("B", datatype=None), "input 'B' has no \"datatype\""),
        (entry("B", data=[1, 2, 3]), "input 'B' has 3 elements, but shape [1, 4] takes 4"),
        (entry("B", data=[[1, 2], [3]]), "input 'B' has 3 elements, but shape [1, 4] takes 4"),
        (entry("B", data=[[1, 2], [], [3]]), "input 'B' has an empty list among its elements"),
        (entry("B", data=[1, 2, 3, "NaN"]), "input 'B' holds 'NaN', which is not FP32"),
        (entry("B", data=[1, 2, 3, {}]), "input 'B' holds an object, which is not FP32"),
        (entry("B", data=[1, 2, 3, "4"]), "input 'B' holds '4', which is not FP32"),
        (entry("B", data=[1, 2, 3, None]), "input 'B' holds None"),
        (entry("B", data=7), "input 'B' has 7 as its \"data\""),
        (entry("B", [2, 4], [0] * 8), "input 'B' has a batch of 2, but input 'A' has one of 1"),
        (entry("B", [9, 4], [0] * 36), "input 'B' has a batch of 9, but the model takes from 1 to 8"),
        ({"name": "B", "datatype": "FP32", "shape": [1, 4]}, "input 'B' must have either"),
        (entry("A"), "input 'A' is listed twice"),
        (entry("C"), "the model has no input 'C': it has 'A', 'B'"),
        (entry("B", datatype="FLOAT"), "input 'B' has datatype 'FLOAT', but it must be one of BOOL,"),
        (entry("B", [1] * 65), "a shape must be at most 64 whole numbers"),
        (entry("B") | {"parameters": 1}, "input 'B' has 1 as its \"parameters\", which must be an object"),
        (entry("B") | {"parameters": {"binary_data_size": "1"}}, "input 'B' has '1' as its \"binary_data_size\""),
        (entry("B") | {"parameters": {"binary_data_size": 0}}, "input 'B' must have either"),
        (entry(5), 'an input has 5 as its "name", which must be a string'),
        ({"shape": [1]}, 'an input has no "name"'),
        (None, "input 'B' is missing"),
        ("B", "an input must be an object"),
    ],
)
def test_a_wrong_tensor_gets_a_400_that_names_it(server, second, message):
    answer = server.ask(ADD_SUB, {"inputs": [entry("A"), *([second] if second else [])]})
    assert answer.status == 400
    assert message in answer.error


@pytest.mark.parametrize(
    ("datatype", "value"),
    [
        ("UINT8", 256),
        ("UINT64", -1),
        ("INT64", 1 << 63),
        ("INT32", 1.5),
        ("INT32", True),
        ("BOOL", 2),
        ("FP16", 1e10),
        ("BF16", 1e39),
        ("FP64", 10**400),
        ("BYTES", 5),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_value_that_its_type_cannot_hold_is_refused_and_not_converted(server, datatype, value):
    answer = server.ask(ECHO, {"inputs": [entry(datatype, [1, 1], [value], datatype)]})
    assert answer.status == 400
    assert answer.error.startswith(f"input '{datatype}' holds")


def test_a_byte_order_mark_and_null_keys_are_accepted(server):
    request = {"id": None, "parameters": None, "outputs": None, "inputs": [entry("FP32") | {"parameters": None}]}
    answer = server.ask(ECHO, json.dumps(request).encode("utf-8-sig"))
    assert answer.json["outputs"] == [entry("FP32", [1, 4], [1, 2, 3, 4])]


def test_nested_data_and_bf16_are_taken_as_json(server):
    answer = server.ask(ECHO, {"inputs": [entry("BF16", [2, 2], [[1, 2.5], [3, -4]], "BF16")]})
    assert answer.json["outputs"] == [entry("BF16", [2, 2], [1, 2.5, 3, -4], "BF16")]


@pytest.mark.parametrize(
    ("datatype", "shape", "size", "data", "message"),
    [
        ("FP32", [1, 2], 7, bytes(7), "input 'FP32' has 7 bytes, but shape [1, 2] of FP32 takes 8"),
        ("FP32", [1, 2], 8, bytes(4), "input 'FP32' has binary_data_size 8, but the body has 4 bytes left"),
        ("FP32", [1, 2], -8, bytes(8), "input 'FP32' has binary_data_size -8"),
        ("FP32", [1, 2], 8, bytes(11), "3 bytes left over after input 'FP32'"),
        ("FP32", [1 << 40, 1 << 40], 8, bytes(8), "input 'FP32' has 8 bytes"),
        ("FP32", [0, 1 << 62], 0, b"", "input 'FP32' has shape"),
        ("BYTES", [1, 1], 6, struct.pack("<I", 3) + b"ab", "input 'BYTES' ends in the middle of element 0"),
        ("BYTES", [1, 2], 6, bytes(6), "input 'BYTES' ends in the middle of element 1"),
        ("BYTES", [1, 2], 4, bytes(4), "input 'BYTES' has 1 elements, but shape [1, 2] takes 2"),
    ],
)
def test_a_wrong_binary_length_gets_a_400_that_names_the_tensor(server, datatype, shape, size, data, message):
    tensor = {"name": datatype, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [tensor]}).encode()
    answer = server.ask(ECHO, head + data, {HEAD_LENGTH: str(len(head))})
    assert answer.status == 400
    assert message in answer.error


def test_a_body_with_no_json_is_one_sample_of_the_only_input(server):
    def raw(model, body):
        return server.ask(f"/v2/models/{model}/infer", body, {HEAD_LENGTH: "0"})

    data = struct.pack("<6h", *range(6))
    answer = raw("rows", data).body
    assert answer.endswith(data)
    assert json.loads(answer.removesuffix(data))["outputs"] == [
        {"name": "x", "datatype": "INT16", "shape": [1, 3, 2], "parameters": {"binary_data_size": 12}}
    ]
    assert raw("script", b"result = 6 * 7").body.endswith(struct.pack("<I", 2) + b"42")
    assert raw("rows", data[:-2]).error == "input 'x' has 10 bytes, but shape [1, 2, 2] of INT16 takes 8"


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (b"", {}, 400, "not valid JSON"),
        (b"\xff{", {}, 400, "not valid JSON in UTF-8"),
        ("{}".encode("utf-16"), {}, 400, "not valid JSON in UTF-8"),
        (rb'{"id": "\ud800"}', {}, 400, "not valid JSON in UTF-8"),
        (b'{"parameters": {"binary_data_output": 1}}', {}, 400, "must be true or false"),
        (b"[" * 100_000, {}, 400, "not valid JSON"),
        (b"[]", {}, 400, "must be a JSON object"),
        (b'{"inputs": {}}', {}, 400, "must be a list"),
        (b'{"id": 5}', {}, 400, "must be a string"),
        (b'{"outputs": [{"name": "absent"}]}', {}, 400, "no output 'absent'"),
        (b"{}", {HEAD_LENGTH: "3"}, 400, "the body has only 2 bytes"),
        (b"{}", {HEAD_LENGTH: "-1"}, 400, "must be a whole number"),
        (b"{}", {HEAD_LENGTH: "0"}, 400, "needs a model with one input, but this has 14"),
        (b"{}", {"Content-Encoding": "gzip"}, 400, "cannot be decompressed"),
        (b"{}", {"Content-Encoding": "br"}, 415, "'br' is not supported"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_malformed_body_is_explained(server, body, headers, status, message):
    answer = server.ask(ECHO, body, headers)
    assert answer.status == status
    assert message in answer.error


@pytest.mark.parametrize(
    ("header", "value", "sent"),
    [("Content-Length", str(1 << 40), b""), ("Transfer-Encoding", "chunked", b"400001\r\n" + bytes(0x400001))],
    ids=["stated", "chunked"],
)
def test_a_body_past_the_limit_is_refused_before_it_has_all_been_sent(server, header, value, sent):
    with server.connect() as connection:
        connection.putrequest("POST", ECHO)
        connection.putheader(header, value)
        connection.endheaders(sent)
        response = connection.getresponse()
        answer = Answer(response.status, response.read())
    assert answer.status == 413
    assert "4,194,304" in answer.error


def test_no_request_reaches_a_model_outside_the_repository(server, repository):
    outside = write_model(repository.parent, "outside", SCRIPT_CONFIG, SCRIPT)
    encoded = str(outside).replace("/", "%2F")
    for name in "..", "../outside", "..%2Foutside", encoded, "script/versions/..%2F..%2Foutside%2F1", "script%00":
        assert script(server, "result = 1", model=name).status == 404
        assert server.ask(f"/v2/models/{name}/config").status == 404


def test_no_request_chooses_a_log_file(server, tmp_path):
    answer = server.ask("/v2/logging", {"log_info": False, "log_file": str(tmp_path / "chosen.log")})
    assert (answer.status, list(tmp_path.iterdir())) == (400, [])
    assert server.ask("/v2/logging").json["log_info"] is True


@pytest.mark.parametrize("change", [{"log_info": 1}, {"log_verbose_level": -1}, {"log_verbose_level": "1"}, {"x": 1}])
def test_a_wrong_log_setting_is_named(server, change):
    answer = server.ask("/v2/logging", change)
    assert answer.status == 400
    assert next(iter(change)) in answer.error
