"""The line formats that a sink's `style` names."""

import logging
from dataclasses import dataclass
from typing import Literal

from pbbackend.errors import BadValue
from pbbackend.log._line_format import (
    Has,
    Part,
    by_level,
    json_string,
    line_format,
    microseconds,
    only_with,
    utc_time,
    value,
)

Style = Literal["text", "json", "triton", "triton-iso8601"]

LEVEL_COLORS = {logging.NOTSET: "34", logging.INFO: "32", logging.WARNING: "33", logging.ERROR: "1;31"}

TIMESTAMP: tuple[Part, ...] = utc_time("%Y-%m-%dT%H:%M:%S."), microseconds(), "Z"
_PLACE: tuple[Part, ...] = value("file_name", "one_line"), ":", value("line")
_LEVEL_NAME, _WORKER = value("level_name", "one_line"), value("worker", "one_line")

_TEXT_BODY: tuple[Part, ...] = (
    only_with(Has.FIELDS, "[", value("fields_pairs"), "] "),
    value("message", "lines"),
    only_with(Has.EXCEPTION, "\n    ", value("exception", "lines")),
    "\n",
)
TEXT = line_format(*TIMESTAMP, " ", _LEVEL_NAME, " ", _WORKER, " ", *_PLACE, " ", *_TEXT_BODY)
_COLORED_TEXT = line_format(
    *("\x1b[2m", *TIMESTAMP),
    *("\x1b[0;", by_level(LEVEL_COLORS), "m ", _LEVEL_NAME),
    *("\x1b[0;36m ", _WORKER),
    *("\x1b[0;2m ", *_PLACE),
    *("\x1b[0m ", *_TEXT_BODY),
)

_JSON = line_format(
    *('{"time":"', *TIMESTAMP, '"'),
    *(',"level":', json_string("level_name")),
    *(',"logger":', json_string("logger")),
    *(',"file":', json_string("file")),
    *(',"line":', value("line")),
    *(',"function":', json_string("function")),
    *(',"pid":', value("pid")),
    *(',"worker":', json_string("worker")),
    *(',"message":', json_string("message")),
    only_with(Has.FIELDS, ',"fields":', value("fields_json")),
    only_with(Has.EXCEPTION, ',"exception":', json_string("exception")),
    "}\n",
)

_TRITON_LEVEL = by_level({logging.NOTSET: "I", logging.WARNING: "W", logging.ERROR: "E"})
_TRITON_REST: tuple[Part, ...] = (
    *(" ", value("pid"), " ", *_PLACE, '] "'),
    only_with(Has.FIELDS, "[", value("fields_pairs", "json"), "] "),
    value("message", "json"),
    only_with(Has.EXCEPTION, "\\n", value("exception", "json")),
    '"\n',
)
_TRITON = line_format(_TRITON_LEVEL, utc_time("%m%d %H:%M:%S."), microseconds(), *_TRITON_REST)
_TRITON_ISO8601 = line_format(utc_time("%Y-%m-%dT%H:%M:%SZ "), _TRITON_LEVEL, *_TRITON_REST)


@dataclass(frozen=True)
class LineStyle:
    plain: bytes
    colored: bytes | None = None
    has_json_strings: bool = True  # So what a console cannot show is written with JSON's escapes, not Python's.


STYLES: dict[Style, LineStyle] = {
    "text": LineStyle(TEXT, _COLORED_TEXT, has_json_strings=False),
    "json": LineStyle(_JSON),
    "triton": LineStyle(_TRITON),
    "triton-iso8601": LineStyle(_TRITON_ISO8601),
}


def style_named(style: Style) -> LineStyle:
    if style not in STYLES:
        raise BadValue(f"{style!r} is not a style: use {', '.join(STYLES)}")
    return STYLES[style]
