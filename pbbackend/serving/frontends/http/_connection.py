"""One client's HTTP/1.1 connection. llhttp parses it, through httptools."""

import asyncio
import http
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import httptools
import numpy as np

from pbbackend.serving._errors import RequestError
from pbbackend.serving.frontends.http._exchange import SMALL_BODY_BYTES, Body, Exchange, HttpError

if TYPE_CHECKING:
    from pbbackend.serving.frontends.http.listener import Listener

_MAX_HEAD_BYTES = 64 << 10
_STATUS_LINES = {int(each): f"HTTP/1.1 {each} {each.phrase}\r\n".encode() for each in http.HTTPStatus}


class Connection(asyncio.BufferedProtocol):
    """Answers its requests one at a time, in order. The methods named `on_...` are the parser's callbacks."""

    _transport: asyncio.Transport

    def __init__(self, listener: "Listener") -> None:
        self._listener, self._api = listener, listener.api
        self._parser = httptools.HttpRequestParser(self)
        # The request that is arriving.
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._head_bytes = 0  # Read since the last end of a head or piece of a body.
        self._arriving: Exchange | None = None
        self._is_mid_request = self._expects_continue = self._arriving_keeps_alive = False
        self._unfilled: memoryview | None = None  # The rest of a large body, which is read in place, past the parser.
        self._refusal: Exception | None = None  # Once set, input is discarded and this is the last response.
        # Those that have arrived, each with whether the connection stays open after it.
        self._waiting: deque[tuple[Exchange, bool]] = deque()
        self._current: Exchange | None = None
        self._keeps_alive = True
        self._is_reading = True
        self._writable: asyncio.Future[None] | None = None  # Set while the client is behind.
        self._is_written = self._is_chunked = False
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._listener.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_timer()
        self._listener.remove(self)
        for exchange in self._current, self._arriving, *(exchange for exchange, _ in self._waiting):
            if exchange is not None:
                exchange.close()
        self._waiting.clear()
        self._current = self._arriving = self._unfilled = self._refusal = None
        del self._parser

    def abort(self) -> None:
        self._transport.abort()

    def shut_down(self, reason: HttpError) -> None:
        """Finishes the response that is due, if any, and then closes."""
        self._keeps_alive = False
        if self._current is None:
            if self._is_mid_request and self._refusal is None:
                self.refuse(reason)
            self._transport.close()

    def refuse(self, error: Exception) -> None:
        self._refusal, self._unfilled = self._refusal or error, None
        self._advance()

    # Reading

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled or self._listener.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._refusal is not None:
            return
        if self._unfilled is not None:
            self._fill(nbytes)
        else:
            self._head_bytes += nbytes
            data = self._listener.read_buffer[:nbytes]
            if self._head_bytes > _MAX_HEAD_BYTES:
                data = self._parse_to_head_limit(data)
            self._parse(data)
            if self._is_mid_request and self._arriving is None and not self._head_bytes:
                self._head_bytes = self._size_of_last_head(self._listener.read_buffer[:nbytes])
        self._advance()

    def _parse_to_head_limit(self, data: memoryview) -> memoryview:
        """Returns the rest. A read is no longer than the limit, so only a head from an earlier read can pass it."""
        room = len(data) - (self._head_bytes - _MAX_HEAD_BYTES)
        self._parse(data[:room])
        if self._head_bytes and self._refusal is None:
            self._refusal = HttpError(f"the headers have more than the limit of {_MAX_HEAD_BYTES:,} bytes", 431)
        return data[room:]

    def _size_of_last_head(self, data: memoryview) -> int:
        """For a read that ends one request and begins the next. The parser does not tell where."""
        tail = bytes(data).rpartition(b"\r\n\r\n")[2]  # It may begin with a body.
        url_at = tail.rfind(b" %s HTTP/1.1\r\n" % self._url)
        return len(self._url) if url_at < 0 else len(tail) - url_at

    def _parse(self, data: Body) -> None:
        while self._refusal is None:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                # The parser skips the body of a request that offers another protocol, as Java's client does. So it
                # gets the request again, without the offer.
                if self._headers.pop(b"upgrade", None) is None:
                    self._refusal = HttpError("CONNECT is not supported", 405)
                    return
                lines = b"".join(b"%s: %s\r\n" % header for header in self._headers.items())
                rest = data[upgrade.args[0] :]
                data = b"%s %s HTTP/1.1\r\n%s\r\n%s" % (self._parser.get_method(), self._url, lines, rest)
                self._parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError as error:
                self._refusal = self._refusal or HttpError(f"the request is not valid HTTP/1.1: {error}", 400)

    def _fill(self, size: int) -> None:
        assert self._unfilled is not None
        self._unfilled = self._unfilled[size:] or None
        if self._unfilled is None:
            self.on_message_complete()
            self._parser = httptools.HttpRequestParser(self)  # The old one has not seen the end of this body.

    def on_message_begin(self) -> None:
        self._url, self._headers, self._is_mid_request = b"", {}, True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # Not a trailer.
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        path = self._url.partition(b"?")[0] if self._url[:1] == b"/" else httptools.parse_url(self._url).path or b""
        exchange = self._arriving = Exchange(self._api, self, self._parser.get_method(), path, self._headers)
        self._head_bytes = 0
        self._expects_continue = b"expect" in self._headers
        self._arriving_keeps_alive = self._parser.should_keep_alive() and self._parser.get_http_version() == "1.1"
        if (size := int(self._headers.get(b"content-length", 0))) > SMALL_BODY_BYTES:
            try:
                exchange.admit(size)
            except (HttpError, RequestError) as error:
                self._refusal = error.with_traceback(None)
                raise  # That stops the parser.
            # Unlike a bytearray it is not cleared, so it takes memory only as the body arrives.
            exchange.body = self._unfilled = np.empty(size, np.uint8).data

    def on_body(self, chunk: bytes) -> None:
        assert self._arriving is not None
        self._head_bytes = 0
        if self._unfilled is not None:
            self._unfilled[: len(chunk)] = chunk
            self._unfilled = self._unfilled[len(chunk) :]
            return
        try:
            self._arriving.receive(chunk)
        except (HttpError, RequestError) as error:
            self._refusal = error.with_traceback(None)
            raise

    def on_message_complete(self) -> None:
        if self._arriving is not None:
            self._waiting.append((self._arriving, self._arriving_keeps_alive))
            self._arriving = None
            self._is_mid_request = self._expects_continue = False
            if self._timer is not None and self._current is None:
                self._stop_timer()

    def _advance(self) -> None:
        """Starts what is next, unless a response is still due."""
        if self._transport.is_closing():
            return
        if self._current is None and self._waiting:
            self._current, self._keeps_alive = self._waiting.popleft()
            self._listener.idle.pop(self, None)
            self._api.handle(self._current)
        elif self._current is None and self._refusal is not None:
            self._send_refusal(self._refusal)
        elif self._current is None and self._is_mid_request:
            self._listener.note_activity(self)
            if self._expects_continue:
                self._expects_continue = False
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if self._timer is None:
                self._timer = self._listener.loop.call_later(self._api.limits.timeout_s, self._time_out_request)
        # It reads on during a request, which is how it learns that the client has left, but not past the next one.
        if self._is_reading == bool(self._waiting) and not self._transport.is_closing():
            self._is_reading = not self._is_reading
            self._transport.resume_reading() if self._is_reading else self._transport.pause_reading()

    def _time_out_request(self) -> None:
        self.refuse(HttpError(f"the request did not arrive in {self._api.limits.timeout_s:g} s", 408))

    def _send_refusal(self, error: Exception) -> None:
        self._stop_timer()
        self._current = self._arriving or Exchange(self._api, self, b"", b"", {})
        self._arriving, self._keeps_alive = None, False
        self._current.fail(error)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    # Writing

    def send(self, status: int, headers: bytes, parts: Sequence[Body]) -> None:
        if self._current is None or self._transport.is_closing():
            return
        if not self._keeps_alive:
            headers += b"Connection: close\r\n"
        size = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        head = b"%s%sContent-Length: %d\r\n\r\n" % (_STATUS_LINES[status], headers, size)
        if self._current.method == b"HEAD":
            self._transport.write(head)
        elif size <= SMALL_BODY_BYTES:
            self._transport.write(b"".join((head, *parts)))
        else:
            self._transport.writelines((head, *parts))
        self._finish()

    def begin_stream(self, status: int, headers: bytes) -> None:
        self._is_chunked = self._keeps_alive  # An HTTP/1.0 client knows no chunks, and reads until the end.
        framing = b"Transfer-Encoding: chunked" if self._is_chunked else b"Connection: close"
        self._write(b"%s%s%s\r\n\r\n" % (_STATUS_LINES[status], headers, framing))

    async def send_part(self, part: bytes) -> None:
        self._write(b"%x\r\n%s\r\n" % (len(part), part) if self._is_chunked else part)
        if self._writable is not None:
            await asyncio.shield(self._writable)

    def end_stream(self) -> None:
        if self._is_chunked:
            self._write(b"0\r\n\r\n")
        self._finish()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def pause_writing(self) -> None:
        self._writable = self._listener.loop.create_future()
        self._watch_writing(None)

    def resume_writing(self) -> None:
        if self._writable is not None:
            self._writable.set_result(None)
        self._writable = None
        self._stop_timer()
        if self._is_written:
            self._finish()

    def _watch_writing(self, unsent_before: int | None) -> None:
        """Drops a client that reads nothing for a whole timeout."""
        self._stop_timer()
        if (unsent := self._transport.get_write_buffer_size()) == unsent_before:
            self.abort()
        else:
            self._timer = self._listener.loop.call_later(self._api.limits.timeout_s, self._watch_writing, unsent)

    def _finish(self) -> None:
        """The exchange keeps its place until its response has left, or slow readers could fill the memory."""
        self._is_written = self._writable is not None
        if self._is_written or self._current is None:
            return
        exchange, self._current = self._current, None
        exchange.close()
        self._listener.idle[self] = None
        if self._keeps_alive:
            if self._waiting or self._is_mid_request or self._refusal is not None:
                self._listener.loop.call_soon(self._advance)
        elif self._refusal is None or self._listener.is_closing or self._transport.is_closing():
            self._transport.close()
        else:  # Closing with unread input would reset the connection, and the client might never see the refusal.
            self._transport.write_eof()
            self._timer = self._listener.loop.call_later(self._api.limits.timeout_s, self.abort)
