"""`generate`, and `generate_stream` with its server-sent events."""

import asyncio

from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferRequest, InferResponse
from pbbackend.serving._models import Model
from pbbackend.serving.frontends.http._exchange import JSON, Exchange, HttpError, error_body
from pbbackend.serving.frontends.http._infer import identity_of
from pbbackend.serving.frontends.service import http_status

_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"
_MAX_UNSENT = 32  # With this many responses waiting for the client, the model's `send` is held up.

_Result = InferResponse | RequestError


class _Results:
    """Submits a request, and iterates over what the model gives."""

    def __init__(self, exchange: Exchange, model: Model, request: InferRequest) -> None:
        self.identity = identity_of(model, request)
        self._unsent: asyncio.Queue[_Result | None] = asyncio.Queue()
        self._is_paused = False
        self._job = model.infer(request, self._reply)
        exchange.cancel_job = self._job.cancel

    def _reply(self, result: _Result | None, is_final: bool) -> None:
        if result is not None:
            self._unsent.put_nowait(result)
        if is_final:
            self._unsent.put_nowait(None)
        elif self._unsent.qsize() >= _MAX_UNSENT and not self._is_paused:
            self._is_paused = True
            self._job.pause()

    async def next(self) -> _Result | None:
        """None at the end."""
        if self._is_paused and self._unsent.empty():
            self._is_paused = False
            self._job.resume()
        return await self._unsent.get()


async def _submit(exchange: Exchange, name: str, version: str | None) -> _Results:
    model = exchange.model = exchange.api.models.find(name, version)
    inputs = {spec.name: (spec.datatype, spec.shape) for spec in model.signature.inputs.values()}
    return _Results(exchange, model, await exchange.api.codec.read_generate(exchange.take_body(), inputs))


def _status(error: RequestError) -> int:
    """Here Triton gives 400 for every error of a model. Those that a client should retry keep their status."""
    return http_status(error.code) if error.code in (ErrorCode.UNAVAILABLE, ErrorCode.DEADLINE_EXCEEDED) else 400


async def generate(exchange: Exchange, name: str, version: str | None) -> None:
    results = await _submit(exchange, name, version)
    result = await results.next()
    extra = await results.next() if isinstance(result, InferResponse) else result
    if isinstance(extra, RequestError):
        raise HttpError(str(extra), _status(extra))
    if not isinstance(result, InferResponse) or extra is not None:
        raise RequestError("generate needs a model that gives exactly 1 response: use generate_stream")
    exchange.send(200, JSON, [await exchange.api.codec.write_generate(results.identity, result)])


async def generate_stream(exchange: Exchange, name: str, version: str | None) -> None:
    """The first result decides the status. An error is an event like any other."""
    results = await _submit(exchange, name, version)
    result = await results.next()
    status = _status(result) if isinstance(result, RequestError) else 200
    exchange.client.begin_stream(status, _EVENTS)
    while result is not None:
        if isinstance(result, RequestError):
            event: bytes | memoryview = error_body(str(result))
        else:
            try:
                event = await exchange.api.codec.write_generate(results.identity, result)
            except Exception as error:
                event = error_body(str(exchange.api.service.as_request_error(error)))
        await exchange.client.send_part(b"data: %s\n\n" % event)
        result = await results.next()
    exchange.status = status
    exchange.client.end_stream()
