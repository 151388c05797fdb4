"""gzip and deflate. zlib releases the GIL, so large bodies are worked on in threads."""

import asyncio
import re
import zlib
from collections.abc import Sequence

from pbbackend.serving._errors import RequestError, brief
from pbbackend.serving.frontends.http._exchange import SMALL_BODY_BYTES, Body, Exchange, HttpError

_WINDOWS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}
_EITHER_WINDOW = zlib.MAX_WBITS | 32
_ACCEPTED = re.compile(rb"\b(gzip|deflate)\s*(?:;\s*q=([01](?:\.\d*)?))?")
_STEP_BYTES = 1 << 20


async def inflate_body(exchange: Exchange) -> None:
    """Replaces the body. It is admitted like one that was sent at that size, before more than a little is inflated."""
    encoding = exchange.headers.pop(b"content-encoding").strip().lower()
    if encoding == b"identity":
        return
    if encoding not in _WINDOWS:
        shown = brief(encoding.decode("latin-1"))
        raise HttpError(f"Content-Encoding {shown} is not supported: use gzip, deflate or none", 415)
    body, limit = memoryview(exchange.take_body()), exchange.api.limits.max_body_bytes
    data = _inflate(body, SMALL_BODY_BYTES) if len(body) <= SMALL_BODY_BYTES else None
    if data is None and limit > SMALL_BODY_BYTES:
        exchange.admit(limit)
        data = await asyncio.to_thread(_inflate, body, limit)
    if data is None or len(data) > limit:
        raise HttpError(f"the body decompresses to more than the limit of {limit:,} bytes", 413)
    exchange.body = memoryview(data)


def _inflate(body: memoryview, max_bytes: int) -> bytearray | None:
    """Takes gzip and deflate alike. Gives None if there is more than `max_bytes`."""
    stream, data = zlib.decompressobj(_EITHER_WINDOW), bytearray()
    try:
        for start in range(0, len(body), _STEP_BYTES):
            part = stream.decompress(body[start : start + _STEP_BYTES], min(_STEP_BYTES, max_bytes + 1))
            while part:
                data += part
                if len(data) > max_bytes:
                    return None
                part = b"" if stream.eof else stream.decompress(stream.unconsumed_tail, _STEP_BYTES)
            if stream.unused_data:
                break
    except zlib.error as error:
        raise RequestError(f"the body cannot be decompressed: {error}") from None
    if not stream.eof or stream.unused_data:
        raise RequestError("the body cannot be decompressed: it is cut short, or has data after its end")
    return data


def accepted_encoding(header: bytes) -> bytes | None:
    weights = {name: float(weight or 1) for name, weight in _ACCEPTED.findall(header.lower())}
    best: bytes | None = max(weights, key=weights.__getitem__, default=None)
    return best if weights.get(best) else None


def compress(parts: Sequence[Body], encoding: bytes) -> list[Body]:
    stream = zlib.compressobj(1, wbits=_WINDOWS[encoding])
    return [*map(stream.compress, parts), stream.flush()]
