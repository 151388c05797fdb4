"""One HTTP request and its response, whether it came over our own socket or from an ASGI host."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from pbbackend.serving._errors import RequestError, brief
from pbbackend.serving._models import Model
from pbbackend.serving.frontends.service import ABANDONED, http_status

if TYPE_CHECKING:
    from pbbackend.serving.frontends.http.routes import HttpApi

SMALL_BODY_BYTES = 64 << 10  # A larger body needs one of its model's places.
JSON = b"Content-Type: application/json\r\n"

Body = bytes | memoryview


class HttpError(Exception):
    """A failure that only HTTP has, and that therefore has a status and no error code."""

    def __init__(self, message: str, status: int, headers: bytes = b"") -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class Client(Protocol):
    """Where a response goes: whole, or as a stream. `headers` are lines that each end in CRLF."""

    def send(self, status: int, headers: bytes, parts: Sequence[Body]) -> None: ...

    def begin_stream(self, status: int, headers: bytes) -> None: ...

    async def send_part(self, part: bytes) -> None:
        """Returns once the client can take more."""

    def end_stream(self) -> None: ...


def error_body(message: str) -> bytes:
    return json.dumps({"error": message}, separators=(",", ":")).encode()


class Exchange:
    """Its transport feeds it the body, has the api `handle` it or makes it `fail`, and must `close` it in the end."""

    def __init__(self, api: "HttpApi", client: Client, method: bytes, path: bytes, headers: dict[bytes, bytes]) -> None:
        """The names in `headers` are in lower case."""
        self.api, self.client = api, client
        self.method, self.path, self.headers = method, path, headers
        self.body: Body = b""
        self.model: Model | None = None  # Set for an inference, which is counted in the metrics.
        self.cancel_job: Callable[[], None] | None = None
        self._received: bytearray | None = None
        self._task: asyncio.Task[None] | None = None
        self._free_place: Callable[[], None] | None = None
        self.status = ABANDONED  # Until it is answered.
        self._began_at = time.monotonic()

    def length(self, header: str) -> int:
        """0 if there is no such header."""
        text = self.headers.get(header.lower().encode(), b"0")
        if not (text.strip().isdigit() and len(text) < 100):
            raise RequestError(f"{header} is {brief(text.decode('latin-1'))}, but must be a whole number from 0 up")
        return int(text)

    def admit(self, size: int) -> None:
        """Call it before the body grows to `size`. Raises HttpError or RequestError if the server cannot hold that."""
        if size > (limit := self.api.limits.max_body_bytes):
            raise HttpError(f"the body has more than the limit of {limit:,} bytes", 413)
        if size > SMALL_BODY_BYTES and self._free_place is None:
            self._free_place = self.api.take_place(self)

    def receive(self, chunk: bytes) -> None:
        """Adds to the body, or raises as `admit` does."""
        if (size := len(self.body) + len(chunk)) > self.api.free_body_bytes:
            self.admit(size)
        if not self.body:
            self.body = chunk
            return
        if self._received is None:
            self._received = bytearray(self.body)
        self.body = b""  # A bytearray cannot grow while there is a view of it.
        self._received += chunk
        self.body = memoryview(self._received)

    def take_body(self) -> Body:
        """Gives it up, so that its JSON need not stay in memory while the request waits."""
        body, self.body, self._received = self.body, b"", None
        return body

    def spawn(self, work: Callable[..., Coroutine[Any, Any, None]], *args: object) -> None:
        """Goes on in a task, whose error is sent to the client. Closing the exchange cancels it."""

        async def guarded() -> None:
            try:
                await work(*args)
            except Exception as error:
                self.fail(error)

        self._task = asyncio.create_task(guarded())

    def send(self, status: int, headers: bytes, parts: Sequence[Body]) -> None:
        self.status = status
        self.client.send(status, headers, parts)

    def send_json(self, document: object, status: int = 200) -> None:
        self.send(status, JSON, [json.dumps(document, separators=(",", ":")).encode()])

    def fail(self, error: Exception) -> None:
        if isinstance(error, HttpError):
            self.send(error.status, JSON + error.headers, [error_body(str(error))])
        else:
            error = self.api.service.as_request_error(error)
            self.send(http_status(error.code), JSON, [error_body(str(error))])

    def close(self) -> None:
        """The response has left the server, or the client has gone. In that case its work is cancelled."""
        if self.model is not None:
            self.api.service.metrics.count(self.model, self.status, time.monotonic() - self._began_at)
            self.model = None
        if self._task is not None:
            if self.status == ABANDONED:
                self._task.cancel()
            self._task = None
        if self.cancel_job is not None:
            self.cancel_job()
            self.cancel_job = None
        if self._free_place is not None:
            self._free_place()
            self.body, self._free_place, self._received = b"", None, None
