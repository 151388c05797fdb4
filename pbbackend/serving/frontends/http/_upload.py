"""Receiving a request's body, within a limit on its size."""

import asyncio
import zlib

from starlette.requests import ClientDisconnect, Request

from pbbackend.serving._errors import RequestError, brief

_MAX_INFLATED_ON_LOOP_BYTES = 1024  # Of compressed data, which inflates to about 1 MB at most.


class HttpError(Exception):
    """A failure that only HTTP has, and that therefore has a status and no error code."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def length_header(request: Request, header: str) -> int | None:
    text = request.headers.get(header)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 100):
        raise RequestError(f"{header} is {brief(text)}, but must be a whole number from 0 up")
    return None if text is None else int(text)


async def read_body(request: Request, *, max_bytes: int) -> bytes:
    """Decompresses it if need be. The limit applies both before and after that."""
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HttpError(f"Content-Encoding {brief(encoding)} is not supported: use gzip, deflate or none", 415)
    body = await _receive(request, max_bytes)
    if encoding == "identity":
        return body
    if len(body) <= _MAX_INFLATED_ON_LOOP_BYTES:
        return _inflate(body, max_bytes)
    return await asyncio.to_thread(_inflate, body, max_bytes)  # zlib releases the GIL.


async def _receive(request: Request, max_bytes: int) -> bytes:
    """A body that states too great a length is refused unread, and a chunked one as soon as it passes the limit."""
    if (stated := length_header(request, "Content-Length") or 0) > max_bytes:
        raise HttpError(f"the body has {stated:,} bytes, but the limit is {max_bytes:,}", 413)
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > max_bytes:
                raise HttpError(f"the body has more than the limit of {max_bytes:,} bytes", 413)
            chunks.append(chunk)
    except ClientDisconnect:
        raise RequestError("the client left before it had sent the body") from None
    return b"".join(chunks)


def _inflate(body: bytes, max_bytes: int) -> bytes:
    """Takes gzip and deflate alike."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        data = stream.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise RequestError(f"the body cannot be decompressed: {error}") from None
    if len(data) > max_bytes:
        raise HttpError(f"the body decompresses to more than the limit of {max_bytes:,} bytes", 413)
    if not stream.eof:
        raise RequestError("the body cannot be decompressed: it is cut short")
    return data
