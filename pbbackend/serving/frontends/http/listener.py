"""A listening HTTP socket, and the limit on its connections."""

import asyncio
import math
import socket

from pbbackend.serving.frontends.http._connection import Connection
from pbbackend.serving.frontends.http._exchange import SMALL_BODY_BYTES, HttpError
from pbbackend.serving.frontends.http.routes import HttpApi

_WARNING_INTERVAL_S = 60


class Listener:
    """At the limit, a new connection takes the place of the one that has been idle for longest."""

    _server: asyncio.Server

    def __init__(self, api: HttpApi, *, max_connections: int) -> None:
        self.api = api
        self.loop = asyncio.get_running_loop()
        # Each read is parsed at once, so all connections share it. It is too short to hold a whole large body.
        self.read_buffer = memoryview(bytearray(SMALL_BODY_BYTES))
        self.idle: dict[Connection, None] = {}  # Those that are owed no response, the longest silent first.
        self.is_closing = False
        self._connections: set[Connection] = set()
        self._max_connections = max_connections
        self._warned_at = -math.inf
        self._is_empty = asyncio.Event()

    async def start(self, bound: socket.socket) -> None:
        self._server = await self.loop.create_server(lambda: Connection(self), sock=bound, backlog=socket.SOMAXCONN)

    async def close(self, *, timeout_s: float) -> None:
        """Lets the requests that have arrived finish. What is left after `timeout_s` is cancelled."""
        self.is_closing = True
        self._server.close()
        for connection in list(self._connections):
            connection.shut_down(HttpError("the server is shutting down", 503))
        if self._connections:
            self._is_empty.clear()
            timer = self.loop.call_later(timeout_s, self._abort_all)
            await self._is_empty.wait()
            timer.cancel()

    def _abort_all(self) -> None:
        for connection in list(self._connections):
            connection.abort()

    def add(self, connection: Connection) -> None:
        self.idle[connection] = None
        self._connections.add(connection)
        if self.is_closing:
            connection.abort()
        elif len(self._connections) > self._max_connections:
            if self.loop.time() - self._warned_at >= _WARNING_INTERVAL_S:
                self._warned_at = self.loop.time()
                self.api.service.log.warning(
                    "the limit of %d HTTP connections is reached, so idle ones are closed: see --max-connections",
                    self._max_connections,
                )
            oldest = next(iter(self.idle))
            self.remove(oldest)
            if oldest is connection:
                busy = HttpError(f"all of the server's {self._max_connections:,} connections are busy", 503)
                connection.refuse(busy)
                connection.shut_down(busy)
                self.remove(connection)  # Its answer has made it idle again.
            else:
                oldest.abort()

    def note_activity(self, connection: Connection) -> None:
        self.idle.pop(connection, None)
        self.idle[connection] = None

    def remove(self, connection: Connection) -> None:
        self.idle.pop(connection, None)
        self._connections.discard(connection)
        if not self._connections:
            self._is_empty.set()
