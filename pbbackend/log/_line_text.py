"""A record as a text line, for a process that has no hub to make it.

A writer that is out of descriptors needs it and cannot import anything then, so this module is quick to load.
"""

import time

from pbbackend._core import native
from pbbackend._util.text import to_utf8
from pbbackend.log._record import Record
from pbbackend.log.fields import pack_fields, plain_fields


def text_line(record: Record) -> str:
    seconds, microseconds = divmod(round((record.time if 0 < record.time < 9e9 else time.time()) * 1e6), 10**6)
    stamp = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{microseconds:06}Z"
    origin = record.level_name, record.worker or f"pid-{record.pid}", f"{record.file.rpartition('/')[2]}:{record.line}"
    body = f"{record.message}\n{record.exception}" if record.exception else record.message
    fields = pack_fields(plain_fields(record.fields)) if record.fields else b""
    level, worker, place = map(to_utf8, origin)
    return native.text_line(stamp.encode(), level, worker, place, to_utf8(body), fields)
