"""The gRPC listener, and its limits."""

import asyncio
import functools
import time
from typing import Any

import grpc
from google.protobuf import json_format
from tritonclient.grpc import service_pb2  # type: ignore[import-untyped]

from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving.frontends.grpc import _wire
from pbbackend.serving.frontends.grpc._parsing import parse
from pbbackend.serving.frontends.grpc._queries import QUERIES
from pbbackend.serving.frontends.grpc._stream import Stream
from pbbackend.serving.frontends.service import ABANDONED, Service, http_status

_IDLE_MS = 60_000  # A connection with no call is then closed. A client reconnects by itself when it needs to.
_HEALTH_REPLIES = {True: b"\x08\x01", False: b"\x08\x02"}  # grpc.health.v1's SERVING and NOT_SERVING.


class _Places:
    """Counts the calls of one kind that may hold a message. There are as many places as the models hold requests.

    A message cannot be measured, nor its model known, before it has been read whole. Until a call reads, though,
    flow control keeps all but the start of its message with the client.
    """

    def __init__(self, service: Service, kind: str) -> None:
        self._service, self._kind = service, kind
        self._taken = 0

    def __enter__(self) -> None:
        is_within_any_queue = self._taken <= self._service.limits.max_queue
        if not is_within_any_queue and self._taken >= sum(model.capacity for model in self._service.models):
            message = f"the server is busy: it has {self._taken} gRPC {self._kind}, which is all that its queues hold"
            raise RequestError(message, ErrorCode.UNAVAILABLE)
        self._taken += 1

    def __exit__(self, *_: object) -> None:
        self._taken -= 1


class GrpcServer:
    """Make, start and close it on the models' loop."""

    def __init__(self, service: Service, *, max_connections: int) -> None:
        self._service = service
        self._inferences, self._queries = _Places(service, "inference calls"), _Places(service, "queries")
        self._stream_places = _Places(service, "streams")
        self._streams: set[Stream] = set()
        self._loop = asyncio.get_running_loop()
        self._reading: dict[asyncio.Task[Any], float] = {}  # With when each is late, in that order.
        self._has_timer = False
        options = {
            "grpc.max_receive_message_length": min(service.limits.max_body_bytes, (1 << 31) - 1),
            "grpc.max_allowed_incoming_connections": max_connections,
            "grpc.max_connection_idle_ms": _IDLE_MS,
            "grpc.server_handshake_timeout_ms": 10_000,
            "grpc.http2.bdp_probe": 0,  # It would widen the window of calls that have not begun to read.
            "grpc.so_reuseport": 0,  # Or a second server would silently share the port.
            "grpc.enable_channelz": 0,
        }
        # Each is declared to take a stream, which is the same on the wire, so that it decides when to read.
        unary = grpc.stream_unary_rpc_method_handler
        handlers: dict[str, Any] = {name: unary(functools.partial(self._query, name)) for name in QUERIES}
        handlers["ModelInfer"] = unary(self._infer)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        self._server = grpc.aio.server(
            handlers=[
                grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers),
                grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": unary(self._check_health)}),
            ],
            options=list(options.items()),
        )

    async def start(self, address: str) -> None:
        """Raises RuntimeError if it cannot listen."""
        self._server.add_insecure_port(address)
        await self._server.start()

    async def close(self, *, timeout_s: float) -> None:
        """Lets the requests that have arrived finish. What is left after `timeout_s` is cancelled."""
        for stream in self._streams:
            stream.stop_reading(RequestError("the server is shutting down", ErrorCode.UNAVAILABLE))
        await self._server.stop(timeout_s)

    async def _read(self, context: _wire.Context, kind: Any) -> _wire.Message:
        """All reads share one timer, since `asyncio.timeout` would make one for each."""
        task, timeout_s = asyncio.current_task(self._loop), self._service.limits.timeout_s
        assert task is not None
        self._reading[task] = self._loop.time() + timeout_s
        if not self._has_timer:
            self._end_late_reads()
        try:
            data = await context.read()
        except asyncio.CancelledError:
            if task in self._reading or task.uncancel():
                raise
            raise RequestError(f"the request did not arrive in {timeout_s:g} s", ErrorCode.DEADLINE_EXCEEDED) from None
        finally:
            self._reading.pop(task, None)
        if data is grpc.aio.EOF:
            raise RequestError("the call has no request")
        return parse(kind, data)

    def _end_late_reads(self) -> None:
        self._has_timer = False
        for task, due_at in list(self._reading.items()):
            if (left_s := due_at - self._loop.time()) > 0:
                self._has_timer = True
                self._loop.call_later(left_s, self._end_late_reads)
                return
            del self._reading[task]
            task.cancel()

    async def _infer(self, _: object, context: _wire.Context) -> bytes:
        model, status, began_at = None, ABANDONED, time.monotonic()
        try:
            with self._inferences:
                message = await self._read(context, service_pb2.ModelInferRequest)
                model = self._service.models.find(message.model_name, message.model_version)
                if model.is_decoupled:
                    fault = f"{model} is decoupled, so ModelInfer cannot serve it: use ModelStreamInfer"
                    raise RequestError(fault, ErrorCode.UNSUPPORTED)
                request, classes = _wire.read_request(message, model)
                message = service_pb2.ModelInferResponse(
                    model_name=model.name, model_version=model.version, id=request.id
                )
                _wire.write_response(message, await model.infer_one(request), model, classes)
            status = 200
            data: bytes = message.SerializeToString()
            return data
        except Exception as error:
            error = self._service.as_request_error(error)
            status = http_status(error.code)
            await _wire.abort(context, error)
        finally:
            if model is not None:
                self._service.metrics.count(model, status, time.monotonic() - began_at)

    async def _stream(self, _: object, context: _wire.Context) -> None:
        try:
            with self._stream_places:
                stream = Stream(self._service, context)
                self._streams.add(stream)
                try:
                    await stream.serve()
                finally:
                    self._streams.remove(stream)
        except RequestError as error:
            await _wire.abort(context, error)

    async def _query(self, name: str, _: object, context: _wire.Context) -> bytes:
        kind = getattr(service_pb2, f"{name}Request")
        try:
            if kind.DESCRIPTOR.fields:
                with self._queries:
                    fields = await QUERIES[name](self._service, await self._read(context, kind))
            else:  # So the health checks need no place.
                fields = await QUERIES[name](self._service, None)
            data: bytes = json_format.ParseDict(fields, getattr(service_pb2, f"{name}Response")()).SerializeToString()
            return data
        except Exception as error:
            await _wire.abort(context, self._service.as_request_error(error))

    async def _check_health(self, _: object, context: _wire.Context) -> bytes:
        """For Kubernetes' gRPC probes."""
        return _HEALTH_REPLIES[not await self._service.models.unready()]
