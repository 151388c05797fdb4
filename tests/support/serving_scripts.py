"""Models that run the code which a request carries, and a gRPC client for them. Both work with Triton too."""

import contextlib
import itertools
import json
import queue
import textwrap
from collections import defaultdict
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor

from support.logs import until
from support.serving import WAIT_S, on_triton, write_model

CONFIG = """
    backend: "python"
    input { name: "code" data_type: TYPE_STRING dims: 1 }
    output { name: "result" data_type: TYPE_STRING dims: 1 }
"""
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
TWO_INSTANCES = "instance_group { count: 2 kind: KIND_CPU }\n"

# The code sets `result`, or `response` to return that instead. In a decoupled model it has `send` and `sender`.
_SOURCE = """
    import ast, threading
    FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

    def until(condition):
        while not condition():
            time.sleep(0.002)

    def call(model, code, shape=(1,), **more):
        code = pb_utils.Tensor("code", np.full(shape, code, object))
        return pb_utils.InferenceRequest(model_name=model, inputs=[code], requested_output_names=["result"], **more)

    def read(response):
        if response.has_error():
            return "error: " + response.error().message()
        return next((json.loads(tensor.as_numpy().item()) for tensor in response.output_tensors()), None)

    def value(request, name):
        return pb_utils.get_input_tensor_by_name(request, name).as_numpy().ravel()[0]

    class Script:
        def initialize(self, args):
            self.args, self.config = args, json.loads(args["model_config"])
            self.marks = pathlib.Path(args["model_repository"]).parents[1]
            self.is_decoupled = pb_utils.using_decoupled_model_transaction_policy(self.config)
            self.seen, self.state = [], {}

        def mark(self, name):
            (self.marks / name).touch()

        def hold(self, name):
            self.mark(f"{name}.held")
            until((self.marks / f"{name}.released").exists)

        def answer(self, result):
            shape = [1, 1] if self.config["max_batch_size"] else [1]
            return pb_utils.InferenceResponse([pb_utils.Tensor("result", np.full(shape, json.dumps(result), object))])

        def prepare(self, request, requests):
            scope = globals() | {"self": self, "request": request, "requests": requests, "result": None}
            scope["E"] = pb_utils.TritonError
            if self.is_decoupled:
                sender = scope["sender"] = request.get_response_sender()
                scope["send"] = lambda result, flags=0: sender.send(self.answer(result), flags)
            return compile(value(request, "code"), "code", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope

        def returned(self, scopes):
            responses = [scope.get("response", self.answer(scope["result"])) for scope in scopes]
            return scopes[0].get("responses", None if self.is_decoupled else responses)
"""
SYNC = (
    _SOURCE
    + """
    class TritonPythonModel(Script):
        def execute(self, requests):
            prepared = [self.prepare(request, requests) for request in requests]
            for code, scope in prepared:
                eval(code, scope)
            return self.returned([scope for _, scope in prepared])
"""
)
ASYNC = (
    _SOURCE
    + """
    class TritonPythonModel(Script):
        async def execute(self, requests):
            code, scope = self.prepare(requests[0], requests)
            await (eval(code, scope) or asyncio.sleep(0))
            return self.returned([scope])
"""
)


def differs_from_triton(how):
    """Marks a test of a difference that docs/triton.md lists."""
    return pytest.mark.skipif(on_triton, reason=f"Triton {how}")


def write_script(repository, name, config="", source=SYNC, **options):
    return write_model(repository, name, textwrap.dedent(CONFIG) + textwrap.dedent(config), source, **options)


class Failure(str):
    """An error's message, where a result was expected."""


def _message(model, code, batch, extra, request_id, parameters):
    message = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    codes = np.full([batch, 1] if batch else [1], textwrap.dedent(code).encode(), object)
    message.inputs.add(name="code", datatype="BYTES", shape=codes.shape)
    message.raw_input_contents.append(serialize_byte_tensor(codes).item())
    for name, array in extra.items():
        message.inputs.add(name=name, datatype="INT32", shape=array.shape)
        message.raw_input_contents.append(array.astype(np.int32).tobytes())
    for key, value in parameters.items():
        kind = {bool: "bool_param", int: "int64_param", str: "string_param"}[type(value)]
        setattr(message.parameters[key], kind, value)
    return message


def _result_of(response):
    """`...` for a response with no outputs."""
    return json.loads(deserialize_bytes_tensor(response.raw_output_contents[0])[0]) if response.outputs else ...


class Scripts:
    """`batch` is the size of a request's batch, for a model that has one. Other keywords are its parameters."""

    def __init__(self, host, folder: Path):
        self.host, self._folder = host, folder
        self._channel = grpc.insecure_channel(f"127.0.0.1:{host.grpc_port}", [("grpc.enable_http_proxy", 0)])
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._names = itertools.count()

    def close(self):
        self._channel.close()

    def begin(self, model, code, *, batch=0, extra=None, id="", **parameters):
        """A gRPC future, for `result`."""
        return self._stub.ModelInfer.future(_message(model, code, batch, extra or {}, id, parameters), timeout=WAIT_S)

    def result(self, future):
        try:
            return _result_of(future.result())
        except grpc.RpcError as error:
            return Failure(f"{error.code().name}: {error.details()}")

    def run(self, model, code, **options):
        return self.result(self.begin(model, code, **options))

    def wait_for(self, mark):
        until((self._folder / mark).exists)

    def mark(self, name):
        (self._folder / name).touch()

    @contextlib.contextmanager
    def holding(self, model, then="", **options):
        """Keeps an instance busy during the block. Yields the future of the request that does so."""
        name = f"{id(self)}-{next(self._names)}"
        future = self.begin(model, f"self.hold({name!r})\n{then}", **options)
        until(lambda: (self._folder / f"{name}.held").exists() or future.done())
        assert not future.done(), self.result(future)
        try:
            yield future
        finally:
            self.mark(f"{name}.released")
        until(future.done)

    def stream(self):
        return contextlib.closing(Stream(self._stub))


class Stream:
    """A server reads a stream's requests in order, so this is how to queue several in a known order."""

    def __init__(self, stub):
        self._outgoing = queue.SimpleQueue()
        self._call = stub.ModelStreamInfer(iter(self._outgoing.get, None), timeout=WAIT_S)
        self._unread = defaultdict(list)
        self._ids = map(str, itertools.count())

    def close(self):
        self._call.cancel()
        self._outgoing.put(None)

    def send(self, model, code, *, batch=0, extra=None, **parameters):
        """Returns the request's id."""
        request_id, parameters = next(self._ids), parameters | {"triton_enable_empty_final_response": True}
        self._outgoing.put(_message(model, code, batch, extra or {}, request_id, parameters))
        return request_id

    def wait_until_queued(self):
        """Needs a decoupled model `streaming`, whose responses do not wait for those of earlier requests."""
        assert self.results(self.send("streaming", "send(1, FINAL)")) == [1]

    def next_result(self, request_id):
        """A result, and whether it is the last. An error counts as the last."""
        while not self._unread[request_id]:
            message = next(self._call)
            self._unread[message.infer_response.id].append(message)
        message = self._unread[request_id].pop(0)
        if message.error_message:
            return Failure(message.error_message), True
        response = message.infer_response
        return _result_of(response), response.parameters["triton_final_response"].bool_param

    def results(self, request_id):
        found, is_final = [], False
        while not is_final:
            result, is_final = self.next_result(request_id)
            found += [] if result is ... else [result]
        return found

    def result(self, request_id):
        [result] = self.results(request_id)
        return result
