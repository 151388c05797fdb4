"""The HTTP front end in a host's ASGI server. Each request crosses to the models' own event loop."""

import asyncio
import contextlib
import urllib.parse
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any

from pbbackend.serving.frontends.http._exchange import JSON, Body, Exchange, HttpError, error_body
from pbbackend.serving.frontends.http.routes import HttpApi

Message = MutableMapping[str, Any]
Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_CLOSED = HttpError("the server is shutting down", 503)


async def send_error(send: Send, message: str, status: int) -> None:
    await send(_start(status, JSON))
    await send(_body(error_body(message)))


def _start(status: int, headers: bytes) -> Message:
    pairs = [line.split(b": ", 1) for line in headers.splitlines()]
    return {"type": "http.response.start", "status": status, "headers": [(key.lower(), text) for key, text in pairs]}


def _body(data: bytes, *, has_more: bool = False) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": has_more}


class AsgiApp:
    """Make and close it on the models' loop. It is called on the host's."""

    def __init__(self, api: HttpApi) -> None:
        self.api = api
        self.loop = asyncio.get_running_loop()
        self.clients: set[_Client] = set()  # Those that are owed a response. The host's loop adds to it.
        self.is_closed = False
        self._is_empty = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Client(self, scope).serve(receive, send)

    async def close(self, *, timeout_s: float) -> None:
        """Lets the requests that have arrived finish. What is left after `timeout_s` is cancelled."""
        self.is_closed = True
        for client in list(self.clients):
            if client.is_receiving:
                client.end(_CLOSED)
        if self.clients:
            self._is_empty.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_empty.wait(), timeout_s)
        for client in list(self.clients):
            client.end(_CLOSED)

    def remove(self, client: "_Client") -> None:
        self.clients.discard(client)
        if not self.clients:
            self._is_empty.set()


class _Client:
    def __init__(self, app: AsgiApp, scope: Scope) -> None:
        self._app = app
        self._host_loop = asyncio.get_running_loop()
        # For the host to send. A future in it is resolved when the host gets that far, and None is the end.
        self._outbox: asyncio.Queue[Message | asyncio.Future[None] | None] = asyncio.Queue()
        path = urllib.parse.quote(scope["path"].removeprefix(scope.get("root_path", "")), errors="replace")
        self._exchange = Exchange(app.api, self, scope["method"].encode(), path.encode(), dict(scope["headers"]))
        self.is_receiving = self._is_open = True  # These three belong to the models' loop.
        self._is_streaming = False

    # On the host's loop

    async def serve(self, receive: Receive, send: Send) -> None:
        self._app.clients.add(self)
        if self._app.is_closed:
            self._app.clients.discard(self)
            return await send_error(send, str(_CLOSED), _CLOSED.status)
        self._tell(self._open)
        reader = asyncio.create_task(self._read(receive))
        try:
            while (item := await self._outbox.get()) is not None:
                if isinstance(item, asyncio.Future):
                    self._tell(lambda sent: sent.done() or sent.set_result(None), item)
                else:
                    await send(item)
        finally:
            reader.cancel()
            self._tell(self._close)

    async def _read(self, receive: Receive) -> None:
        timeout_s = self._app.api.limits.timeout_s
        late = HttpError(f"the request did not arrive in {timeout_s:g} s", 408)
        timer = self._host_loop.call_later(timeout_s, self._tell, self.end, late)
        try:
            while (message := await receive())["type"] == "http.request":
                if is_last := not message.get("more_body"):
                    timer.cancel()
                self._tell(self._receive, message.get("body", b""), is_last)
                await asyncio.sleep(0)
        finally:
            timer.cancel()
            self._outbox.put_nowait(None)

    def _tell(self, function: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, after ending every client.
            self._app.loop.call_soon_threadsafe(function, *args)

    # On the models' loop

    def _open(self) -> None:
        try:
            if self._is_open:
                self._exchange.admit(self._exchange.length("Content-Length"))
        except Exception as error:
            self.end(error)

    def _receive(self, chunk: bytes, is_last: bool) -> None:
        if not (self._is_open and self.is_receiving):
            return
        try:
            self._exchange.receive(chunk)
        except Exception as error:
            return self.end(error)
        if is_last:
            self.is_receiving = False
            self._app.api.handle(self._exchange)

    def end(self, error: Exception) -> None:
        if self._is_open and self._is_streaming:
            self._post(_body(b"data: %s\n\n" % error_body(str(error))), None)
        elif self._is_open:
            self._exchange.fail(error)
        self._close()

    def _close(self) -> None:
        self._mark_answered()
        self._exchange.close()

    def _mark_answered(self) -> None:
        self._is_open = False
        self._app.remove(self)

    def _post(self, *items: Message | asyncio.Future[None] | None) -> None:
        with contextlib.suppress(RuntimeError):  # The host's loop has closed.
            self._host_loop.call_soon_threadsafe(lambda: list(map(self._outbox.put_nowait, items)))

    def send(self, status: int, headers: bytes, parts: Sequence[Body]) -> None:
        self._mark_answered()
        body = b"".join(parts)
        self._post(_start(status, b"%sContent-Length: %d\r\n" % (headers, len(body))), _body(body), None)

    def begin_stream(self, status: int, headers: bytes) -> None:
        self._is_streaming = True
        self._post(_start(status, headers))

    async def send_part(self, part: bytes) -> None:
        sent = self._app.loop.create_future()
        self._post(_body(part, has_more=True), sent)
        await sent

    def end_stream(self) -> None:
        self._mark_answered()
        self._post(_body(b""), None)
