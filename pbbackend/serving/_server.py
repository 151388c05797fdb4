"""ModelServer."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from pbbackend.errors import ConfigError, PoolClosed
from pbbackend.log import LogHub, get_logger
from pbbackend.serving import _settings
from pbbackend.serving._metric_table import MetricTable
from pbbackend.serving._metrics import Metrics
from pbbackend.serving._model import Model
from pbbackend.serving._repository import find_models
from pbbackend.serving._routes import Routes, error_response

_NOT_RUNNING = error_response("the model server is not running: a host that mounts it must start it, as by `with`", 503)


class ModelServer:
    """An ASGI app that serves a Triton-style model repository, or a run's folder, by KServe v2.

    Run as the whole app, it starts and closes with the lifespan. Mounted, it gets no lifespan: use `with` in the
    host's. Each model lets `max_queue` requests wait, and has `timeout_s` for one, the wait included. Its stubs log
    to `hub`; by default, to wherever this process logs. It has no authentication.
    """

    def __init__(
        self,
        repository: str | os.PathLike[str],
        *,
        hub: LogHub | None = None,
        max_body_bytes: int = _settings.MAX_BODY_BYTES,
        max_queue: int = _settings.MAX_QUEUE,
        timeout_s: float = _settings.TIMEOUT_S,
    ) -> None:
        self._repository = Path(os.path.abspath(os.path.expanduser(repository)))
        self._hub = hub
        self._limits = _settings.Limits(max_body_bytes=max_body_bytes, max_queue=max_queue, timeout_s=timeout_s)
        self._logging = _settings.LogSettings()
        self._models: list[Model] = []
        self._app: ASGIApp = _NOT_RUNNING
        self._lock = threading.Lock()  # Not held while models initialize, so that they can be closed meanwhile.
        self._starting = threading.Lock()

    def start(self) -> Self:
        """Blocks until every model is ready. If one cannot be, raises ConfigError and leaves nothing running.

        A `close` from another thread ends the wait, with PoolClosed.
        """
        return self._start(lambda: True)

    def _start(self, is_wanted: Callable[[], bool]) -> Self:
        with self._starting:
            if self._models:
                return self
            sources, table, hub = find_models(self._repository), MetricTable.create(), self._hub
            log = (get_logger if hub is None else hub.get_logger)("pbbackend.serving")
            models = [
                Model(source, limits=self._limits, logging=self._logging, metrics=table.arena, hub=hub, log=log)
                for source in sources
            ]
            try:
                with self._lock:
                    self._models = models
                    for model in models if is_wanted() else ():
                        model.pool.launch()
                _each(Model.wait_until_ready, models)
                routes = Routes(models, limits=self._limits, logging=self._logging, metrics=Metrics(table, models))
                with self._lock:
                    if self._models is not models:
                        raise PoolClosed("the model server was closed while it was starting")
                    self._app = routes.app()
            except BaseException:
                self.close()
                raise
            return self

    def close(self, *, timeout_s: float | None = 30.0) -> None:
        """Finishes the requests that the models have, and lets them finalize. What runs after `timeout_s` is killed."""
        with self._lock:
            models, self._models, self._app = self._models, [], _NOT_RUNNING
            _each(lambda model: model.pool.close(timeout_s=timeout_s), models)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = Starlette(lifespan=self._lifespan) if scope["type"] == "lifespan" else self._app
        await app(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        is_wanted = True
        try:
            await asyncio.to_thread(self._start, lambda: is_wanted)
            yield
        finally:
            is_wanted = False  # The start's thread outlives a cancellation, and may not have launched anything yet.
            await asyncio.to_thread(self.close)


def _each(action: Callable[[Model], object], models: Sequence[Model]) -> None:
    """All at once. An interrupt does not wait for them, so that the caller can close what is still starting."""
    threads = ThreadPoolExecutor(len(models) or 1, "pbbackend-model")
    try:
        futures = []
        for model in models:
            try:
                futures.append(threads.submit(action, model))
            except RuntimeError:  # At exit, there are no more threads to be had.
                action(model)
        errors = [error for future in futures if (error := future.exception()) is not None]
    finally:
        threads.shutdown(wait=False)
    if len(errors) > 1 and all(isinstance(error, ConfigError) for error in errors):
        raise ConfigError("; ".join(map(str, errors)))
    if errors:
        raise errors[0]
