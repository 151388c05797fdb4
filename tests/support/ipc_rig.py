"""A hub made of the native objects alone, with no thread, so that a test decides what the C gets and when."""

import os
import tempfile

from pbbackend._core import native
from pbbackend.log._control import LOG_RECORDS, POINTS
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._styles import TEXT

EVERY_KIND = LOG_RECORDS | POINTS


def mapping(body_bytes):
    with tempfile.TemporaryFile() as file:
        file.truncate(native.HEADER_BYTES + body_bytes)
        return native.Mapping(file.fileno(), native.HEADER_BYTES + body_bytes)


def raw_record(message=b"", *, level=20, name="main", **values):
    return RawRecord(level, name, f"/src/{name}", 12, name, 7, name, message=message, **values)


def payload(message=b"", **values):
    return native.encode_record(raw_record(message, **values), "")


def new_control():
    return native.Control(mapping(native.CONTROL_BYTES), create=True)


def new_drain(control):
    return native.Drain(control, f"pbbackend-rig-{os.getpid()}", recent_format=TEXT, must_write=False)


def render(line_format, payloads):
    """What the hub writes for each."""
    drain = new_drain(new_control())
    output = drain.add_output(EVERY_KIND, 0, line_format, -1)
    lines = []
    for each in payloads:
        assert drain.inject(each)
        lines.append(drain.take(output)[0].decode())
    return lines
