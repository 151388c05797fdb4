import json
import logging
import sys

import pytest

import pbbackend as pb
from support.logs import messages, until
from support.pools import WORKER, WORKER_FILE, line_of

START = f'pb.StubPool("{WORKER}", stubs=1, args={{"folder": "."}})'


def test_logging_warnings_and_print_carry_their_own_file_and_line(rig, pool):
    pid = pool.call("pid")
    pool.call("speak")
    assert [(record.logger, record.level, record.message, record.line) for record in rig.logged()] == [
        ("worker", logging.INFO, "ours", line_of("ours")),
        ("library", logging.INFO, "stdlib", line_of("stdlib")),
        ("py.warnings", logging.WARNING, "UserWarning: careful", line_of("warning")),
        ("stdout", logging.INFO, "printed 1", line_of("print")),
        ("stderr", logging.WARNING, "complained", line_of("stderr")),
    ]
    assert {(record.file, record.pid, record.worker) for record in rig.logged()} == {(str(WORKER_FILE), pid, "stub-0")}


def test_output_of_c_code_is_logged_under_the_stubs_name(rig, pool):
    pid = pool.call("pid")
    pool.call("speak_from_c")
    until(lambda: len(rig.logged()) == 2)
    assert {(record.file, record.message, record.pid, record.worker) for record in rig.logged()} == {
        ("<stdout>", "from printf", pid, "stub-0"),
        ("<stderr>", r"not \xff text", pid, "stub-0"),
    }


def test_more_output_than_a_pipe_holds_arrives_whole(rig, pool):
    pool.call("evaluate", "os.system('seq -w 100000 112000')")
    pool.close()
    assert rig.messages() == [str(number) for number in range(100_000, 112_001)]


def test_unfinished_line_is_logged_when_the_call_ends(rig, pool):
    pool.call("evaluate", "print('no newline', end='')")
    assert rig.messages() == ["no newline"]


def test_callers_fields_are_on_the_calls_records_and_on_no_later_one(rig, pool):
    with pb.context(request="r1"):
        pool.call("speak")
        future = pool.submit("later", None)
    future.result()
    pool.call("later", None)
    assert [record.fields for record in rig.logged()] == [{"request": "r1"}] * 6 + [{}]


def test_death_notice_has_the_fields_of_the_call_that_was_running(rig, pool):
    with pb.context(request="r1"), pytest.raises(pb.StubDied):
        pool.call("end", "exit")
    assert rig.logged()[-1].fields == {"request": "r1", "stub": "stub-0"}


def test_change_of_level_reaches_logging_in_a_running_stub(rig, pool):
    for level in "INFO", "DEBUG", None:
        rig.hub.set_level(level, "library")
        pool.call("evaluate", "logging.getLogger('library').debug(level)", level=level)
    assert rig.messages() == ["DEBUG"]


def test_program_that_a_stub_starts_logs_to_the_pools_hub(rig, pool):
    command = [sys.executable, "-c", "import pbbackend; pbbackend.get_logger('child').info('hello')"]
    assert pool.call("evaluate", "subprocess.call(command)", command=command) == 0
    assert rig.messages() == ["hello"]


def test_with_no_hub_given_stubs_log_to_this_processs_own(rig):
    rig.start(hub=None).call("later", None)
    assert rig.messages() == ["later"]


def test_with_no_hub_given_stubs_log_to_the_one_that_this_process_is_attached_to(box):
    hub, env = box.start_hub('[pb.JsonSink("run.jsonl")]')
    done = box.run(f'with {START} as pool: pool.call("later", None)', env=env)
    hub.tell()
    hub.finish()
    assert (done.stderr, messages(box / "run.jsonl")) == ("", ["later"])
    assert json.loads((box / "run.jsonl").read_text())["worker"] == "stub-0"


def test_with_no_hub_at_all_records_go_to_the_hosts_logging(box):
    done = box.run(f"""
        logging.basicConfig(level="INFO", format="%(processName)s %(filename)s:%(lineno)d %(message)s")
        with {START} as pool:
            pool.call("speak")
    """)
    assert len(done.stderr.splitlines()) == 5
    assert f"stub-0 pool_workers.py:{line_of('ours')} ours\n" in done.stderr


def test_with_no_hub_and_no_handlers_records_go_to_the_console(box):
    done = box.run(f'with {START} as pool: pool.call("speak")')
    assert len(done.stderr.splitlines()) == 5
    assert f"stub-0 pool_workers.py:{line_of('ours')} ours\n" in done.stderr


@pytest.mark.parametrize("write", ["print(text, end='', flush=True, file=sys.stderr)", "os.write(2, text.encode())"])
@pytest.mark.parametrize(
    "drawing", ["\r{}%", "{}%\r", "\r\x1b[K{}%", "\n\r{}%\x1b[A"], ids=["bar", "counter", "erasing", "nested"]
)
def test_redrawn_line_costs_its_first_and_last_drawings(rig, pool, write, drawing):
    texts = [*map(drawing.format, range(200)), "\r\n", "complaint\r\n"]
    pool.call("evaluate", f"[{write} for text in texts]", texts=texts)
    pool.close()
    assert len(rig.messages()) <= 3
    assert rig.messages()[-2:] == ["199%", "complaint"]


def test_redrawn_line_is_logged_as_it_stands_when_the_call_ends(rig, pool):
    pool.call("evaluate", r"[print(index, end='\r', flush=True) for index in range(200)]")
    assert rig.messages() == ["0", "199"]


def test_crash_is_one_error_with_its_stack_and_the_calls_context(rig, pool):
    with pb.context(request="r1"), pytest.raises(pb.StubDied):
        pool.call("end", "SIGSEGV")
    (crash,) = (record for record in rig.logged() if record.level > logging.INFO)
    assert (crash.level, crash.fields) == (logging.ERROR, {"request": "r1", "stub": "stub-0"})
    assert "was killed by SIGSEGV during end()" in crash.message
    assert f'File "{WORKER_FILE}", line {line_of("segfault")} in end' in crash.exception


def test_stack_that_no_death_follows_is_one_record(rig, pool):
    pool.call("evaluate", "__import__('faulthandler').dump_traceback(2)")
    until(rig.logged)
    (record,) = rig.logged()
    assert (record.file, "in evaluate" in record.message, "in main" in record.message) == ("<stderr>", True, True)
