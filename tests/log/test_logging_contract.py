"""What holds for `logging`'s own handlers holds for Handler, and LoggingSink gives records like any others."""

import copy
import logging
import logging.handlers
import queue

import pytest
import structlog

import pbbackend as pb
from support.logs import records

SECRET = "-".join(["hidden", "word"])  # In one piece it would be in a traceback's source line.


@pytest.fixture
def handler():
    return pb.Handler()


@pytest.fixture
def theirs(handler):
    logger = logging.Logger("theirs")
    logger.addHandler(handler)
    return logger


def fail():
    raise ConnectionError(f"{SECRET} was refused")


def log_failure(logger, **keywords):
    try:
        fail()
    except ConnectionError:
        logger.exception("login with %s", SECRET, **keywords)


def test_logging_disable_applies_from_the_next_call_but_not_to_what_is_printed(log, logged):
    try:
        for _ in range(100):  # Often enough for the interpreter to specialize `logging.disable`.
            for level in logging.NOTSET, logging.WARNING:
                logging.disable(level)
                log.warning("warning %d", level)
                log.error("error %d", level)
                pb.get_logger("stdout").info("printed")
                assert log.isEnabledFor(logging.INFO) == (not level)
    finally:
        logging.disable(logging.NOTSET)
    assert [record.message for record in logged()] == ["warning 0", "error 0", "printed", "error 30", "printed"] * 100


def hide_in_parts(record):
    record.args = ("[hidden]",)
    record.exc_text = logging.Formatter().formatException(record.exc_info).replace(SECRET, "[hidden]")
    record.token = "[hidden]"
    return True


def test_what_a_filter_redacts_is_not_in_the_log(box, handler, theirs):
    handler.addFilter(hide_in_parts)
    with pb.LogHub([pb.JsonSink(box / "run.jsonl")]):
        log_failure(theirs, extra={"token": SECRET})
    (record,) = records(box / "run.jsonl")
    assert (record["message"], record["fields"]) == ("login with [hidden]", {"token": "[hidden]"})
    assert record["exception"].endswith("ConnectionError: [hidden] was refused")
    assert SECRET not in str(record)


def test_a_filter_may_replace_get_message(handler, theirs, logged):
    handler.addFilter(lambda record: vars(record).update(getMessage=lambda: "[hidden]") or True)
    theirs.info("login with %s", SECRET)
    assert [(record.message, record.fields) for record in logged()] == [("[hidden]", {})]


def test_a_formatter_makes_the_message_and_the_traceback_stays_apart(handler, theirs, logged):
    handler.setFormatter(logging.Formatter("%(name)s says %(message)s"))
    theirs.info("%d", 1, extra={"client": 3})
    log_failure(theirs, stack_info=True)
    plain, failed = logged()
    assert (plain.message, plain.fields, plain.exception) == ("theirs says 1", {"client": 3}, None)
    assert failed.message == f"theirs says login with {SECRET}"
    assert (failed.exception.count("was refused\n"), failed.exception.count("Stack (most")) == (1, 1)


def test_what_a_formatter_redacts_stays_out_even_if_it_fails(theirs, logged):
    class Hiding(pb.Handler):
        def format(self, record):
            assert record.exc_info
            return super().format(record).replace(SECRET, "[hidden]")

    theirs.handlers = [Hiding()]
    log_failure(theirs)
    theirs.info("login with %s", SECRET)
    failed, unformatted = logged()
    assert failed.message.endswith("ConnectionError: [hidden] was refused")
    assert unformatted.message.startswith("login with %s (could not be formatted: AssertionError")
    assert (failed.exception, unformatted.exception) == (None, None)


def test_structlogs_formatter_renders_the_event_and_its_traceback(handler, theirs, logged):
    formatter = structlog.stdlib.ProcessorFormatter
    steps = [formatter.remove_processors_meta, structlog.processors.format_exc_info]
    handler.setFormatter(formatter(processors=[*steps, structlog.processors.KeyValueRenderer(sort_keys=True)]))
    logger = structlog.wrap_logger(theirs, [formatter.wrap_for_formatter], structlog.stdlib.BoundLogger)
    logger.error("failed", shard=3, exc_info=KeyError("cause"))
    assert [(record.message, record.fields, record.exception) for record in logged()] == [
        ("event='failed' exception=\"KeyError: 'cause'\" shard=3", {}, None)
    ]


def test_a_records_own_level_name_reaches_every_sink(box, sink, caplog):
    caplog.set_level(1)
    source = """
        from loguru import logger
        logger.remove()
        logger.add(pb.Handler(), format="{message}", level=0)
        for name in "ONE", "OTHER":
            logger.level(name, no=27)
        for name in "TRACE", "ONE", "OTHER", "INFO":
            logger.log(name, "from one line")
    """
    with pb.LogHub([pb.JsonSink(box / "run.jsonl"), sink, pb.LoggingSink()], level=1):
        box.run(source)
    names = ["TRACE", "ONE", "OTHER", "INFO"]
    assert [record["level"] for record in records(box / "run.jsonl")] == names
    assert [record.levelname for record in caplog.records] == names
    assert [pb.Record.from_bytes(record.to_bytes()).level_name for record in sink.records] == names


class Refused(Exception):
    pass


def chained():
    try:
        fail()
    except ConnectionError as error:
        raise Refused("first line\nsecond: line") from error


def grouped():
    raise ExceptionGroup("several", [KeyError("one")])


@pytest.mark.parametrize(
    ("raising", "base", "name", "text"),
    [
        (lambda: {}["key"], KeyError, "KeyError", "'key'"),
        (lambda: next(iter([])), StopIteration, "StopIteration", ""),
        (b"\xff".decode, UnicodeDecodeError, "UnicodeDecodeError", "'utf-8' codec"),
        (lambda: compile("a b", "bad.py", "eval"), Exception, "SyntaxError", "invalid syntax"),
        (chained, Exception, "Refused", "first line\nsecond: line"),
        (grouped, Exception, "ExceptionGroup", "several (1 sub-exception)"),
    ],
)
def test_the_logging_sink_gives_an_exc_info_that_shows_the_writers_exception(log, caplog, raising, base, name, text):
    with pb.LogHub([pb.LoggingSink()]):
        try:
            raising()
        except Exception:
            log.exception("failed", stack_info=True)
    (record,) = caplog.records
    kind, error, _ = record.exc_info
    assert (kind.__name__, isinstance(error, base), str(error)[: len(text) or None]) == (name, True, text)
    assert record.stack_info.startswith("Stack (most recent call last):")
    assert logging.Formatter().format(record).count("raising()") == 1
    assert logging.Formatter().formatException(record.exc_info).count("raising()") == 1


def test_the_logging_sink_gives_only_standard_attributes_and_no_copy_goes_back_to_the_hub(log, sink, handler):
    handed = queue.SimpleQueue()
    logging.getLogger("app").addHandler(queued := logging.handlers.QueueHandler(handed))
    try:
        with pb.LogHub([pb.LoggingSink(), sink]) as hub:
            log.warning("once", extra={"client": 3})
            assert hub.flush()
            record = handed.get_nowait()
            handler.handle(copy.copy(record))
    finally:
        logging.getLogger("app").removeHandler(queued)
    assert vars(record).keys() - vars(logging.makeLogRecord({})).keys() == {"client", "message"}
    assert sink.messages == ["once"]
