"""KServe v2 over HTTP."""

import asyncio
import importlib.metadata
import json
import time
from collections.abc import Mapping, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pbbackend.serving import _metrics
from pbbackend.serving._model import Model
from pbbackend.serving._protocol import HEADER_LENGTH, parse_object
from pbbackend.serving._refusal import Refusal, brief
from pbbackend.serving._settings import Limits, LogSettings

_MAX_SETTINGS_BYTES = 4096


def error_response(message: str, status: int, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps({"error": message}), status, headers, "application/json")


class Routes:
    def __init__(
        self, models: Sequence[Model], *, limits: Limits, logging: LogSettings, metrics: _metrics.Metrics
    ) -> None:
        self._models = models
        self._limits = limits
        self._logging = logging
        self._metrics = metrics
        self._about = {
            "name": "pbbackend",
            "version": importlib.metadata.version("pbbackend"),
            "extensions": ["binary_tensor_data", "logging", "model_configuration", "parameters"],
        }
        self._versions: dict[str, dict[str, Model]] = {}
        for model in models:
            self._versions.setdefault(model.name, {})[model.version] = model

    def app(self) -> Starlette:
        routes = []
        for model in "/v2/models/{name}", "/v2/models/{name}/versions/{version}":
            routes += [
                Route(f"{model}/infer", self.infer, methods=["POST"]),
                Route(f"{model}/ready", self.model_ready),
                Route(f"{model}/config", self.config),
                Route(model, self.metadata),
            ]
        routes += [
            Route("/v2", self.about),
            Route("/v2/health/live", self.live),
            Route("/v2/health/ready", self.ready),
            Route("/v2/logging", self.logging, methods=["GET", "POST"]),
            Route("/v2/repository/index", self.index, methods=["POST"]),
            Route("/metrics", self.metrics),
        ]
        return Starlette(routes=routes, exception_handlers={Refusal: _refuse, HTTPException: _refuse})

    def _model(self, request: Request) -> Model:
        name = request.path_params["name"]
        if name not in self._versions:
            raise Refusal(f"there is no model {brief(name)}", 404)
        versions = self._versions[name]
        version = request.path_params.get("version", next(reversed(versions)))
        if version not in versions:
            raise Refusal(f"model {name!r} has no version {brief(version)}: it has {', '.join(versions)}", 404)
        return versions[version]

    async def about(self, request: Request) -> Response:
        return JSONResponse(self._about)

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        return await _readiness(self._models, {"live": True})

    async def model_ready(self, request: Request) -> Response:
        model = self._model(request)
        return await _readiness([model], {"name": model.name})

    async def index(self, request: Request) -> Response:
        states = await asyncio.gather(*(model.is_ready() for model in self._models))
        return JSONResponse(
            [
                {"name": model.name, "version": model.version, "state": "READY" if is_ready else "UNAVAILABLE"}
                for model, is_ready in zip(self._models, states, strict=True)
            ]
        )

    async def config(self, request: Request) -> Response:
        return JSONResponse(self._model(request).config)

    async def metadata(self, request: Request) -> Response:
        model = self._model(request)
        return JSONResponse(
            {
                "name": model.name,
                "versions": [model.version] if "version" in request.path_params else list(self._versions[model.name]),
                "platform": "python",
                "inputs": [port.describe() for port in model.signature.inputs.values()],
                "outputs": [port.describe() for port in model.signature.outputs.values()],
            }
        )

    async def logging(self, request: Request) -> Response:
        if request.method == "POST":
            self._logging.change(parse_object(await _read_body(request, _MAX_SETTINGS_BYTES)))
        return JSONResponse(self._logging)

    def metrics(self, request: Request) -> Response:
        """Not async, so Starlette runs it on a thread: it takes a lock that stubs take too."""
        return Response(self._metrics.page(), media_type=_metrics.CONTENT_TYPE)

    async def infer(self, request: Request) -> Response:
        model, began_at = self._model(request), time.monotonic()
        try:
            response = await self._infer(model, request)
        except Refusal as refusal:
            response = _refuse(request, refusal)
        self._metrics.count(model, response.status_code, time.monotonic() - began_at)
        return response

    async def _infer(self, model: Model, request: Request) -> Response:
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Refusal(f"Content-Encoding {brief(encoding)} is not supported: use gzip, deflate or none", 415)
        head_bytes = _length(request, HEADER_LENGTH)
        body = await _read_body(request, self._limits.max_body_bytes)
        reply = await model.infer(body, head_bytes=head_bytes, is_compressed=encoding != "identity")
        if reply.status != 200:
            raise Refusal(reply.head, reply.status)
        head = reply.head.encode()
        if not reply.blocks:
            return Response(head, media_type="application/json")
        body = b"".join([head, *(block.data for block in reply.blocks)])
        return Response(body, headers={HEADER_LENGTH: str(len(head))}, media_type="application/octet-stream")


def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {brief(request.scope['path'])} is not supported"
        return error_response(message, error.status_code, error.headers)
    assert isinstance(error, Refusal)
    return error_response(str(error), error.status)


async def _readiness(models: Sequence[Model], about: dict[str, object]) -> Response:
    """Triton's clients read the status, where a 4xx says no. KServe's protocol also has the answer in the body."""
    states = await asyncio.gather(*(model.is_ready() for model in models))
    unready = [f"{model} is not ready" for model, is_ready in zip(models, states, strict=True) if not is_ready]
    if unready:
        return JSONResponse(about | {"ready": False, "error": "; ".join(unready)}, 400)
    return JSONResponse(about | {"ready": True})


def _length(request: Request, header: str) -> int | None:
    text = request.headers.get(header)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 100):
        raise Refusal(f"{header} is {brief(text)}, but must be a whole number from 0 up")
    return None if text is None else int(text)


async def _read_body(request: Request, max_bytes: int) -> bytes:
    """A body that states its length is refused unread, and a chunked one as soon as it passes the limit."""
    if (stated := _length(request, "Content-Length") or 0) > max_bytes:
        raise Refusal(f"the body has {stated:,} bytes, but the limit is {max_bytes:,}", 413)
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > max_bytes:
                raise Refusal(f"the body has more than the limit of {max_bytes:,} bytes", 413)
            chunks.append(chunk)
    except ClientDisconnect:
        raise Refusal("the client left before it had sent the body") from None
    return b"".join(chunks)
