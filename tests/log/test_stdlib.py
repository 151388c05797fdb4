"""Working with `logging`: into the hub, out of it, and without one."""

import inspect
import logging

import pytest

import pbbackend as pb
from support.logs import counts_in_order, messages, records


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


@pytest.fixture
def root_handler():
    logging.getLogger().addHandler(handler := pb.Handler())
    yield handler
    logging.getLogger().removeHandler(handler)


def test_with_no_hub_calls_go_to_logging(log, caplog):
    caplog.set_level("INFO")
    line = next_line()
    log.bind(client=3, name="taken").info("step %d", 1)
    log.debug("below the level")
    log.error(msg="failed", exc_info=KeyError("cause"))
    first, second = caplog.records
    assert (first.name, first.getMessage(), first.pathname, first.lineno) == ("app", "step 1", __file__, line)
    assert (first.client, first.name_) == (3, "taken")
    assert (second.lineno, second.exc_info[0]) == (line + 2, KeyError)
    assert (log.isEnabledFor(logging.DEBUG), log.getEffectiveLevel()) == (False, logging.INFO)


def test_a_logger_follows_the_hub_that_is_open_at_the_time(log, sink, caplog):
    log.warning("before")
    with pb.LogHub([sink]):
        log.warning("during")
    log.warning("after")
    assert (caplog.messages, sink.messages) == (["before", "after"], ["during"])


@pytest.mark.parametrize("name", ["", "nonsense"])
def test_an_environment_that_names_no_hub_is_the_same_as_no_hub(box, name):
    assert box.run("log.info('quiet'); log.warning('loud')", env={"PBBACKEND_HUB": name}).stderr == "loud\n"


def test_the_handler_works_from_dict_config(box):
    source = """
        import logging.config
        logging.config.dictConfig({
            "version": 1,
            "filters": {"only": {"name": "shop"}},
            "handlers": {"hub": {"class": "pbbackend.Handler", "level": "INFO", "filters": ["only"]}},
            "root": {"handlers": ["hub"], "level": "DEBUG"},
        })
        shop = logging.getLogger("shop.till")
        def sell():
            shop.debug("below the handler's level")
            logging.getLogger("other").error("filtered")
            shop.info("sold %d", 3); say(sys._getframe().f_lineno)
            with pb.context(till=1):
                shop.info("plain")
                shop.error("failed", exc_info=KeyError("cause"), extra={"item": "tea"})
        sell()
    """
    with pb.LogHub([pb.JsonSink(box / "run.jsonl")], level="DEBUG"):
        line = box.ask(source)
    sold, plain, failed = records(box / "run.jsonl")
    assert (sold["logger"], sold["message"], sold["line"], sold["function"]) == ("shop.till", "sold 3", line, "sell")
    assert "fields" not in sold
    assert plain["fields"] == {"till": 1}
    assert (failed["fields"], failed["exception"]) == ({"till": 1, "item": "tea"}, "KeyError: 'cause'")


def test_the_handler_is_safe_across_forks_from_a_logging_program(box):
    source = """
        logging.basicConfig(handlers=[pb.Handler()], level="INFO")
        stop = threading.Event()
        def chatter():
            while not stop.is_set():
                logging.info("chatter")
        with pb.LogHub([pb.FileSink("run.log")], ring_bytes=4096):
            (thread := threading.Thread(target=chatter)).start()
            for i in range(30):
                if (child := os.fork()) == 0:
                    logging.info("child %d", i)
                    os._exit(0)
                os.waitpid(child, 0)
            stop.set()
            thread.join()
    """
    box.run(source)
    assert counts_in_order(text for text in messages(box / "run.log") if text != "chatter") == {"child": 30}


def test_with_no_hub_the_handler_writes_what_nobody_else_would(box):
    done = box.run("""
        logging.basicConfig(handlers=[pb.Handler()], level="INFO")
        logging.info("theirs")
        log.info("ours")
        logging.getLogger().addHandler(logging.StreamHandler(sys.stdout))
        logging.info("once")
    """)
    assert (done.stderr, done.stdout) == ("theirs\nours\n", "once\n")


def test_the_logging_sink_gives_caplog_the_workers_own_record(box, sink, caplog):
    caplog.set_level("INFO")
    source = """
        pb.attach(os.environ["PBBACKEND_HUB"], worker="w1")
        def train():
            log.bind(client=3).error("100%% of %d", 7, exc_info=KeyError("cause"))
        train()
    """
    with pb.LogHub([pb.LoggingSink(), sink]):
        worker = box.start(source)
        worker.finish()
    (made,), (record,) = caplog.records, sink.records
    assert (made.name, made.levelname, made.getMessage(), made.client) == ("app", "ERROR", "100% of 7", 3)
    assert (made.pathname, made.lineno, made.funcName) == (worker.args[-1], record.line, "train")
    assert (made.process, made.processName, made.created) == (worker.pid, "w1", record.time)
    assert caplog.text.endswith("100% of 7\nKeyError: 'cause'\n")


def test_the_logging_sink_obeys_the_hosts_levels(log, caplog):
    with pb.LogHub([pb.LoggingSink()]):
        log.info("below the root logger's level")
        log.warning("shown")
    assert caplog.messages == ["shown"]


def test_the_handler_and_the_logging_sink_do_not_echo(box, root_handler, sink, log, caplog):
    with pb.LogHub([pb.LoggingSink(), sink]) as hub:
        logging.getLogger("host").warning("theirs")
        logging.getLogger("host").warning("theirs with fields", extra={"client": 3})
        log.warning("ours")
        box.run("logging.basicConfig(handlers=[pb.Handler()]); logging.warning('a worker')")
        for _ in range(3):
            assert hub.flush()
    assert caplog.messages == sink.messages == ["theirs", "theirs with fields", "ours", "a worker"]
