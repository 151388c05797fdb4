"""`infer`. A small request is read, scheduled and answered by callbacks, with no task."""

import asyncio

from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferRequest, InferResponse
from pbbackend.serving._models import Model
from pbbackend.serving.frontends._classes import check_classes, with_classes
from pbbackend.serving.frontends.http import _bodies, _compression
from pbbackend.serving.frontends.http._bodies import HEAD_LENGTH_HEADER, OutputFormats
from pbbackend.serving.frontends.http._exchange import JSON, SMALL_BODY_BYTES, Body, Exchange
from pbbackend.serving.frontends.http.codec import MAX_ON_LOOP_BYTES

_HEAD_LENGTH = HEAD_LENGTH_HEADER.lower().encode()
_BINARY = b"Content-Type: application/octet-stream\r\n%s: %%d\r\n" % HEAD_LENGTH_HEADER.encode()


def identity_of(model: Model, request: InferRequest) -> dict[str, str]:
    identity = {"model_name": model.name, "model_version": model.version}
    if request.id:
        identity["id"] = request.id
    return identity


def infer(exchange: Exchange, name: str, version: str | None) -> None:
    model = exchange.model = exchange.api.models.find(name, version)
    if model.is_decoupled:
        message = f"{model} is decoupled, so infer cannot serve it: use generate_stream, or a gRPC stream"
        raise RequestError(message, ErrorCode.UNSUPPORTED)
    body, inference = exchange.take_body(), _Inference(exchange, model)
    if _HEAD_LENGTH not in exchange.headers:
        head_bytes = len(body)
    elif (head_bytes := exchange.length(HEAD_LENGTH_HEADER)) == 0:
        return inference.submit(*_bodies.read_raw_request(body, model.signature))
    elif head_bytes > len(body):
        raise RequestError(f"{HEAD_LENGTH_HEADER} is {head_bytes}, but the body has only {len(body)} bytes")
    if head_bytes <= MAX_ON_LOOP_BYTES:
        inference.submit(*_bodies.read_request(body, head_bytes))
    else:
        exchange.spawn(inference.read_in_stub, body, head_bytes)


class _Inference:
    __slots__ = "_exchange", "_formats", "_identity", "_model"

    def __init__(self, exchange: Exchange, model: Model) -> None:
        self._exchange, self._model = exchange, model

    async def read_in_stub(self, body: Body, head_bytes: int) -> None:
        self.submit(*await self._exchange.api.codec.read_request(body, head_bytes))

    def submit(self, request: InferRequest, formats: OutputFormats) -> None:
        if formats.classes:
            check_classes(self._model, formats.classes)
        self._formats, self._identity = formats, identity_of(self._model, request)
        self._exchange.cancel_job = self._model.infer(request, self._reply).cancel

    def _reply(self, result: InferResponse | RequestError | None, is_final: bool) -> None:
        exchange, formats = self._exchange, self._formats
        exchange.cancel_job = None
        if not isinstance(result, InferResponse):
            return exchange.fail(result or RequestError(f"{self._model} sent no response", ErrorCode.INTERNAL))
        try:
            if formats.classes:
                result = with_classes(result, self._model, formats.classes)
            json_bytes, binary = 0, []
            for tensor in result.outputs:
                if formats.binary_by_name.get(tensor.name, formats.binary_by_default):
                    binary.append(tensor.data)
                else:
                    json_bytes += len(tensor.data)
            if json_bytes <= MAX_ON_LOOP_BYTES:
                self._send(_bodies.write_head(self._identity, result, formats), binary)
            else:
                exchange.spawn(self._write_in_stub, result, binary)
        except Exception as error:
            exchange.fail(error)

    async def _write_in_stub(self, response: InferResponse, binary: list[Body]) -> None:
        self._send(await self._exchange.api.codec.write_head(self._identity, response, self._formats), binary)

    def _send(self, head: Body, binary: list[Body]) -> None:
        exchange, headers = self._exchange, _BINARY % len(head) if binary else JSON
        accepted = exchange.headers.get(b"accept-encoding")
        if accepted and (encoding := _compression.accepted_encoding(accepted)):
            exchange.spawn(self._send_compressed, headers, [head, *binary], encoding)
        else:
            exchange.send(200, headers, [head, *binary])

    async def _send_compressed(self, headers: bytes, parts: list[Body], encoding: bytes) -> None:
        if sum(map(len, parts)) <= SMALL_BODY_BYTES:
            parts = _compression.compress(parts, encoding)
        else:
            parts = await asyncio.to_thread(_compression.compress, parts, encoding)
        self._exchange.send(200, b"%sContent-Encoding: %s\r\n" % (headers, encoding), parts)
