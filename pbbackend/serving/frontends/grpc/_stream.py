"""ModelStreamInfer: any number of requests on one call, each with any number of responses."""

import asyncio
import time
from collections import deque

import grpc
from tritonclient.grpc import service_pb2  # type: ignore[import-untyped]

from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferResponse
from pbbackend.serving._models import Model
from pbbackend.serving.frontends.grpc import _wire
from pbbackend.serving.frontends.grpc._parsing import parse
from pbbackend.serving.frontends.service import ABANDONED, Service, http_status
from pbbackend.serving.scheduler.job import Job

_MAX_UNSENT = 32  # With this many responses waiting for the client, a decoupled model's `send` is held up.

_Result = InferResponse | RequestError | None


class _Request:
    """One request of a stream, from when it is read until its last response is written."""

    model: Model | None = None
    job: Job | None = None
    id = ""
    is_decoupled = wants_empty_final = is_answered = False
    result: _Result = None  # Held here while an earlier request has no response yet.
    status = 200

    def __init__(self, stream: "Stream") -> None:
        self.stream = stream
        self.classes: dict[str, int] = {}
        self.began_at = time.monotonic()

    def reply(self, result: _Result, is_final: bool) -> None:
        self.stream.add(self, result, is_final)


class Stream:
    """As in Triton, responses come in the order of the requests, except those of decoupled models.

    It stops reading while it has as many requests open as a model lets wait, so a client that sends faster than the
    model answers is slowed down, and not refused.
    """

    def __init__(self, service: Service, context: _wire.Context) -> None:
        self._service, self._context = service, context
        self._max_open = max(service.limits.max_queue, 1)
        self._open: set[_Request] = set()
        self._in_order: deque[_Request] = deque()
        self._unsent: deque[tuple[_Request, _Result, bool]] = deque()
        self._paused: set[Job] = set()
        self._has_room, self._has_news = asyncio.Event(), asyncio.Event()
        self._last_error: RequestError | None = None
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(lambda _: self._has_news.set())

    def stop_reading(self, reason: RequestError) -> None:
        """The stream ends with that error, once the requests that it has read are answered."""
        if self._reader.cancel():
            self._last_error = reason

    async def serve(self) -> None:
        """Raises RequestError if the call must end with an error."""
        errors_end_it = ("triton_grpc_error", "true") in map(tuple, self._context.invocation_metadata() or ())
        try:
            while self._open or not self._reader.done():
                if not self._unsent:
                    while self._paused:
                        self._paused.pop().resume()
                    self._has_news.clear()
                    await self._has_news.wait()
                    continue
                request, result, is_final = self._unsent.popleft()
                message, error = self._message(request, result, is_final)
                if error is not None:
                    request.status = http_status(error.code)
                if is_final:
                    self._end(request, request.status)
                if error is not None and errors_end_it:
                    raise error
                if result is not None or request.wants_empty_final:
                    await self._context.write(message)
            if self._last_error is not None:
                raise self._last_error
        finally:
            self._reader.cancel()
            for request in list(self._open):
                self._end(request, ABANDONED)

    def add(self, request: _Request, result: _Result, is_final: bool) -> None:
        if request.is_decoupled:
            self._unsent.append((request, result, is_final))
            if len(self._unsent) >= _MAX_UNSENT and request.job is not None and request.job not in self._paused:
                self._paused.add(request.job)
                request.job.pause()
        else:
            request.result, request.is_answered = result, True
            while self._in_order and self._in_order[0].is_answered:
                first = self._in_order.popleft()
                self._unsent.append((first, first.result, True))
        self._has_news.set()

    async def _read(self) -> None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            self._submit(data)
            del data
            while len(self._open) >= self._max_open:
                self._has_room.clear()
                await self._has_room.wait()

    def _submit(self, data: bytes) -> None:
        request = _Request(self)
        self._open.add(request)
        try:
            message = parse(service_pb2.ModelInferRequest, data)
            request.id = message.id
            model = request.model = self._service.models.find(message.model_name, message.model_version)
            if _wire.EMPTY_FINAL in message.parameters:
                request.wants_empty_final = message.parameters[_wire.EMPTY_FINAL].bool_param
            inference, request.classes = _wire.read_request(message, model)
            request.job = model.infer(inference, request.reply)
        except Exception as error:
            self._in_order.append(request)
            refusal = self._service.as_request_error(error)
            self.add(request, RequestError(str(refusal), refusal.code), True)  # Its traceback would keep the data.
        else:
            request.is_decoupled = model.is_decoupled
            if not model.is_decoupled:
                self._in_order.append(request)

    def _message(self, request: _Request, result: _Result, is_final: bool) -> tuple[bytes, RequestError | None]:
        message = service_pb2.ModelStreamInferResponse()
        response, error = message.infer_response, result if isinstance(result, RequestError) else None
        if request.model is not None:
            if isinstance(result, InferResponse):
                try:
                    _wire.write_response(response, result, request.model, request.classes)
                except Exception as fault:
                    error = self._service.as_request_error(fault)
                    response.Clear()
            response.model_name, response.model_version = request.model.name, request.model.version
        if error is not None:  # Clients know an error by a message that is not empty.
            message.error_message = str(error).encode(errors="replace").decode() or ErrorCode(error.code).name
        response.id = request.id
        response.parameters["triton_final_response"].bool_param = is_final
        return message.SerializeToString(), error

    def _end(self, request: _Request, status: int) -> None:
        self._open.remove(request)
        self._has_room.set()
        if request.job is not None:
            self._paused.discard(request.job)
            request.job.cancel()
            request.job = None
        if request.model is not None:
            self._service.metrics.count(request.model, status, time.monotonic() - request.began_at)
