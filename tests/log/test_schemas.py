"""The styles `ecs` and `otel`, read with those projects' own libraries."""

import base64
import io
import json
import logging
import os
import time

import ecs_logging
import pytest
from google.protobuf import json_format
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.sdk.trace import TracerProvider

import pbbackend as pb

AWKWARD = 'é "\\\n\0\x1b\u2028'


class Refused(Exception):
    pass


def unique(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


def written(style, logs, **options):
    stream = io.StringIO()
    with pb.LogHub([pb.ConsoleSink(stream, style=style)], level=1, **options):
        logs()
    return [json.loads(line, object_pairs_hook=unique) for line in stream.getvalue().splitlines()]


def plain(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [plain(each) for each in value.array_value.values]
    return attributes(value.kvlist_value.values) if kind == "kvlist_value" else kind and getattr(value, kind)


def attributes(pairs):
    return unique([(each.key, plain(each.value)) for each in pairs])


def otel(logs, **options):
    """Resource attributes, scope and record of each line. OTLP's JSON has ids in hex, and protobuf's in base64."""
    found = []
    for line in written("otel", logs, **options):
        (record,) = line["resourceLogs"][0]["scopeLogs"][0]["logRecords"]
        for key in {"traceId", "spanId"} & record.keys():
            record[key] = base64.b64encode(bytes.fromhex(record[key])).decode()
        (resource,) = json_format.ParseDict(line, logs_pb2.LogsData()).resource_logs
        (scope,) = resource.scope_logs
        found.append((attributes(resource.resource.attributes), scope.scope.name, scope.log_records[0]))
    return found


def flat(document, prefix=""):
    pairs = []
    for key, value in document.items():
        pairs += flat(value, f"{prefix}{key}.").items() if isinstance(value, dict) else [(prefix + key, value)]
    return unique(pairs)


def caught(error, cause=None):
    try:
        raise error from cause
    except BaseException:
        return error


def test_an_otel_line_is_a_logs_message(log, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "from the environment")
    fields = {"n": -3, "x": 0.5, "inf": float("inf"), "yes": True, "none": None, AWKWARD: [1, {"a": [AWKWARD]}, []]}
    before_ns = time.time_ns()
    logs = lambda: log.warning("%s \udc80", AWKWARD, extra=fields | {"huge": 2**64 - 1})  # noqa: E731
    ((resource, scope, record),) = otel(logs)
    assert resource == {"process.pid": os.getpid(), "pbbackend.worker": "main", "service.name": "from the environment"}
    assert (scope, plain(record.body), record.severity_text) == ("app", AWKWARD + " \\udc80", "WARNING")
    assert before_ns <= record.time_unix_nano <= time.time_ns()
    line = logs.__code__.co_firstlineno
    place = {"code.file.path": __file__, "code.line.number": line, "code.function.name": "<lambda>"}
    assert attributes(record.attributes) == place | fields | {"huge": str(2**64 - 1)}
    assert (record.trace_id, record.span_id) == (b"", b"")


def test_severities_of_standard_and_custom_levels(log):
    names = {1: "TRACE", 9: "TRACE", 10: "DEBUG", 11: "DEBUG2", 19: "DEBUG4", 20: "INFO", 22: "INFO3", 25: "INFO4"}
    names |= {30: "WARN", 39: "WARN4", 40: "ERROR", 50: "FATAL", 53: "FATAL4", 100: "FATAL4"}
    found = otel(lambda: [log.log(level, "hi") for level in names])
    expected = [logs_pb2.SeverityNumber.Value(f"SEVERITY_NUMBER_{name}") for name in names.values()]
    assert [record.severity_number for _, _, record in found] == expected


def test_records_carry_the_active_span_by_either_way_in(log):
    tracer, contexts = TracerProvider(shutdown_on_exit=False).get_tracer("test"), []
    logger = logging.Logger("app")
    logger.addHandler(pb.Handler())

    def logs():
        for say in log.info, logger.info:
            with tracer.start_as_current_span("outer") as outer:
                with tracer.start_as_current_span("inner") as inner:
                    say("inner")
                say("outer")
            say("outside")
            contexts.extend([inner.get_span_context(), outer.get_span_context(), None])

    found = [(int.from_bytes(each.trace_id), int.from_bytes(each.span_id), each.flags) for _, _, each in otel(logs)]
    assert found == [(each.trace_id, each.span_id, each.trace_flags) if each else (0, 0, 0) for each in contexts]
    contexts.clear()
    found = [(each.get("trace.id"), each.get("span.id")) for each in written("ecs", logs)]
    assert found == [(f"{each.trace_id:032x}", f"{each.span_id:016x}") if each else (None, None) for each in contexts]


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (caught(ValueError("a: b\nc")), "ValueError", "a: b\nc"),
        (caught(KeyboardInterrupt()), "KeyboardInterrupt", None),
        (OSError("never raised"), "OSError", "never raised"),
        (caught(Refused("last"), caught(KeyError("first"))), f"{__name__}.Refused", "last"),
        (caught(SyntaxError("bad", ("a.py", 1, 1, "x y"))), "SyntaxError", "bad"),
        (caught(ExceptionGroup("all", [caught(OSError(), KeyError())])), "ExceptionGroup", "all (1 sub-exception)"),
    ],
)
def test_exceptions_go_to_the_conventional_keys(log, error, kind, message):
    def logs():
        log.error("failed", exc_info=error, stack_info=True)

    found = attributes(otel(logs)[0][2].attributes)
    traceback = logging.Formatter().formatException((type(error), error, error.__traceback__))
    assert (found["exception.type"], found.get("exception.message")) == (kind, message)
    assert found["exception.stacktrace"] == traceback
    assert found["code.stacktrace"].startswith("Stack (most recent call last):\n")
    (found,) = written("ecs", logs)
    assert (found["error.type"], found.get("error.message")) == (type(error).__name__, message)
    assert found["error.stack_trace"].startswith(traceback)


