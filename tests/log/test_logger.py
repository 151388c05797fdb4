"""What people expect of a logger."""

import asyncio
import copy
import inspect
import logging
import os
import threading
import time

import pytest

import pbbackend as pb


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def test_a_record_says_where_and_when_it_was_made(log, logged):
    start, line = time.time(), next_line()
    log.warning("step %d loss %.4f", 3, 0.25)
    (record,) = logged()
    assert start - 1e-3 <= record.time <= time.time() + 1e-3
    assert record == pb.Record(
        __file__,
        line,
        logging.WARNING,
        "step 3 loss 0.2500",
        time=record.time,
        pid=os.getpid(),
        worker="main",
        logger="app",
        function="test_a_record_says_where_and_when_it_was_made",
    )


def test_each_method_has_the_level_that_logging_gives_it(hub, log, logged):
    hub.set_level("DEBUG")
    for method in log.debug, log.info, log.warning, log.warn, log.error, log.exception, log.critical, log.fatal:
        method("it")
    log.log(25, "it")
    assert [record.level for record in logged()] == [10, 20, 30, 30, 40, 40, 50, 50, 25]
    assert logged()[-1].level_name == "Level 25"


def test_one_site_may_log_different_messages(log, logged):
    for call in ("a %d", 1), ("b %s", "x"), ("a %d", 2), ("a %d",), ("c",):
        log.info(*call)
    assert [record.message for record in logged()] == ["a 1", "b x", "a 2", "a %d", "c"]


def test_every_form_of_exc_info_gives_the_chained_traceback(log, logged):
    try:
        try:
            raise KeyError("cause")
        except KeyError as cause:
            raise ValueError("effect") from cause
    except ValueError as error:
        log.exception("failed %d", 1)
        log.info("it", exc_info=True)
        log.exception("it", exc_info=False)
        caught = error
    log.info("it", exc_info=caught)
    log.info("it", exc_info=(type(caught), caught, caught.__traceback__))
    log.exception("nothing is being handled")
    text = logged()[0].exception
    assert logged()[0].message == "failed 1"
    assert "KeyError: 'cause'" in text
    assert text.endswith("ValueError: effect")
    assert [record.exception for record in logged()] == [text, text, None, text, text, None]


def test_stacklevel_and_stack_info_skip_a_wrapper(log, logged):
    def wrapper():
        log.info("it", stacklevel=2, stack_info=True)

    line = next_line()
    wrapper()
    (record,) = logged()
    assert (record.line, record.function) == (line, "test_stacklevel_and_stack_info_skip_a_wrapper")
    assert record.exception.startswith("Stack (most recent call last):")
    assert record.exception.endswith("    wrapper()")


def test_the_message_and_the_level_may_be_keywords(log, logged):
    line = next_line()
    log.warning(msg="a")
    log.log(30, msg="b")
    log.log(level=30, msg="c")
    log.log(level=10, msg="below the level")
    found = [(record.level, record.line, record.message) for record in logged()]
    assert found == [(30, line, "a"), (30, line + 1, "b"), (30, line + 2, "c")]


def test_a_wrong_keyword_or_level_raises_as_in_logging(hub, log):
    with pytest.raises(TypeError, match="client"):
        log.info("it", client=3)
    with pytest.raises(TypeError, match="level must be an integer"):
        log.log("INFO", "it")


def test_extra_beats_bound_fields_which_beat_the_context(log, logged):
    bound = log.bind(b="bound", c="bound")
    with pb.context(a="context", b="context", c="context"):
        bound.info("it", extra={"c": "extra"})
        bound.info("it")
    bound.bind(b="again").getChild("child").info("it")
    log.info("it")
    assert [record.fields for record in logged()] == [
        {"a": "context", "b": "bound", "c": "extra"},
        {"a": "context", "b": "bound", "c": "bound"},
        {"b": "again", "c": "bound"},
        {},
    ]
    assert logged()[2].logger == "app.child"


