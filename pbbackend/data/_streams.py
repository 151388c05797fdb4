"""Reading a user's file as bytes, whether or not it is gzipped."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pbbackend.data._errors import data_error

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 18


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a DataError."""
    try:
        yield
    except OSError as error:
        raise data_error(path, f"cannot read the file: {error.strerror or error}") from None
    except MemoryError:
        raise data_error(path, "its content does not fit in memory") from None


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    with reading(path), path.open("rb") as file:
        # By content, because browsers unpack a download and leave its name as it was.
        is_gzip = file.peek(2).startswith(_GZIP_MAGIC)
        try:
            with gzip.GzipFile(fileobj=file) if is_gzip else file as stream:
                yield stream
        except EOFError:
            raise data_error(path, "truncated: the gzip stream ends early; download the file again") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise data_error(path, f"damaged gzip stream ({error}); download the file again") from None


def read_up_to(stream: IO[bytes] | io.BufferedIOBase, size: int, start: bytes = b"") -> bytearray:
    """Allocates only for bytes that arrive, since `size` may be from a damaged header. numpy needs no copy of it."""
    content = bytearray(start)
    while len(content) < size and (chunk := stream.read(min(_CHUNK_BYTES, size - len(content)))):
        content += chunk
    return content
