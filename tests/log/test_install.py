import json
import logging
import os
import sys
from pathlib import Path

import pytest

import pbbackend as pb
from support.logs import messages, records

TESTS = Path(__file__).parents[1]

COUNTING = """
    def records_made(call):
        made = []
        sys.setprofile(lambda frame, event, _: made.append(event == "call" and frame.f_code.co_name == "makeRecord"))
        call()
        sys.setprofile(None)
        return sum(made)
"""


def program(source):
    return "if True:" + COUNTING + "if True:" + source


def test_random_programs_give_the_same_records_with_and_without_it(box):
    done = box.command(sys.executable, "-m", "support.random_logging", 1, 40, env={"PYTHONPATH": str(TESTS)}).finish()
    found = json.loads(done.stdout)
    assert found["differences"] == {}
    assert found["records"] > 1500
    assert found["made_by_us"] < 0.8 * found["made_without_us"]


def test_common_calls_make_no_record_and_keep_their_place(box):
    made = box.ask(
        program("""
        before = logging.getLogger("before")
        pb.install()
        after = logging.getLogger("after.child")
        after.addHandler(logging.NullHandler())
        logging.getLogger("after").addHandler(logging.Handler(logging.ERROR))
        def calls():
            before.info("step %d", 1)
            after.warning("%s", [1], extra={"user": "ann", "tags": ("a",)})
            logging.LoggerAdapter(after, {"user": "bob"}).info("adapted")
            logging.info("module")
            with pb.context(user="cat", round=3):
                before.log(25, "context", extra={"user": "dan"})
                before.info("both", extra={"share": 0.5})
            before.debug("disabled")
        with pb.LogHub([pb.JsonSink("log.jsonl")]):
            say([records_made(calls), len(logging.getLogger().handlers)])
        """)
    )
    assert made == [0, 0]
    found = records(box / "log.jsonl")
    assert [(each["logger"], each["message"], each.get("fields")) for each in found] == [
        ("before", "step 1", None),
        ("after.child", "[1]", {"user": "ann", "tags": ["a"]}),
        ("after.child", "adapted", {"user": "bob"}),
        ("root", "module", None),
        ("before", "context", {"user": "dan", "round": 3}),
        ("before", "both", {"user": "cat", "round": 3, "share": 0.5}),
    ]
    assert {(Path(each["file"]).name, each["function"]) for each in found} == {("program0.py", "calls")}
    assert [each["line"] - found[0]["line"] for each in found] == [0, 1, 2, 3, 5, 6]


def test_basic_configs_handlers_keep_the_native_path_and_their_order_with_print(box):
    done = box.run(
        program("""
        pb.install()
        logging.basicConfig(level="DEBUG", format="%(levelname)s %(threadName)s %(message)s")
        logging.getLogger().addHandler(logging.FileHandler("own.log"))
        def calls():
            logging.debug("one %d", 1)
            print("two", file=sys.stderr)
            logging.getLogger("a").error("three")
        with pb.LogHub([pb.FileSink("hub.log")]):
            say(records_made(calls))
        """)
    )
    assert (done.stdout, done.stderr) == ("0\n", "DEBUG MainThread one 1\ntwo\nERROR MainThread three\n")
    assert (box / "own.log").read_text() == "one 1\nthree\n"
    assert messages(box / "hub.log") == ["one 1", "three"]


@pytest.mark.parametrize(
    ("set_up", "start"),
    [
        ("logging.basicConfig()", "20"),
        ("logging.basicConfig(handlers=[logging.StreamHandler(), pb.Handler()])", "20"),
        ("logging.basicConfig(format='mine %(message)s')", "mine"),
        ("logging.basicConfig(format='mine %(message)s'); logging.root.handlers[0].addFilter(bool)", "mine"),
        ("logging.basicConfig(format='mine %(message)s'); logging.root.handlers[0].addFilter(lambda _: 0)", "20"),
    ],
)
def test_a_handler_and_a_console_sink_on_one_stream_show_each_record_once(box, set_up, start):
    done = box.run(f"""
        import collections
        {set_up}
        pb.install()
        with pb.LogHub([pb.ConsoleSink(), pb.FileSink("hub.log")]) as hub:
            logging.info("native")
            hub.flush()
            logging.error("own", extra=collections.OrderedDict())
    """)
    shown = done.stderr.splitlines()
    assert [(line[: len(start)], line.split()[-1]) for line in shown] == [(start, "native"), (start, "own")]
    assert messages(box / "hub.log") == ["native", "own"]


