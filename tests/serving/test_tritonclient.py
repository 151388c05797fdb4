"""The real client against `pbbackend serve`."""

import numpy as np
import pytest
from tritonclient.http import InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from support.serving_models import DATATYPES


def tensor(name, array, *, binary=True):
    return InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


def extremes(datatype):
    dtype = np.dtype(triton_to_np_dtype(datatype))
    if datatype == "BYTES":
        values = [b"", b"plain", "ünï\U0001f600".encode(), b"nul\0", b'"\\\n', b"x" * 300]
    elif datatype == "BOOL":
        values = [True, False, False, True, True, False]
    elif dtype.kind in "iu":
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 2, np.iinfo(dtype).max - 1]
    else:
        values = [-0.0, 0.1, 3e38 if datatype == "BF16" else np.finfo(dtype).max, np.inf, -np.inf, np.nan]
    return np.array(values, dtype).reshape(2, 3)


def assert_identical(actual, expected):
    if expected.dtype == object:  # The client gives text for what came as JSON.
        actual = np.array([[x.encode() if isinstance(x, str) else x for x in row] for row in actual], object)
        assert actual.tolist() == expected.tolist()
    else:
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize(
    ("datatype", "binary_in"),
    # The client itself refuses to send BF16 as JSON.
    [(datatype, binary) for datatype in DATATYPES for binary in (True, False) if binary or datatype != "BF16"],
)
def test_every_data_type_comes_back_bit_for_bit(client, datatype, binary_in, binary_out):
    array = extremes(datatype)
    inputs, outputs = [tensor(datatype, array, binary=binary_in)], [InferRequestedOutput(datatype, binary_out)]
    result = client.infer("echo", inputs, outputs=outputs)
    assert ("data" not in result.get_output(datatype)) == binary_out
    assert result.get_output(datatype)["datatype"] == datatype
    assert_identical(result.as_numpy(datatype), array)


def test_all_types_at_once_with_json_among_the_binary(client):
    inputs = [tensor(name, extremes(name), binary=name not in ("INT8", "FP32")) for name in DATATYPES]
    result = client.infer("echo", inputs, request_id="mixed")
    assert result.get_response()["id"] == "mixed"
    for name in DATATYPES:
        assert_identical(result.as_numpy(name), extremes(name))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("datatype", ["FP32", "BYTES", "BOOL"])
def test_an_empty_tensor_keeps_its_shape(client, datatype, binary):
    inputs = [tensor(datatype, np.empty((0, 3), triton_to_np_dtype(datatype)), binary=binary)]
    result = client.infer("echo", inputs, outputs=[InferRequestedOutput(datatype, binary)])
    assert result.as_numpy(datatype).shape == (0, 3)


def test_bytes_that_are_not_text_need_binary(client):
    inputs = [tensor("BYTES", np.array([[b"\xff\0\xfe"]], object))]
    assert client.infer("echo", inputs).as_numpy("BYTES").tolist() == [[b"\xff\0\xfe"]]
    with pytest.raises(InferenceServerException, match=r"\[400\] output 'BYTES' .* ask for binary_data"):
        client.infer("echo", inputs, outputs=[InferRequestedOutput("BYTES", binary_data=False)])


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_a_large_tensor_comes_back_whole(client, compression):
    array = np.arange(300_000, dtype=np.int64).reshape(500, -1) % 1009
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    assert_identical(client.infer("echo", [tensor("INT64", array)], **options).as_numpy("INT64"), array)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_the_client_is_told_that_its_body_is_too_large(client, compression):
    inputs = [tensor("UINT8", np.zeros((5, 1 << 20), np.uint8))]
    with pytest.raises(InferenceServerException, match=r"\[413\].*4,194,304"):
        client.infer("echo", inputs, request_compression_algorithm=compression)
    assert client.is_server_live()


def test_the_example_gives_only_the_outputs_asked_for(client):
    a, b = np.arange(8, dtype=np.float32).reshape(2, 4), np.ones((2, 4), np.float32)
    result = client.infer("add_sub", [tensor("B", b), tensor("A", a)], outputs=[InferRequestedOutput("DIFFERENCE")])
    assert_identical(result.as_numpy("DIFFERENCE"), a - b)
    assert result.as_numpy("SUM") is None


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("add_sub", "1")
    assert not client.is_model_ready("add_sub", "2")
    assert not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("add_sub") == {
        "name": "add_sub",
        "versions": ["1"],
        "platform": "python",
        "inputs": [{"name": name, "datatype": "FP32", "shape": [-1, 4]} for name in "AB"],
        "outputs": [{"name": name, "datatype": "FP32", "shape": [-1, 4]} for name in ("SUM", "DIFFERENCE")],
    }
    config = client.get_model_config("add_sub")
    assert (config["max_batch_size"], config["input"][0]["dims"], config["instance_group"][0]["count"]) == (8, [4], 2)
    assert {"name": "add_sub", "version": "1", "state": "READY"} in client.get_model_repository_index()


def test_the_highest_version_answers_unless_another_is_named(client):
    inputs = [tensor("x", np.array([3], np.int32))]
    assert client.get_model_metadata("versioned")["versions"] == ["2", "10"]
    for asked, used in ("", 10), ("2", 2):
        result = client.infer("versioned", inputs, model_version=asked)
        assert (result.get_response()["model_version"], result.as_numpy("y").tolist()) == (str(used), [3 * used])
    with pytest.raises(InferenceServerException, match=r"\[404\].*no version '1': it has 2, 10"):
        client.infer("versioned", inputs, model_version="1")


def test_an_async_model_with_no_config_file_completes_its_own(client):
    config = client.get_model_config("automatic")
    assert (config["max_batch_size"], config["dynamic_batching"]["preferred_batch_size"]) == (4, [4])
    result = client.infer("automatic", [tensor("x", np.array([[1, 2]], np.int32))])
    assert result.as_numpy("y").tolist() == [[11, 21]]


def test_unsupported_extensions_are_named(client):
    inputs = [tensor("FP32", np.zeros((1, 2), np.float32))]
    with pytest.raises(InferenceServerException, match="input 'FP32' asks for the shared-memory extension"):
        client.infer("echo", [inputs[0].set_shared_memory("region", 8)])
    with pytest.raises(InferenceServerException, match="asks for the trace extension"):
        client.get_trace_settings()
