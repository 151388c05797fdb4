"""The style "otel": each line is a whole OTLP/JSON logs message with one record, as OpenTelemetry's files hold them."""

import logging
import os

from pbbackend._util.text import to_utf8
from pbbackend.log import _key_rules
from pbbackend.log._line_format import (
    Has,
    Part,
    StyleOptions,
    Value,
    by_level,
    if_any,
    json_string,
    line_format,
    literal,
    only_with,
    value,
)

_RESOURCE_KEYS = "process.pid", "pbbackend.worker"
_EXCEPTION: dict[str, Value] = {
    "exception.type": "exception_type",
    "exception.message": "exception_message",
    "exception.stacktrace": "traceback",
    "code.stacktrace": "stack",
}
_RECORD_KEYS = "code.file.path", "code.line.number", "code.function.name", *_EXCEPTION

# TRACE is 1, and DEBUG to FATAL are 5, 9, 13, 17 and 21. Each has three more for the levels just above it.
_SEVERITIES = {logging.NOTSET: "0", 1: "1"} | {
    10 * rank + step: str(4 * rank + 1 + step) for rank in range(1, 6) for step in range(4)
}


def _key(name: str, kind: str) -> str:
    return f'{{"key":"{name}","value":{{"{kind}Value":"'


def _attribute(name: str, kind: str, content: Part) -> tuple[Part, ...]:
    return _key(name, kind), content, '"}}'


def _resource(hub_fields: tuple[str, ...]) -> list[Part]:
    renamed = _key_rules.conventional_names(hub_fields)
    names = {name: renamed.get(name) or _key_rules.aside(name, _RESOURCE_KEYS) for name in hub_fields}
    parts = [*_attribute("process.pid", "int", value("pid"))]
    parts += ",", *_attribute("pbbackend.worker", "string", value("worker", "strict_json"))
    if "service.name" not in names.values():  # Every resource must have one.
        service = to_utf8(os.environ.get("OTEL_SERVICE_NAME") or "unknown_service")
        parts += ",", *_attribute("service.name", "string", literal(service, "strict_json"))
    if names:
        parts.append(_fields(_key_rules.rename(names) + _key_rules.skip_the_rest()))
    return parts


def _fields(rules: bytes) -> Part:
    return only_with(Has.FIELDS, value("fields_otlp", argument=rules))


def otlp(options: StyleOptions) -> bytes:
    exception = [if_any("," + _key(key, "string"), part, "strict_json", '"}}') for key, part in _EXCEPTION.items()]
    span = ',"traceId":"', value("trace_id"), '","spanId":"', value("span_id"), '","flags":', value("trace_flags")
    return line_format(
        *('{"resourceLogs":[{"resource":{"attributes":[', *_resource(options.hub_fields), "]}"),
        *(',"scopeLogs":[{"scope":{"name":', json_string("logger", "strict_json"), "}"),
        *(',"logRecords":[{"timeUnixNano":"', value("time_ns"), '"'),
        *(',"body":{"stringValue":', json_string("message", "strict_json"), "}"),
        *(',"severityNumber":', by_level(_SEVERITIES)),
        *(',"severityText":', json_string("level_name", "strict_json")),
        *(',"attributes":[', *_attribute("code.file.path", "string", value("file", "strict_json"))),
        *(",", *_attribute("code.line.number", "int", value("line"))),
        *(",", *_attribute("code.function.name", "string", value("function", "strict_json"))),
        _fields(_key_rules.skip(options.hub_fields) + _key_rules.set_aside(_RECORD_KEYS)),
        *(only_with(Has.EXCEPTION, *exception), "]"),
        only_with(Has.SPAN, *span),
        "}]}]}]}\n",
    )