def test_a_wrapper_around_call_handlers_sees_every_record_whenever_it_came(box):
    done = box.run("""
        seen = []
        def wrap(tag):
            inner = logging.Logger.callHandlers
            logging.Logger.callHandlers = lambda self, record: (seen.append(tag + record.msg), inner(self, record))
        with pb.LogHub([pb.ConsoleSink(), pb.FileSink("hub.log")]):
            wrap("early "), pb.install(), logging.warning("1")
            wrap("late "), logging.warning("2")
            pb.uninstall(), wrap("last "), pb.install(), logging.warning("3")
        say(seen)
    """)
    assert json.loads(done.stdout) == ["early 1", "late 2", "early 2", "last 3", "late 3", "early 3"]
    assert done.stderr.split() == messages(box / "hub.log") == ["1", "2", "3"]


def test_a_record_that_comes_back_through_a_queue_is_logged_once(box):
    box.run("""
        import logging.handlers, multiprocessing
        def work(queue):
            logging.getLogger().addHandler(logging.handlers.QueueHandler(queue))
            logging.getLogger("w").info("from %s", "child")
        pb.install()
        with pb.LogHub([pb.JsonSink("log.jsonl")]):
            context = multiprocessing.get_context("fork")
            child = context.Process(target=work, args=(queue := context.Queue(),))
            child.start(), child.join()
            logging.getLogger("w").handle(record := queue.get())
            pb.Handler().handle(record)
            logging.getLogger("w").handle(logging.makeLogRecord({"name": "w", "levelno": 20, "msg": "remote"}))
    """)
    assert [(each["message"], each.get("fields")) for each in records(box / "log.jsonl")] == [
        ("from child", None),
        ("remote", None),
    ]


def test_children_of_every_kind_take_the_native_path_without_importing_pbbackend(box):
    (box / "library.py").write_text(
        "import logging, sys\nif True:"
        + COUNTING
        + """
def work(how):
    logging.getLogger("lib").debug("%s made %d", how, records_made(lambda: logging.getLogger("lib").debug(how)))
class Worker:
    def run(self):
        work("stub")
"""
    )
    (box / "main.py").write_text("""
import multiprocessing, subprocess, sys, library
if __name__ == "__main__":
    import pbbackend as pb
    pb.install("DEBUG")
    with pb.LogHub([pb.FileSink("hub.log", level="DEBUG")]):
        for how in "fork", "spawn", "forkserver":
            child = multiprocessing.get_context(how).Process(target=library.work, args=(how,))
            child.start(), child.join()
        subprocess.run([sys.executable, "-c", "import library; library.work('subprocess')"], check=True)
        with pb.StubPool("library:Worker", stubs=1) as pool:
            pool.call("run")
""")
    assert box.command(sys.executable, "main.py").finish().stderr == ""
    found = messages(box / "hub.log")
    kinds = "fork", "spawn", "forkserver", "subprocess", "stub"
    assert [text.rpartition("] ")[2] for text in found if text.split()[-1] in (*kinds, "0")] == [
        text for how in kinds for text in (how, f"{how} made 0")
    ]


