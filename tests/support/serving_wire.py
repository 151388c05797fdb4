"""Models that show what arrived over the wire, and clients that send it. They load in Triton too."""

import json
from pathlib import Path

import grpc
from google.protobuf import text_format
from tritonclient.grpc import service_pb2, service_pb2_grpc

from support.serving import WAIT_S, write_model

_HEAD = 'backend: "python" instance_group { kind: KIND_CPU }\n'
_TEXT = """
    input { name: "text" data_type: TYPE_STRING dims: 1 }
    output { name: "text" data_type: TYPE_STRING dims: 1 }
"""
_TENSORS = {"s": "STRING dims: -1", "f": "FP32 dims: -1", "u": "UINT8 dims: -1", "b": "BOOL dims: 1"}
_TENSORS["pairs"] = "INT32 dims: [2, -1]"

# Gives back its inputs. It can also fail with the code in the parameter "fail", describe the request, or wait to be
# cancelled or released.
_MIRROR = """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.answer(request, json.loads(request.parameters())) for request in requests]

        def answer(self, request, parameters):
            here = pathlib.Path(__file__).parents[1]
            if name := parameters.get("hold"):
                (here / f"{name}.held").touch()
                while not (here / f"{name}.released").exists():
                    if request.is_cancelled():
                        (here / f"{name}.cancelled").touch()
                        break
                    time.sleep(0.002)
            if code := parameters.get("fail"):
                return pb_utils.InferenceResponse(error=pb_utils.TritonError("no", getattr(pb_utils.TritonError, code)))
            if parameters.pop("describe", False):
                shapes = {each.name(): each.as_numpy().shape for each in request.inputs()}
                text = json.dumps({"id": request.request_id(), "parameters": parameters, "shapes": shapes})
                array = np.array(text, object, ndmin=2 if here.name == "rows" else 1)
                return pb_utils.InferenceResponse([pb_utils.Tensor("s", array)])
            return pb_utils.InferenceResponse(request.inputs())
"""

# Responds to each letter of its text. A capital is also the last, "e" is an error, and "." is the bare final mark.
# A text that starts with "*" is answered until it is cancelled.
_LETTERS = """
    def response(text):
        if text in "eE":
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("no"))
        return pb_utils.InferenceResponse([pb_utils.Tensor("text", np.array([text], object))])

    class TritonPythonModel:
        def execute(self, requests):
            [request] = requests
            text, sender = request.inputs()[0].as_numpy()[0].decode(), request.get_response_sender()
            if text.startswith("*"):
                while not sender.is_cancelled():
                    sender.send(response("x" * 30_000))
                (pathlib.Path(__file__).parents[1] / f"{text[1:]}.cancelled").touch()
                text = "."
            for letter in text:
                sender.send(None if letter == "." else response(letter), flags=int(letter == "." or letter.isupper()))
"""


def write_wire_models(repository: Path, *, batched: bool = False) -> Path:
    def config(tensors: dict[str, str]) -> str:
        entries = [f'name: "{name}" data_type: TYPE_{rest}' for name, rest in tensors.items()]
        return _HEAD + "".join(f"input {{ {each} optional: true }} output {{ {each} }}\n" for each in entries)

    labelled = config(_TENSORS).replace('output { name: "f"', 'output { label_filename: "labels.txt" name: "f"')
    (write_model(repository, "mirror", labelled, _MIRROR) / "labels.txt").write_text("apple\npear\n")
    write_model(repository, "letters", _HEAD + "model_transaction_policy { decoupled: true }" + _TEXT, _LETTERS)
    if batched:
        write_model(repository, "rows", "max_batch_size: 4 " + config({name: _TENSORS[name] for name in "sf"}), _MIRROR)
    return repository


def events(body: bytes) -> list[dict]:
    *whole, rest = body.decode().split("\n\n")
    assert rest == ""
    assert all(event.startswith("data: ") for event in whole)
    return [json.loads(event.removeprefix("data: ")) for event in whole]


def message(text: str):
    return text_format.Parse(text, service_pb2.ModelInferRequest())


def letters(text: str, more: str = ""):
    entry = f'name: "text" datatype: "BYTES" shape: 1 contents {{ bytes_contents: "{text}" }}'
    return message(f'model_name: "letters" id: "{text}" inputs {{ {entry} }} {more}')


def mirror(id: str = "", *, size: int = 1, **parameters: str):
    request = message(f'model_name: "mirror" id: "{id}" inputs {{ name: "u" datatype: "UINT8" shape: {size} }}')
    request.raw_input_contents.append(bytes(size))
    for name, value in parameters.items():
        request.parameters[name].string_param = value
    return request


def grpc_channel(port: int) -> grpc.Channel:
    """Each has a connection of its own."""
    options = {"grpc.use_local_subchannel_pool": 1, "grpc.enable_http_proxy": 0}
    return grpc.insecure_channel(f"127.0.0.1:{port}", list(options.items()))


def stub_of(channel: grpc.Channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def failure(call, *args, **options) -> tuple[str, str]:
    """The name of the status with which a unary call fails, and its message."""
    error = call.future(*args, timeout=WAIT_S, **options).exception()
    assert error is not None
    return error.code().name, error.details()
