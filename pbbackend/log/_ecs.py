"""The style "ecs": JSON lines in the Elastic Common Schema, as its logging libraries write them."""

from pbbackend.log import _key_rules
from pbbackend.log._line_format import (
    Has,
    StyleOptions,
    if_any,
    json_string,
    line_format,
    only_with,
    timestamp,
    value,
)

_VERSION = "8.11.0"
_OWN_KEYS = (
    *("@timestamp", "message", "ecs.version", "process.pid", "process.name", "trace.id", "span.id"),
    *("log.level", "log.logger", "log.origin.file.name", "log.origin.file.line", "log.origin.function"),
    *("error.type", "error.message", "error.stack_trace"),
)


def _rules(hub_fields: tuple[str, ...]) -> bytes:
    """Elasticsearch reads a dot as nesting, so a key clashes with those above it and below it too."""
    renamed = _key_rules.conventional_names(hub_fields)
    keys = [*_OWN_KEYS, *renamed.values()]
    above = {key.rsplit(".", cuts)[0] for key in keys for cuts in range(1, key.count(".") + 1)}
    return _key_rules.rename(renamed) + _key_rules.set_aside([*keys, *sorted(above), "fields"], [f"{k}." for k in keys])


def ecs(options: StyleOptions) -> bytes:
    return line_format(
        *('{"@timestamp":"', timestamp(utc=options.utc), '"'),
        *(',"log.level":', json_string("lower_level_name")),
        *(',"message":', json_string("message")),
        f',"ecs.version":"{_VERSION}"',
        *(',"log.logger":', json_string("logger")),
        *(',"log.origin.file.name":', json_string("file_name")),
        *(',"log.origin.file.line":', value("line")),
        *(',"log.origin.function":', json_string("function")),
        *(',"process.pid":', value("pid")),
        *(',"process.name":', json_string("worker")),
        only_with(Has.FIELDS, value("fields_members", argument=_rules(options.hub_fields))),
        only_with(Has.SPAN, ',"trace.id":"', value("trace_id"), '","span.id":"', value("span_id"), '"'),
        only_with(
            Has.EXCEPTION,
            if_any(',"error.type":"', "exception_class", "json", '"'),
            if_any(',"error.message":"', "exception_message", "json", '"'),
            *(',"error.stack_trace":', json_string("exception")),
        ),
        "}\n",
    )
