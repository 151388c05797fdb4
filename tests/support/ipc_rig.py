"""A hub made of the native objects alone, with no thread, so that a test decides what the C gets and when."""

import os
import struct
import tempfile

from pbbackend._core import native


def mapping(body_bytes):
    with tempfile.TemporaryFile() as file:
        file.truncate(native.HEADER_BYTES + body_bytes)
        return native.Mapping(file.fileno(), native.HEADER_BYTES + body_bytes)


def sized(*parts):
    return b"".join(struct.pack("<I", len(part)) + part for part in parts)


def site(*, level=20, name=b"main", format=b""):
    return struct.pack("<Iii", 7, 12, level) + sized(b"INFO", name, name, b"/src/" + name, name, format)


def payload(message=b"", *, time_ns=0, fields=b"", exception=b"", **where):
    flags = native.RECORD_TEXT | native.RECORD_FIELDS | native.RECORD_EXCEPTION
    head = struct.pack("<qHHI", time_ns, native.SITE_INLINE, flags, 0)
    return head + sized(site(**where), message, fields, exception)


def new_control():
    return native.Control(mapping(native.CONTROL_BYTES), create=True)


def new_drain(control):
    return native.Drain(control, f"pbbackend-rig-{os.getpid()}", must_write=False)


def render(style, payloads):
    """What the hub writes for each."""
    drain = new_drain(new_control())
    output = drain.add_output(style, 0, -1)
    lines = []
    for each in payloads:
        assert drain.inject(each)
        lines.append(drain.take(output)[0].decode())
    return lines