def test_a_bound_logger_keeps_its_values_and_can_be_copied(log, logged):
    items = [1]
    bound = log.bind(items=items)
    items.append(2)
    copy.deepcopy(bound).info("it")
    assert logged()[0].fields == {"items": [1]}


def test_context_follows_each_asyncio_task(log, logged):
    async def step(name):
        log.info(name)

    async def client(name, everyone):
        with pb.context(client=name):
            for _ in range(3):
                await everyone.wait()
                log.info(name)
            await asyncio.create_task(step(name))
            await asyncio.to_thread(log.info, name)

    async def main():
        everyone = asyncio.Barrier(3)
        with pb.context(round=7):
            await asyncio.gather(*(client(name, everyone) for name in "abc"))

    asyncio.run(main())
    assert len(logged()) == 15
    assert all(record.fields == {"round": 7, "client": record.message} for record in logged())


def test_context_stays_on_its_thread_and_ends_with_an_exception(log, logged):
    inside = threading.Event()
    thread = threading.Thread(target=lambda: inside.wait() and log.info("other thread"))
    thread.start()

    def fail():
        with pb.context(client=1):
            inside.set()
            thread.join()
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    log.info("afterwards")
    assert [record.fields for record in logged()] == [{}, {}]


def test_the_nearest_name_decides_the_level(sink):
    with pb.LogHub([sink], level="WARNING", levels={"a": "DEBUG", "a.b.c": logging.ERROR}):
        expected = {"a": 10, "a.b": 10, "a.b.c.d": 40, "ab": 30, "root": 30}
        for name, level in expected.items():
            logger = pb.get_logger(name)
            assert logger.getEffectiveLevel() == level
            assert (logger.isEnabledFor(level - 1), logger.isEnabledFor(level)) == (False, True)
            logger.log(level - 1, "no")
            logger.log(level, name)
    assert sink.messages == list(expected)


def test_a_level_change_reaches_a_running_worker_at_its_next_call(box, hub, logged):
    worker = box.start("""
        logging.basicConfig(handlers=[pb.Handler()], level="DEBUG")
        for step in range(4):
            input()
            log.debug("ours %d", step)
            logging.getLogger("app").debug("theirs %d", step)
            say(step)
    """)
    for level, name in ("INFO", ""), ("DEBUG", "app"), (None, "app"), ("DEBUG", ""):
        hub.set_level(level, name)
        worker.tell()
        worker.hear()
    worker.finish()
    assert [record.message for record in logged()] == ["ours 1", "theirs 1", "ours 3", "theirs 3"]


def test_set_level_overrides_the_hub_until_it_is_unset(logged):
    parent, child = pb.get_logger("local"), pb.get_logger("local.child")
    for level in "DEBUG", logging.NOTSET:
        parent.setLevel(level)
        child.debug("under %s", level)
    assert [record.message for record in logged()] == ["under DEBUG"]


def test_a_disabled_call_does_not_touch_its_arguments(log, logged):
    class Untouchable:
        def __str__(self):
            pytest.fail("it was rendered")

    log.debug("%s", Untouchable(), extra={"field": Untouchable()})
    assert logged() == []


def test_one_name_gives_one_logger():
    assert pb.get_logger("a") is pb.get_logger("a")
    assert pb.get_logger() is pb.get_logger("") is pb.get_logger("root")
    with pytest.raises(pb.Error, match="must be text"):
        pb.get_logger(3)


def test_a_record_survives_bytes():
    record = pb.Record(file="a.py", line=7, level=20, message="hi \ud800", fields={"a": [1]}, exception="Traceback")
    assert pb.Record.from_bytes(record.to_bytes()) == record
    for size in range(len(record.to_bytes())):
        with pytest.raises(pb.Error, match="not a Record"):
            pb.Record.from_bytes(record.to_bytes()[:size])


def test_a_logger_adapter_reports_its_callers_line(log, logged):
    line = next_line()
    logging.LoggerAdapter(log, {"request": 7}).info("adapted")
    (record,) = logged()
    assert (record.file, record.line, record.fields) == (__file__, line, {"request": 7})
