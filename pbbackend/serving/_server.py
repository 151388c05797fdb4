"""ModelServer, which starts and closes a repository's models and their front end."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, Self

from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from pbbackend._util.deadline import Deadline
from pbbackend.errors import PoolClosed
from pbbackend.log import LogHub
from pbbackend.serving import limits
from pbbackend.serving._control import Control
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._models import ModelSet
from pbbackend.serving.frontends.http.codec import Codec
from pbbackend.serving.frontends.http.routes import error_response, http_app

_NOT_RUNNING = error_response("the model server is not running: a host that mounts it must start it, as by `with`", 503)


class _Running:
    """The models and their front end, on an event loop that has a thread of its own."""

    def __init__(self, models: ModelSet, limits: limits.Limits, hub: LogHub | None) -> None:
        self._models, self._limits, self._hub = models, limits, hub
        self._codec: Codec | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pbbackend-server", daemon=True)
        self._thread.start()
        self.started = asyncio.run_coroutine_threadsafe(self._start(), self._loop)

    async def _start(self) -> ASGIApp:
        await self._models.start()
        self._codec = Codec(list(self._models), limits=self._limits, hub=self._hub)
        self._codec.launch()
        await asyncio.to_thread(self._codec.wait_until_ready)
        app = http_app(self._models, self._codec, max_body_bytes=self._limits.max_body_bytes)

        async def call(scope: Scope, receive: Receive, send: Send) -> None:
            host = asyncio.get_running_loop()
            await _on(self._loop, app(scope, lambda: _on(host, receive()), lambda message: _on(host, send(message))))

        return call

    def close(self, deadline: Deadline) -> None:
        asyncio.run_coroutine_threadsafe(self._models.close(timeout_s=deadline.left_s), self._loop).result()
        self.started.exception()
        if self._codec is not None:
            self._codec.close(timeout_s=deadline.left_s)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _on(loop: asyncio.AbstractEventLoop, work: Any) -> asyncio.Future[Any]:
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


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
        control: Control | None = None,
    ) -> None:
        self._repository = Path(os.path.abspath(os.path.expanduser(repository)))
        self._hub = hub
        self._control = control or Control()
        self._limits = limits.Limits(max_body_bytes=max_body_bytes, max_queue=max_queue, timeout_s=timeout_s)
        self._log_settings = LogSettings(verbose=verbose)
        self._running: _Running | None = None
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
            if self._running is not None:
                return self
            options = {"limits": self._limits, "log_settings": self._log_settings, "hub": self._hub}
            models = ModelSet([self._repository], control=self._control, **options)  # type: ignore[arg-type]
            try:
                with self._lock:
                    running = self._running = _Running(models, self._limits, self._hub) if is_wanted() else None
                app = None if running is None else running.started.result()
                with self._lock:
                    if app is None or self._running is not running:
                        raise PoolClosed("the model server was closed while it was starting")
                    self._app = app
            except BaseException:
                self.close()
                raise
            return self

    def close(self, *, timeout_s: float | None = 30.0) -> None:
        """Finishes the requests that the models have, and lets them finalize. What runs after `timeout_s` is killed."""
        deadline = Deadline(timeout_s)
        with self._lock:
            running, self._running, self._app = self._running, None, _NOT_RUNNING
            if running is not None:
                running.close(deadline)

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