def test_the_hubs_levels_reach_a_running_child_at_its_next_call(box):
    box.run("""
        pb.install()
        app, noisy = logging.getLogger("app"), logging.getLogger("noisy")
        with pb.LogHub([pb.FileSink("hub.log")], levels={"noisy": "ERROR"}) as hub:
            (go, tell), (done, answer) = os.pipe(), os.pipe()
            if not (child := os.fork()):
                for step in range(4):
                    os.read(go, 1)
                    app.debug("debug%d", step), app.info("info%d", step), noisy.info("noisy%d", step)
                    os.write(answer, b".")
                os._exit(0)
            changes = [(None, "other"), ("DEBUG", "app"), ("WARNING", ""), (None, "app")]
            for change in changes:
                hub.set_level(*change)
                os.write(tell, b"."), os.read(done, 1)
            os.waitpid(child, 0)
    """)
    assert messages(box / "hub.log") == ["info0", "debug1", "info1", "debug2", "info2"]


def test_with_no_hub_logging_is_as_ever_and_uninstall_puts_everything_back(box):
    done = box.run("""
        import inspect, pickle
        def everything():
            levels = [logging.getLogger(name).level for name in ("", "a")]
            return dict(vars(logging)), dict(vars(logging.Logger)), dict(os.environ), levels
        before = everything()
        pb.install(), pb.install("DEBUG")
        log = logging.getLogger("a")
        held = log.warning
        assert [pickle.loads(pickle.dumps(each)) for each in (logging.info, held)] == [logging.info, held]
        assert str(inspect.signature(held)) == "(msg, *args, **kwargs)"
        log.info("unseen"), log.warning("last resort")
        with pb.LogHub([pb.FileSink("hub.log")], levels={"a": "INFO"}):
            held("in the hub")
            pb.uninstall(), pb.uninstall()
            assert everything()[:2] == before[:2]
            held("last resort again")
        assert everything() == before
    """)
    assert done.stderr == "last resort\nlast resort again\n"
    assert messages(box / "hub.log") == ["in the hub"]


def test_records_after_the_hubs_death_reach_standard_error(isolated):
    hub, environment = isolated.start_hub("[pb.FileSink('hub.log')]")
    writer = isolated.start(
        """
        pb.install()
        logging.info("first"), say(1), input()
        logging.info("second")
        """,
        env=environment,
    )
    writer.hear(), hub.tell(), hub.finish(), writer.tell()
    notice, line = writer.finish().stderr.splitlines()
    assert "cannot use the hub" in notice
    assert line.endswith(" second")
    assert messages(isolated / "hub.log") == ["first"]


def test_a_logging_sink_alone_leaves_warnings_to_the_last_resort(box):
    done = box.run("""
        pb.install()
        with pb.LogHub([pb.LoggingSink()]):
            logging.getLogger("a").warning("once")
    """)
    assert done.stderr == "once\n"


def test_loggers_outside_the_tree_are_collected_and_calls_leak_nothing(box):
    assert box.ask("""
        import gc, io, weakref
        pb.install()
        class Again:
            def __repr__(self):
                logging.getLogger("a").info("%r", self)
                return "again"
        text = "text" * int("2")
        def calls():
            loose = logging.Logger("loose")
            loose.parent = logging.root
            loose.addHandler(handler := logging.StreamHandler(io.StringIO()))
            loose.info("%s %s", text, [text], extra={"a": text})
            logging.info("%(a)s", {"a": text}, extra={"a": [text]}), logging.info(text, exc_info=True)
            return weakref.ref(loose), weakref.ref(handler)
        with pb.LogHub([pb.FileSink("hub.log")]):
            logging.info("%r", Again())
            logging.basicConfig(stream=open(os.devnull, "w"), format="%(threadName)s %(message)s")
            left = calls()
            for _ in range(50):
                calls()
            gc.collect()
            blocks, references = sys.getallocatedblocks(), sys.getrefcount(text)
            for _ in range(300):
                calls()
            gc.collect()
            has_grown = sys.getallocatedblocks() - blocks > 150
            say([[each() is None for each in left], has_grown, sys.getrefcount(text) - references])
    """) == [[True, True], False, 0]


