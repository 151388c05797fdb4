"""Replacing a file so that readers, and a process killed meanwhile, see the old one or the new one, never a part."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False, tag: str = "") -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` if the block succeeds.

    With `durable`, the new file survives a loss of power once this returns, and the old one does until then. Writers
    that may run at the same time each need a different `tag`.
    """
    partial = path.with_name(f".{tag or path.name}.partial")
    try:
        yield partial
        if durable:
            sync(partial)
        partial.replace(path)
        if durable:
            sync(path.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_whole(path: Path, content: bytes, *, durable: bool = False) -> None:
    with replacing(path, durable=durable) as partial:
        partial.write_bytes(content)


def sync(path: Path) -> None:
    """Flushes a file or a folder to disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(fd)
