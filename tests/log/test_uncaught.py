"""An exception that ends a thread or a process is a record."""

import sys
import threading

import pytest

import pbbackend as pb
from support.logs import records


def endings(found):
    return [(record["message"], record["function"], record["exception"].splitlines()[-1]) for record in found]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_that_never_logged_leaves_a_record_for_itself_and_for_its_thread(box, method):
    source = """
        import multiprocessing
        context = multiprocessing.get_context(sys.argv[1])
        def fail(text):
            raise ValueError(text)
        class Own(context.Process):
            def run(self):
                (thread := threading.Thread(target=fail, args=["in a thread"], name="helper")).start()
                thread.join()
                fail("in run")

        if __name__ == "__main__":
            (first := context.Process(target=sys.exit)).start()  # The fork server is older than the hub.
            first.join()
            with pb.LogHub([pb.JsonSink("run.jsonl")]):
                children = context.Process(target=fail, args=["in a target"], name="plain"), Own(name="own")
                for child in *children, context.Process(target=sys.exit, args=[3]):
                    child.start()
                    child.join()
                    say(child.exitcode)
    """
    done = box.run(source, method)
    found = records(box / "run.jsonl")
    assert endings(found) == [
        ("the process plain ended with an uncaught ValueError", "fail", "ValueError: in a target"),
        ("the thread helper ended with an uncaught ValueError", "fail", "ValueError: in a thread"),
        ("the process own ended with an uncaught ValueError", "fail", "ValueError: in run"),
    ]
    assert [(record["level"], record["worker"]) for record in found] == [
        ("CRITICAL", w) for w in ("plain", "own", "own")
    ]
    assert (done.stdout.split(), done.stderr.count("Traceback")) == (["1", "1", "3"], 3)
    assert "_uncaught.py" not in done.stderr + str(found)


def test_a_subprocess_and_the_hubs_own_process_each_leave_a_record(box):
    source = """
        import subprocess
        pb.LogHub([pb.JsonSink("run.jsonl")]).start()
        subprocess.run([sys.executable, "-c", "import pbbackend; 1 / 0"])
        {}["key"]
    """
    assert box.start(source).finish(1).stderr.count("Traceback") == 2
    assert endings(records(box / "run.jsonl")) == [
        ("the process ended with an uncaught ZeroDivisionError", "<module>", "ZeroDivisionError: division by zero"),
        ("the process ended with an uncaught KeyError", "<module>", "KeyError: 'key'"),
    ]


def test_the_hosts_hook_runs_and_its_own_record_does_not_repeat_the_traceback(box):
    source = """
        logging.basicConfig(handlers=[pb.Handler()])
        sys.excepthook = lambda *exc_info: logging.critical("the host's hook", exc_info=exc_info)
        pb.LogHub([pb.JsonSink("run.jsonl")]).start()
        inner = sys.excepthook
        sys.excepthook = lambda *exc_info: inner(*exc_info)
        pb.LogHub([]).start().close()  # It wraps the host's wrapper in turn.
        {}["key"]
    """
    assert box.start(source).finish(1).stderr == ""
    assert [(record["message"], "exception" in record) for record in records(box / "run.jsonl")] == [
        ("the process ended with an uncaught KeyError", True),
        ("the host's hook", False),
    ]


def test_the_root_handlers_filter_redacts_the_record(box):
    source = """
        def hide(record):
            record.exc_text = "[hidden]"
            return True
        logging.basicConfig(handlers=[handler := pb.Handler()])
        handler.addFilter(hide)
        pb.LogHub([pb.JsonSink("run.jsonl")]).start()
        {}["password"]
    """
    box.start(source).finish(1)
    assert [record["exception"] for record in records(box / "run.jsonl")] == ["[hidden]"]
    assert "password" not in (box / "run.jsonl").read_text()


def test_a_stubs_thread_leaves_one_record(box, logged):
    model = """
        class Model:
            def fail(self):
                (thread := threading.Thread(target=lambda: 1 / 0, name="helper")).start()
                thread.join()
    """
    box.write(model, "model.py")
    box.run('with pb.StubPool("model.py:Model", stubs=1) as pool: pool.call("fail")')
    assert [record.message for record in logged()] == ["the thread helper ended with an uncaught ZeroDivisionError"]


def test_the_hooks_are_as_before_once_the_last_hub_has_closed():
    before = sys.excepthook, threading.excepthook
    first, second = pb.LogHub([]).start(), pb.LogHub([]).start()
    first.close()
    assert sys.excepthook is not before[0]
    second.close()
    assert (sys.excepthook, threading.excepthook) == before


@pytest.mark.parametrize("console", ["pb.ConsoleSink()", "pb.LoggingSink()", "pb.FileSink('/dev/stderr')", ""])
def test_each_traceback_is_once_in_the_file_and_once_on_stderr(box, console):
    source = f"""
        import multiprocessing
        logging.basicConfig()
        def fail(what):
            raise ValueError("in a " + what)
        with pb.LogHub([pb.FileSink("run.log"), {console}]):
            for what, kind in ("process", multiprocessing.get_context("fork").Process), ("thread", threading.Thread):
                (worker := kind(target=fail, args=[what])).start()
                worker.join()
                say(getattr(worker, "exitcode", None))
            fail("block")
    """
    done = box.start(source).finish(1)
    assert done.stdout.split() == ["1", "null"]
    for text in done.stderr, (box / "run.log").read_text():
        assert [text.count(f"ValueError: in a {what}") for what in ("process", "thread", "block")] == [1, 1, 1]
