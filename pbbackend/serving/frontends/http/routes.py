"""The paths of the HTTP front end."""

import asyncio
import inspect
import re
import urllib.parse
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pbbackend.serving import _metrics
from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving.frontends.http import _json, _schema
from pbbackend.serving.frontends.http._compression import inflate_body
from pbbackend.serving.frontends.http._exchange import SMALL_BODY_BYTES, Exchange, HttpError
from pbbackend.serving.frontends.http._generate import generate, generate_stream
from pbbackend.serving.frontends.http._infer import infer
from pbbackend.serving.frontends.http.codec import Codec
from pbbackend.serving.frontends.service import Service, unsupported_extension

_GET, _POST = (b"GET", b"HEAD"), (b"POST",)
_MAX_KNOWN = 500  # How many paths are remembered with their routes, and how long each may be.
_MODEL = "/v2/models/([^/]+)(?:/versions/([^/]+))?"


class _Route(NamedTuple):
    pattern: re.Pattern[str]
    methods: tuple[bytes, ...]
    handler: Callable[..., Any]  # It gets the exchange and the pattern's groups, and sends the response.
    is_async: bool


class HttpApi:
    """With `inference` off it has only /metrics, for a port of their own."""

    def __init__(self, service: Service, codec: Codec, *, inference: bool = True, metrics: bool = True) -> None:
        self.service, self.codec = service, codec
        self.models, self.limits = service.models, service.limits
        self.free_body_bytes = min(SMALL_BODY_BYTES, self.limits.max_body_bytes)  # A body this long needs no `admit`.
        self._places_taken: Counter[str] = Counter()  # By model.
        self._known: dict[tuple[bytes, bytes], tuple[_Route, tuple[Any, ...]]] = {}  # By method and path.
        table = [*(self._table() if inference else ()), *([("/metrics", _GET, self._metrics)] if metrics else ())]
        self._routes = [
            _Route(re.compile(pattern), methods, handler, inspect.iscoroutinefunction(handler))
            for pattern, methods, handler in table
        ]

    def _table(self) -> Iterator[tuple[str, tuple[bytes, ...], Callable[..., Any]]]:
        yield f"{_MODEL}/infer", _POST, infer
        yield f"{_MODEL}/generate", _POST, generate
        yield f"{_MODEL}/generate_stream", _POST, generate_stream
        yield f"{_MODEL}/ready", _GET, self._model_ready
        yield f"{_MODEL}/config", _GET, self._config
        yield f"{_MODEL}/stats", _GET, self._statistics
        yield "/v2/models/stats", _GET, self._statistics
        yield _MODEL, _GET, self._model_metadata
        yield "/v2", _GET, lambda exchange: exchange.send_json(self.service.server_metadata())
        yield "/v2/health/live", _GET, lambda exchange: exchange.send_json({"live": True})
        yield "/v2/health/ready", _GET, self._ready
        yield "/v2/logging", _GET + _POST, self._logging
        yield "/v2/repository/index", _POST, self._index
        yield "/v2/repository/models/([^/]+)/(load|unload)", _POST, self._control
        yield "/v2/(?:system|cuda)sharedmemory(?:/region/[^/]+)?/(status|unregister|register)", _GET + _POST, _regions
        yield "/v2(?:/models/[^/]+)?/trace/setting", _GET + _POST, _trace

    def handle(self, exchange: Exchange) -> None:
        """Its whole body has arrived. It is answered now or later, also if it fails."""
        try:
            route, arguments = self._known.get((exchange.method, exchange.path)) or self._route(exchange)
            if b"content-encoding" in exchange.headers:
                exchange.spawn(self._handle_compressed, exchange)
            elif route.is_async:
                exchange.spawn(route.handler, exchange, *arguments)
            else:
                route.handler(exchange, *arguments)
        except Exception as error:
            exchange.fail(error)

    def take_place(self, exchange: Exchange) -> Callable[[], None]:
        """A model has as many places for large bodies as it can hold requests. Returns what frees this one."""
        route, arguments = self._route(exchange)
        if route.handler not in (infer, generate, generate_stream):
            raise HttpError(f"the body has more than the limit of {SMALL_BODY_BYTES:,} bytes for this path", 413)
        model = exchange.model = self.models.find(*arguments)
        key = str(model)
        if self._places_taken[key] >= model.capacity:
            message = f"{model} is busy: it is receiving or holds {model.capacity} large requests, which is its limit"
            raise RequestError(message, ErrorCode.UNAVAILABLE)
        self._places_taken[key] += 1
        return lambda: self._places_taken.subtract([key])

    def _route(self, exchange: Exchange) -> tuple[_Route, tuple[Any, ...]]:
        path = urllib.parse.unquote(exchange.path.decode(errors="replace"))
        status, headers = 404, b""
        for route in self._routes:
            if found := route.pattern.fullmatch(path):
                if exchange.method in route.methods:
                    if len(self._known) < _MAX_KNOWN and len(path) < _MAX_KNOWN:
                        self._known[exchange.method, exchange.path] = route, found.groups()
                    return route, found.groups()
                status, headers = 405, b"Allow: %s\r\n" % b", ".join(route.methods)
        raise HttpError(f"{exchange.method.decode()} {brief(path)} is not supported", status, headers)

    async def _handle_compressed(self, exchange: Exchange) -> None:
        await inflate_body(exchange)
        self.handle(exchange)

    async def _ready(self, exchange: Exchange) -> None:
        _send_readiness(exchange, {"live": True}, "; ".join(await self.models.unready()))

    async def _model_ready(self, exchange: Exchange, name: str, version: str | None) -> None:
        _send_readiness(exchange, {"name": name}, await self.service.why_unready(name, version))

    def _config(self, exchange: Exchange, name: str, version: str | None) -> None:
        exchange.send_json(self.models.find(name, version).config)

    def _model_metadata(self, exchange: Exchange, name: str, version: str | None) -> None:
        exchange.send_json(self.service.model_metadata(name, version))

    def _statistics(self, exchange: Exchange, name: str | None = None, version: str | None = None) -> None:
        exchange.send_json(self.service.statistics(name, version))

    def _logging(self, exchange: Exchange) -> None:
        if exchange.method == b"POST":
            self.models.log_settings.change(_json.parameters(_json.decode(_schema.OBJECT, exchange.body)))
        exchange.send_json(self.models.log_settings)

    async def _index(self, exchange: Exchange) -> None:
        asked = _json.decode(_schema.INDEX, exchange.body or b"{}")
        exchange.send_json(await self.models.index(ready_only=bool(asked.ready)))

    async def _control(self, exchange: Exchange, name: str, action: str) -> None:
        parameters = _json.parameters(_json.decode(_schema.MODEL_CONTROL, exchange.body or b"{}").parameters or {})
        await self.service.control(action, name, parameters)
        exchange.send(200, b"", [])

    async def _metrics(self, exchange: Exchange) -> None:
        page = await asyncio.to_thread(self.service.metrics.page)  # It takes a lock that stubs take too.
        exchange.send(200, b"Content-Type: %s\r\n" % _metrics.CONTENT_TYPE.encode(), [page])


def _send_readiness(exchange: Exchange, body: dict[str, object], why_not: str | None) -> None:
    """Triton's clients read the status, where a 4xx means not ready. KServe's protocol also has it in the body."""
    if why_not:
        exchange.send_json(body | {"ready": False, "error": why_not}, 400)
    else:
        exchange.send_json(body | {"ready": True})


def _regions(exchange: Exchange, action: str) -> None:
    """There is never a region. Clients often list and clear them at their start, without using any."""
    if action == "register":
        raise unsupported_extension("shared-memory")
    exchange.send_json([])


def _trace(exchange: Exchange) -> None:
    raise unsupported_extension("trace")
