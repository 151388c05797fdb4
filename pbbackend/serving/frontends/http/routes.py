"""The paths of the HTTP front end, and the status of each error."""

import asyncio
import importlib.metadata
import json
import time
from collections.abc import Mapping, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pbbackend.serving import _metrics
from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._models import Model, ModelSet
from pbbackend.serving.frontends.http._bodies import HEAD_LENGTH_HEADER, read_raw_request
from pbbackend.serving.frontends.http._schema import parse_object
from pbbackend.serving.frontends.http._upload import HttpError, length_header, read_body
from pbbackend.serving.frontends.http.codec import Codec

_MAX_SETTINGS_BYTES = 4096
_STATUSES = {  # Any other code is a 400, as in Triton.
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.INTERNAL: 500,
    ErrorCode.UNSUPPORTED: 501,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.DEADLINE_EXCEEDED: 504,
}


def http_app(models: ModelSet, codec: Codec, *, max_body_bytes: int) -> Starlette:
    handlers = _Handlers(models, codec, max_body_bytes)
    routes = []
    for model in "/v2/models/{name}", "/v2/models/{name}/versions/{version}":
        routes += [
            Route(f"{model}/infer", handlers.infer, methods=["POST"]),
            Route(f"{model}/ready", handlers.model_ready),
            Route(f"{model}/config", handlers.config),
            Route(model, handlers.model_metadata),
        ]
    routes += [
        Route("/v2", handlers.server_metadata),
        Route("/v2/health/live", handlers.live),
        Route("/v2/health/ready", handlers.ready),
        Route("/v2/logging", handlers.logging, methods=["GET", "POST"]),
        Route("/v2/repository/index", handlers.index, methods=["POST"]),
        Route("/metrics", handlers.metrics),
    ]
    errors = RequestError, HttpError, HTTPException
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _response_to_error))


def error_response(message: str, status: int, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps({"error": message}), status, headers, "application/json")


def _response_to_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(str(error), _STATUSES.get(error.code, 400))
    if isinstance(error, HttpError):
        return error_response(str(error), error.status)
    assert isinstance(error, HTTPException)  # Starlette's, for a path or a method that has no route.
    message = f"{request.method} {brief(request.scope['path'])} is not supported"
    return error_response(message, error.status_code, error.headers)


class _Handlers:
    def __init__(self, models: ModelSet, codec: Codec, max_body_bytes: int) -> None:
        self._models = models
        self._codec = codec
        self._metrics = _metrics.Metrics(models.metric_table, models)
        self._max_body_bytes = max_body_bytes
        self._server_metadata = {
            "name": "pbbackend",
            "version": importlib.metadata.version("pbbackend"),
            "extensions": ["binary_tensor_data", "logging", "model_configuration", "parameters"],
        }

    def _model(self, request: Request) -> Model:
        return self._models.find(request.path_params["name"], request.path_params.get("version"))

    async def server_metadata(self, request: Request) -> Response:
        return JSONResponse(self._server_metadata)

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        return await _readiness(list(self._models), {"live": True})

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

    async def model_metadata(self, request: Request) -> Response:
        model = self._model(request)
        return JSONResponse(
            {
                "name": model.name,
                "versions": [model.version] if "version" in request.path_params else self._models.versions(model.name),
                "platform": "python",
                "inputs": [spec.describe() for spec in model.signature.inputs.values()],
                "outputs": [spec.describe() for spec in model.signature.outputs.values()],
            }
        )

    async def logging(self, request: Request) -> Response:
        if request.method == "POST":
            body = await read_body(request, max_bytes=_MAX_SETTINGS_BYTES)
            self._models.log_settings.change(parse_object(memoryview(body)))
        return JSONResponse(self._models.log_settings)

    def metrics(self, request: Request) -> Response:
        """Not async, so Starlette runs it on a thread: it takes a lock that stubs take too."""
        return Response(self._metrics.page(), media_type=_metrics.CONTENT_TYPE)

    async def infer(self, request: Request) -> Response:
        model, began_at = self._model(request), time.monotonic()
        try:
            response = await self._infer(model, request)
        except (RequestError, HttpError) as error:
            response = _response_to_error(request, error)
        seconds = time.monotonic() - began_at
        self._metrics.count(model.name, model.version, status=response.status_code, seconds=seconds)
        return response

    async def _infer(self, model: Model, http_request: Request) -> Response:
        head_bytes = length_header(http_request, HEAD_LENGTH_HEADER)
        body = await read_body(http_request, max_bytes=self._max_body_bytes)
        if head_bytes == 0:
            request, formats = read_raw_request(body, model.signature)
        elif head_bytes is not None and head_bytes > len(body):
            raise RequestError(f"{HEAD_LENGTH_HEADER} is {head_bytes}, but the body has only {len(body)} bytes")
        else:
            request, formats = await self._codec.read_request(body, head_bytes or len(body))
        del body  # Its JSON need not stay in memory while the request waits.

        response = await model.infer_one(request)

        identity = {"model_name": model.name, "model_version": model.version}
        head = await self._codec.write_head(identity | ({"id": request.id} if request.id else {}), response, formats)
        binary = [tensor.data for tensor in response.outputs if formats.is_binary(tensor)]
        body = b"".join([head, *binary])
        if not binary:
            return Response(body, media_type="application/json")
        return Response(body, headers={HEAD_LENGTH_HEADER: str(len(head))}, media_type="application/octet-stream")


async def _readiness(models: Sequence[Model], body: dict[str, object]) -> Response:
    """Triton's clients read the status, where a 4xx means not ready. KServe's protocol also has it in the body."""
    states = await asyncio.gather(*(model.is_ready() for model in models))
    unready = [f"{model} is not ready" for model, is_ready in zip(models, states, strict=True) if not is_ready]
    if unready:
        return JSONResponse(body | {"ready": False, "error": "; ".join(unready)}, 400)
    return JSONResponse(body | {"ready": True})