def test_caplog_gets_its_records_and_so_does_the_hub(caplog, logged):
    environment = dict(os.environ)
    pb.install()
    try:
        logging.getLogger("a").info("step %d", 1)
    finally:
        pb.uninstall()
    assert [(each.msg, each.args, each.filename) for each in caplog.records] == [("step %d", (1,), "test_install.py")]
    assert [each.message for each in logged()] == ["step 1"]
    assert dict(os.environ) == environment


def test_a_bad_level_is_refused_before_anything_changes():
    before = dict(vars(logging.Logger))
    with pytest.raises(ValueError, match="'LOUD' is not a level"):
        pb.install("LOUD")
    assert dict(vars(logging.Logger)) == before


def test_a_call_near_the_recursion_limit_is_logged_and_a_signals_exception_is_not_swallowed(box):
    assert (
        box.ask("""
        def descend():
            try:
                return descend() + 1
            except RecursionError:
                return 0
        def log_at(depth):
            log_at(depth - 1) if depth else deep.error("deep")
        def interrupt(frame, event, _):
            if frame.f_code.co_name == "make_plan":
                raise TimeoutError
        pb.install()
        with pb.LogHub([pb.FileSink("hub.log")]):
            deep = logging.getLogger("deep")
            log_at(descend() - 4)
            sys.settrace(interrupt)
            try:
                logging.getLogger("new").info("interrupted")
            except TimeoutError:
                say(sys.getrecursionlimit())
    """)
        == 1000
    )
    assert messages(box / "hub.log") == ["deep"]


def test_a_logger_for_each_job_keeps_neither_files_nor_owners(box):
    assert box.ask("""
        import gc, psutil, warnings, weakref
        warnings.simplefilter("ignore")
        class Owner:
            def __init__(self):
                self.log = logging.Logger("own")
                self.log.addFilter(self.passes), self.log.info("hi")
            def passes(self, record):
                return True
        pb.install()
        with pb.LogHub([pb.FileSink("hub.log")]):
            gc.disable()
            for job in map(logging.getLogger, map(str, range(50))):
                job.addHandler(logging.FileHandler("job.log")), job.info("hi"), job.handlers.clear()
            owner = weakref.ref(Owner())
            kept = sum(file.path.endswith("/job.log") for file in psutil.Process().open_files())
            gc.collect()
            say([kept, owner() is None])
    """) == [0, True]


def test_a_level_that_a_spawned_child_sets_wins_over_the_hubs_first_one(box):
    box.run("""
        import subprocess
        pb.install()
        with pb.LogHub([pb.FileSink("hub.log")], levels={"a": "DEBUG", "b": "DEBUG"}):
            child = "from logging import getLogger as g; g('a').setLevel(40); g('a').info('a'); g('b').debug('b')"
            subprocess.run([sys.executable, "-c", child], check=True)
    """)
    assert messages(box / "hub.log") == ["b"]


def test_structlogs_event_becomes_a_message_and_fields(box):
    box.run("""
        import structlog
        wrap = structlog.stdlib.ProcessorFormatter.wrap_for_formatter
        pb.install()
        with pb.LogHub([pb.JsonSink("log.jsonl")]):
            structlog.wrap_logger(logging.getLogger("a"), [wrap]).info("paid", user="ann", exc_info=KeyError("k"))
    """)
    (found,) = records(box / "log.jsonl")
    assert (found["message"], found["fields"], found["exception"]) == ("paid", {"user": "ann"}, "KeyError: 'k'")


def test_a_dict_config_does_not_disable_a_logger_that_only_the_hub_has_named(box):
    box.run("""
        import logging.config
        pb.install()
        with pb.LogHub([pb.FileSink("hub.log")], levels={"a": "DEBUG", "b": "DEBUG"}):
            logging.info("root")
            logging.config.dictConfig({"version": 1})
            logging.getLogger("a").debug("a"), logging.getLogger("b.c").debug("b.c")
    """)
    assert messages(box / "hub.log") == ["root", "a", "b.c"]
