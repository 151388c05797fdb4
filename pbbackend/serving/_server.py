"""ModelServer, which starts and closes a repository's models and their front end."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Self

from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from pbbackend._util.deadline import Deadline
from pbbackend.errors import PoolClosed
from pbbackend.log import LogHub
from pbbackend.serving import limits
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._models import ModelSet
from pbbackend.serving._repository import find_models
from pbbackend.serving.frontends.http.codec import Codec
from pbbackend.serving.frontends.http.routes import error_response, http_app

_NOT_RUNNING = error_response("the model server is not running: a host that mounts it must start it, as by `with`", 503)


class ModelServer:
    """An ASGI app that serves a Triton-style model repository, or a run's folder, by KServe v2.

    Run as the whole app, it starts and closes with the lifespan. Mounted, it gets no lifespan: use `with` in the
    host's. Each model lets `max_queue` requests wait, and has `timeout_s` for one, the wait included. Its stubs log
    to `hub`; by default, to wherever this process logs. `verbose` turns on the models' `log_verbose` records. It has
    no authentication.
    """

    def __init__(
        self,
        repository: str | os.PathLike[str],
        *,
        hub: LogHub | None = None,
        max_body_bytes: int = limits.MAX_BODY_BYTES,
        max_queue: int = limits.MAX_QUEUE,
        timeout_s: float = limits.TIMEOUT_S,
        verbose: bool = False,
    ) -> None:
        self._repository = Path(os.path.abspath(os.path.expanduser(repository)))
        self._hub = hub
        self._limits = limits.Limits(max_body_bytes=max_body_bytes, max_queue=max_queue, timeout_s=timeout_s)
        self._log_settings = LogSettings(verbose=verbose)
        self._services: tuple[ModelSet | Codec, ...] = ()  # Each has stubs. They are closed in this order.
        self._app: ASGIApp = _NOT_RUNNING
        self._lock = threading.Lock()  # Not held while models initialize, so that they can be closed meanwhile.
        self._start_lock = threading.Lock()

    def start(self) -> Self:
        """Blocks until every model is ready. If one cannot be, raises ConfigError and leaves nothing running.

        A `close` from another thread ends the wait, with PoolClosed.
        """
        return self._start(lambda: True)

    def _start(self, is_wanted: Callable[[], bool]) -> Self:
        with self._start_lock:
            if self._services:
                return self
            sources = find_models(self._repository)
            models = ModelSet(sources, limits=self._limits, log_settings=self._log_settings, hub=self._hub)
            codec = Codec(sources, limits=self._limits, hub=self._hub)
            services = models, codec
            try:
                with self._lock:
                    self._services = services
                    for service in services if is_wanted() else ():
                        service.launch()
                for service in services:
                    service.wait_until_ready()
                app = http_app(models, codec, max_body_bytes=self._limits.max_body_bytes)
                with self._lock:
                    if self._services is not services:
                        raise PoolClosed("the model server was closed while it was starting")
                    self._app = app
            except BaseException:
                self.close()
                raise
            return self

    def close(self, *, timeout_s: float | None = 30.0) -> None:
        """Finishes the requests that the models have, and lets them finalize. What runs after `timeout_s` is killed."""
        deadline = Deadline(timeout_s)
        with self._lock, contextlib.ExitStack() as stack:  # Closes them all, even if one is interrupted.
            services, self._services, self._app = self._services, (), _NOT_RUNNING
            for service in reversed(services):
                stack.callback(lambda service: service.close(timeout_s=deadline.left_s), service)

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
