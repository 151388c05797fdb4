"""The line formats that a sink's `style` names."""

import logging
from collections.abc import Callable
from typing import Literal

from pbbackend.log._ecs import ecs
from pbbackend.log._line_format import (
    Has,
    Part,
    StyleOptions,
    by_level,
    json_string,
    line_format,
    microseconds,
    only_with,
    time_of_day,
    timestamp,
    value,
)
from pbbackend.log._otlp import otlp

Style = Literal["text", "json", "ecs", "otel", "triton", "triton-iso8601"]

LEVEL_COLORS = {logging.NOTSET: "34", logging.INFO: "32", logging.WARNING: "33", logging.ERROR: "1;31"}

_PLACE: tuple[Part, ...] = value("file_name", "one_line"), ":", value("line")


def _text(options: StyleOptions) -> bytes:
    time, level, worker = timestamp(utc=options.utc), value("level_name", "one_line"), value("worker", "one_line")
    head = [time, " ", level, " ", worker, " ", *_PLACE, " "]
    if options.color:
        head = [
            *("\x1b[2m", time),
            *("\x1b[0;", by_level(LEVEL_COLORS), "m ", level),
            *("\x1b[0;36m ", worker),
            *("\x1b[0;2m ", *_PLACE, "\x1b[0m "),
        ]
    return line_format(
        *head,
        only_with(Has.FIELDS, "[", value("fields_pairs"), "] "),
        value("message", "lines"),
        only_with(Has.EXCEPTION, "\n    ", value("exception", "lines")),
        "\n",
    )


def _json(options: StyleOptions) -> bytes:
    return line_format(
        *('{"time":"', timestamp(utc=options.utc), '"'),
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


_TRITON_LEVELS = {logging.NOTSET: "I", logging.WARNING: "W", logging.ERROR: "E"}


def _triton_line(*start: Part) -> bytes:
    return line_format(
        *(*start, " ", value("pid"), " ", *_PLACE, '] "'),
        only_with(Has.FIELDS, "[", value("fields_pairs", "json"), "] "),
        value("message", "json"),
        only_with(Has.EXCEPTION, "\\n", value("exception", "json")),
        '"\n',
    )


def _triton(options: StyleOptions) -> bytes:
    return _triton_line(by_level(_TRITON_LEVELS), time_of_day("%m%d %H:%M:%S.", utc=options.utc), microseconds())


def _triton_iso8601(options: StyleOptions) -> bytes:
    return _triton_line(timestamp(utc=options.utc, with_fraction=False), " ", by_level(_TRITON_LEVELS))


STYLES: dict[Style, Callable[[StyleOptions], bytes]] = {
    "text": _text,
    "json": _json,
    "ecs": ecs,
    "otel": otlp,
    "triton": _triton,
    "triton-iso8601": _triton_iso8601,
}

TEXT = _text(StyleOptions())
