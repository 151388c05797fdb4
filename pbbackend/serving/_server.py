"""ModelServer, which starts and closes a repository's models and their front ends."""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pbbackend._util.deadline import Deadline
from pbbackend.errors import BadValue, PoolClosed
from pbbackend.log import LogHub
from pbbackend.serving import limits
from pbbackend.serving._addresses import Address, check_address
from pbbackend.serving._control import Control
from pbbackend.serving._errors import RequestError
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._running import Running, Settings
from pbbackend.serving.frontends.http.asgi import AsgiApp, Receive, Scope, Send, send_error

_Folder = str | os.PathLike[str]


class ModelServer:
    """Serves Triton-style model repositories, or a run's folder, by KServe v2. It has no authentication.

    It is an ASGI app. Run as the whole app, it starts and closes with the lifespan. Mounted, it gets no lifespan: use
    `with` in the host's. It also listens by itself on `http` and `grpc`, each a host and a port, if they are given.
    `metrics` is such an address for /metrics as well, or False to have no such page.

    Each model lets `max_queue` requests wait, and has `timeout_s` for one, the wait included. Its stubs log to `hub`;
    by default, to wherever this process logs. `verbose` turns on the models' `log_verbose` records, and `log_settings`
    are the first values of those at v2/logging. That page also shows `shown_log_file` and `shown_log_format`, which
    only describe the hub. The other options are those of `pbbackend serve`.
    """

    def __init__(
        self,
        repository: _Folder | Sequence[_Folder],
        *,
        hub: LogHub | None = None,
        http: Address | None = None,
        grpc: Address | None = None,
        metrics: Address | bool = True,
        max_body_bytes: int = limits.MAX_BODY_BYTES,
        max_queue: int = limits.MAX_QUEUE,
        max_connections: int = limits.MAX_CONNECTIONS,
        timeout_s: float = limits.TIMEOUT_S,
        verbose: bool = False,
        log_settings: Mapping[str, Any] | None = None,
        shown_log_file: str = "",
        shown_log_format: str = "default",
        model_control_mode: str = "none",
        load_models: Sequence[str] = (),
        exit_on_error: bool = True,
        strict_readiness: bool = True,
        model_config_name: str = "",
        auto_complete_config: bool = True,
    ) -> None:
        folders = [repository] if isinstance(repository, str | os.PathLike) else repository
        if not folders:
            raise BadValue("there is no model repository to serve")
        given = {"http": http, "grpc": grpc, "metrics": None if isinstance(metrics, bool) else metrics}
        addresses = {name: address for name, address in given.items() if address is not None}
        for name, address in addresses.items():
            check_address(name, address)
        self._settings = Settings(
            repositories=[Path(os.path.abspath(os.path.expanduser(folder))) for folder in folders],
            hub=hub,
            control=Control(
                mode=model_control_mode,
                load_models=load_models,
                exit_on_error=exit_on_error,
                strict_readiness=strict_readiness,
                config_name=model_config_name,
                auto_complete=auto_complete_config,
            ),
            limits=limits.Limits(
                max_body_bytes=max_body_bytes, max_queue=max_queue, max_connections=max_connections, timeout_s=timeout_s
            ),
            log_settings=LogSettings(verbose=verbose, file=shown_log_file, format=str(shown_log_format)),
            addresses=addresses,
            has_metrics=metrics is not False,
        )
        try:
            self._settings.log_settings.change(log_settings or {})
        except RequestError as error:
            raise BadValue(str(error)) from None
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._running: Running | None = None
        self._app: AsgiApp | None = None
        self._lock = threading.Lock()  # Not held while models initialize, so that they can be closed meanwhile.

    def _notice_fork(self) -> None:
        """A forked child has neither the thread nor the stubs, so there the server is not running."""
        if self._pid != os.getpid():
            self._reset()

    @property
    def ports(self) -> dict[str, int]:
        """Where it listens by itself while it runs, under the keys "http", "grpc" and "metrics"."""
        self._notice_fork()
        running = self._running
        return {} if running is None else dict(running.ports)

    def start(self) -> Self:
        """Blocks until every model is ready. If one cannot be, raises ConfigError and leaves nothing running.

        A `close` from another thread ends the wait, with PoolClosed.
        """
        return self._start(lambda: True)

    def _start(self, is_wanted: Callable[[], bool]) -> Self:
        self._notice_fork()
        try:
            with self._lock:
                if self._running is None and is_wanted():
                    self._running = Running(self._settings)
                running = self._running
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
        """Finishes the requests that have arrived, and lets the models finalize. `timeout_s` ends all of that."""
        deadline = Deadline(timeout_s)
        self._notice_fork()
        with self._lock:
            running, self._running, self._app = self._running, None, None
            if running is not None:
                running.close(timeout_s=deadline.left_s)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._notice_fork()
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif (app := self._app) is not None:
            await app(scope, receive, send)
        else:
            message = "the model server is not running: a host that mounts it must start it, as by `with`"
            await send_error(send, message, 503)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        is_wanted = True
        await receive()
        try:
            try:
                await asyncio.to_thread(self._start, lambda: is_wanted)
            except Exception as error:
                await send({"type": "lifespan.startup.failed", "message": str(error)})
                raise
            await send({"type": "lifespan.startup.complete"})
            await receive()
        finally:
            is_wanted = False  # The start's thread outlives a cancellation, and may not have launched anything yet.
            await asyncio.to_thread(self.close)
        await send({"type": "lifespan.shutdown.complete"})