def test_a_stack_alone_is_no_exception(log):
    ((_, _, record),) = otel(lambda: log.info("here", stack_info=True))
    assert {key for key in attributes(record.attributes) if "stack" in key or "exception" in key} == {"code.stacktrace"}


def test_ecs_lines_say_what_elastics_own_formatter_says():
    logger, theirs = logging.Logger("app"), logging.StreamHandler(io.StringIO())
    theirs.setFormatter(ecs_logging.StdlibFormatter(exclude_fields=["log.original", "process.thread"]))
    logger.handlers = [pb.Handler(), theirs]

    def logs():
        logger.warning("%s", AWKWARD, extra={"http.request.method": "GET", "user": {"id": 7}, "error.code": "E1"})
        logger.critical("failed", exc_info=caught(Refused("no")))

    for ours, line in zip(written("ecs", logs), theirs.stream.getvalue().splitlines(), strict=True):
        assert list(ours)[:3] == list(json.loads(line))[:3]
        ours, expected = flat(ours), flat(json.loads(line))
        assert ours.keys() == expected.keys()
        assert ours["@timestamp"][:23] == expected["@timestamp"][:23]
        assert expected.get("error.stack_trace", "") in ours.get("error.stack_trace", "")
        for key in expected.keys() - {"@timestamp", "ecs.version", "process.name", "error.stack_trace"}:
            assert ours[key] == expected[key]


def test_fields_cannot_forge_a_styles_own_keys(log):
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")

    def logs(fields):
        with tracer.start_as_current_span("span"):
            log.error("real", exc_info=ValueError("real"), stack_info=True, extra=fields)

    (real,) = written("ecs", lambda: logs({}), fields={"service": "web"})
    names = [*real, "log", "log.origin", "error", "trace", "message.x", "fields", "fields.message"]
    (found,) = written("ecs", lambda: logs(dict.fromkeys(names, "forged")), fields={"service": "web"})
    assert {key for key, value in found.items() if value == "forged"} == {f"fields.{name}" for name in names}
    assert found.keys() >= real.keys()

    names = [*attributes(otel(lambda: logs({}))[0][2].attributes), "fields.exception.type"]
    ((resource, _, record),) = otel(lambda: logs(dict.fromkeys(names, "forged")), fields={"process.pid": "forged"})
    found = attributes(record.attributes)
    assert {key for key, value in found.items() if value == "forged"} == {f"fields.{name}" for name in names}
    assert (resource["process.pid"], resource["fields.process.pid"]) == (os.getpid(), "forged")


def test_a_hubs_fields_have_their_conventional_names_and_a_records_own_win(log):
    def logs():
        log.info("plain")
        log.info("own", extra={"service": "jobs", "n": 1})

    fields = {"service": "web", "version": "1.4", "region": "eu"}
    shared = {"service.name": "web", "service.version": "1.4", "region": "eu"}
    expected = [shared, shared | {"service.name": "jobs"}]
    for line, wanted in zip(written("ecs", logs, fields=fields), expected, strict=True):
        assert wanted.items() <= line.items()
        assert not {"service", "version"} & line.keys()
    found = otel(logs, fields=fields)
    for (resource, _, _), wanted in zip(found, expected, strict=True):
        assert resource == wanted | {"process.pid": os.getpid(), "pbbackend.worker": "main"}
    assert [key for key in attributes(found[1][2].attributes) if not key.startswith("code.")] == ["n"]
