"""The parts of a text line, made in Python as the hub makes them in C.

A writer that is out of descriptors needs them and cannot import anything then, so this module is quick to load.
"""

import re
import time
from typing import Any

from pbbackend._util.text import indented, one_line
from pbbackend.log._record import Record
from pbbackend.log.fields import plain_fields

_NEEDS_QUOTES = r'[\x00- "=\[\]]|\A\Z'
_NEEDS_ESCAPE = '["\\\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]'
_SHORT_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_JSON_WORDS = {"None": "null", "True": "true", "False": "false", "nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def text_line(record: Record) -> str:
    seconds, microseconds = divmod(round((record.time if 0 < record.time < 9e9 else time.time()) * 1e6), 10**6)
    stamp = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{microseconds:06}Z"
    origin = record.level_name, record.worker or f"pid-{record.pid}", f"{record.file.rpartition('/')[2]}:{record.line}"
    fields = f"[{pairs(plain_fields(record.fields))}] " if record.fields else ""
    body = f"{record.message}\n{record.exception}" if record.exception else record.message
    return f"{stamp} {' '.join(map(column, origin))} {fields}{indented(body)}\n"


def pairs(fields: dict[str, Any]) -> str:
    return " ".join(f"{_word(key)}={_value(value)}" for key, value in fields.items())


def column(text: str) -> str:
    return text if text.isprintable() else one_line(text).replace("\t", "\\t")


def _word(text: str) -> str:
    return _json(text) if re.search(_NEEDS_QUOTES, text) else column(text)


def _value(value: object) -> str:
    return _word(value) if isinstance(value, str) else _json(value)


def _json(value: object) -> str:
    """json.dumps either escapes all that is not ASCII, or lets some control characters through."""
    if isinstance(value, str):
        escaped = re.sub(_NEEDS_ESCAPE, lambda found: _SHORT_ESCAPES.get(found[0], f"\\u{ord(found[0]):04x}"), value)
        return f'"{escaped}"'
    if isinstance(value, dict):
        return "{" + ",".join(f"{_json(key)}:{_json(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_json, value)) + "]"
    return _JSON_WORDS.get(text := repr(value), text)
