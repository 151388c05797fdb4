"""A model server from its start to its close: a thread whose event loop has the models and every front end."""

import asyncio
import concurrent.futures
import contextlib
import resource
import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvloop

from pbbackend._util.deadline import Deadline
from pbbackend.errors import ConfigError, PoolClosed
from pbbackend.log import LogHub, get_logger
from pbbackend.serving._addresses import Address, bind, written
from pbbackend.serving._control import Control
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._models import ModelSet
from pbbackend.serving.frontends.grpc.server import GrpcServer
from pbbackend.serving.frontends.http.asgi import AsgiApp
from pbbackend.serving.frontends.http.codec import Codec
from pbbackend.serving.frontends.http.listener import Listener
from pbbackend.serving.frontends.http.routes import HttpApi
from pbbackend.serving.frontends.service import Service
from pbbackend.serving.limits import Limits

_DRAIN_SHARE = 0.8  # Of the time for closing. The rest is kept for `finalize`, since a stream may never end.
_CONNECTIONS_SHARE = 0.75  # Of the process's descriptors. The rest is kept for stubs and files.


@dataclass(frozen=True, kw_only=True)
class Settings:
    repositories: Sequence[Path]
    hub: LogHub | None
    control: Control
    limits: Limits
    log_settings: LogSettings
    addresses: Mapping[str, Address]  # Some of "http", "grpc" and "metrics".
    has_metrics: bool


class Running:
    """Begins to start at once. Whatever `started` gives, `close` must follow."""

    def __init__(self, settings: Settings) -> None:
        self.started: concurrent.futures.Future[AsgiApp] = concurrent.futures.Future()
        self.ports: dict[str, int] = {}
        self._settings = settings
        self._log = (get_logger if settings.hub is None else settings.hub.get_logger)("pbbackend.serving")
        self._front_ends: list[AsgiApp | Listener | GrpcServer] = []
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._loop = uvloop.new_event_loop()
        self._deadline: asyncio.Future[Deadline] = self._loop.create_future()  # Set by `close`.
        threading.Thread(target=self._run, name="pbbackend-serving", daemon=True).start()

    def close(self, *, timeout_s: float | None) -> None:
        """Call it once. If the wait is interrupted, the closing goes on."""
        with contextlib.suppress(RuntimeError):  # The loop has failed, which `_ended` tells.
            self._loop.call_soon_threadsafe(self._deadline.set_result, Deadline(timeout_s))
        self._ended.result()

    def _run(self) -> None:
        try:
            with contextlib.closing(self._loop), contextlib.ExitStack() as stack:
                self._loop.run_until_complete(self._serve(stack))
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)
        if not self.started.done():
            self.started.set_exception(PoolClosed("the model server was closed while it was starting"))

    async def _serve(self, stack: contextlib.ExitStack) -> None:
        settings = self._settings
        models = ModelSet(
            settings.repositories,
            control=settings.control,
            limits=settings.limits,
            log_settings=settings.log_settings,
            hub=settings.hub,
        )
        codec = Codec(timeout_s=settings.limits.timeout_s, hub=settings.hub)
        starting = asyncio.create_task(self._start(models, codec, stack))
        deadline = await self._deadline
        stack.callback(lambda: codec.close(timeout_s=deadline.left_s))  # It blocks, so it runs after the loop.
        drain_s = min(deadline.left_s * _DRAIN_SHARE, 1e6)
        await asyncio.gather(*(front_end.close(timeout_s=drain_s) for front_end in self._front_ends))
        await models.close(timeout_s=deadline.left_s)
        for task in (left := {starting, *asyncio.all_tasks()} - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    async def _start(self, models: ModelSet, codec: Codec, stack: contextlib.ExitStack) -> None:
        try:
            # Before the models load, so that a port in use is reported at once.
            sockets = {name: stack.enter_context(bind(name, each)) for name, each in self._settings.addresses.items()}
            codec.launch()
            await models.start()
            await codec.wait_until_ready(instances=sum(model.instance_count for model in models))
            if self._deadline.done():
                return
            service = Service(models, limits=self._settings.limits, log=self._log)
            app = AsgiApp(HttpApi(service, codec, metrics=self._settings.has_metrics))
            self._front_ends.append(app)
            await self._listen(app.api, sockets)
        except Exception as error:
            if not self._deadline.done():
                self.started.set_exception(error)
        else:
            self.started.set_result(app)

    async def _listen(self, api: HttpApi, sockets: Mapping[str, socket.socket]) -> None:
        most = self._settings.limits.max_connections
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if sockets and 0 < descriptors < most * len(sockets) / _CONNECTIONS_SHARE:
            most = int(descriptors * _CONNECTIONS_SHARE / len(sockets))
            self._log.warning("each port takes only %d connections, since `ulimit -n` is %d", most, descriptors)
        lines = []
        for name, bound in sockets.items():
            host, self.ports[name] = bound.getsockname()[:2]
            address = written(host, self.ports[name])
            if name == "grpc":
                self._front_ends.append(server := GrpcServer(api.service, max_connections=most))
                bound.close()  # grpcio makes its own.
                try:
                    await server.start(address)
                except RuntimeError as error:
                    raise ConfigError(f"cannot listen on {address}: {error}") from None
            else:
                own = api if name == "http" else HttpApi(api.service, api.codec, inference=False)
                listener = Listener(own, max_connections=most)
                await listener.start(bound)
                self._front_ends.append(listener)
            lines.append(
                f"metrics are at http://{address}/metrics" if name == "metrics" else f"listening on {name}://{address}"
            )
        for line in reversed(lines):
            self._log.info("%s", line)
