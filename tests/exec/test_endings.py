"""Signals, exit statuses, last words, and processes that outlive one another."""

import os
import select
import signal
import sys

import pytest

from support.logs import until


def test_what_was_written_before_a_sigkill_is_followed_by_the_death(run):
    program = run.python("""
        logging.getLogger("app").info("logged")
        print("whole")
        sys.stdout.write("unfin")
        sys.stdout.write("ished")
        os.write(2, b"from C")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    program.finish(-signal.SIGKILL)
    *written, (_, death) = run.logged("line", "message")
    assert written == [(3, "logged"), (4, "whole"), (run.line_of("unfin"), "unfinished"), (0, "from C")]
    assert death.startswith(f"main (pid {run.logged('pid')[0]}) was killed by SIGKILL")


def test_children_of_every_start_method_have_their_names_and_last_words(run, box):
    source = """
        import ctypes, multiprocessing
        def work(how):
            if how == "crash":
                ctypes.CFUNCTYPE(None)(1)()
            print("working", end="\\n" if how != "kill" else "")
            if how == "exit":
                sys.exit("giving up")
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("broken")
        if __name__ == "__main__":
            print("not the children's", end="")
            for method, how in ("fork", "crash"), ("fork", "kill"), ("spawn", "exit"), ("forkserver", "raise"):
                child = multiprocessing.get_context(method).Process(target=work, args=[how], name=how)
                child.start()
                child.join()
    """
    done = run.python(source).finish()
    assert done.stderr.startswith("giving up\nProcess raise:\nTraceback")
    logged = run.logged("worker", "level", "line", "message", "exception")
    said = {name: [each[1:4] for each in logged if each[0] == name] for name, *_ in logged}
    working = "INFO", run.line_of("working"), "working"
    assert said.keys() == {"main", "crash", "kill", "exit", "raise"}
    assert said["main"] == [("INFO", run.line_of("children's"), "not the children's")]
    assert said["exit"][:2] == [working, ("ERROR", run.line_of("giving up"), "giving up")]
    assert said["raise"][1][:2] == ("CRITICAL", run.line_of("broken"))
    assert said["kill"][0] == working
    ((_, level, line, _, stack),) = (each for each in logged if each[0] == "crash")
    assert (level, line, "Segmentation fault" in stack) == ("ERROR", run.line_of("CFUNCTYPE"), True)
    if tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15):  # Before, a parent may take the status first.
        ends = {name: records[-1][2].split(") ")[1][:21] for name, records in said.items() if name != "main"}
        exited = "exited with status 1"
        assert ends == {
            "crash": "was killed by SIGSEGV",
            "kill": "was killed by SIGKILL",
            "exit": exited,
            "raise": exited,
        }


def test_a_stack_that_the_program_sends_to_standard_error_goes_with_its_death(run):
    done = run.start(sys.executable, "-X", "faulthandler", run.write("os.abort()")).finish(-signal.SIGABRT)
    ((line, message, stack),) = run.logged("line", "message", "exception")
    assert (line, message.endswith("was killed by SIGABRT"), stack.split()) == (2, True, done.stderr.split())


@pytest.mark.parametrize("imports", ["signal", "signal, logging"])
def test_an_unhandled_ctrl_c_still_ends_python_by_sigint(run, imports):
    run.start(sys.executable, "-c", f"import {imports}; signal.raise_signal(2)").finish(-signal.SIGINT)
    assert run.logged("message")[0] == "the process ended with an uncaught KeyboardInterrupt"


def test_a_stop_and_a_continue_reach_the_command(run, box):
    # In a group that no shell could continue, the kernel discards SIGTSTP. So this program stands for the shell.
    source = """
        import subprocess
        job = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        stat = f"/proc/{int(job.stdout.readline())}/stat"
        for send in os.kill, os.killpg:
            send(job.pid, signal.SIGTSTP)
            assert os.waitid(os.P_PID, job.pid, os.WSTOPPED).si_status == signal.SIGTSTP
            while open(stat).read().split()[2] != "T":
                time.sleep(0.001)
            send(job.pid, signal.SIGCONT)
            os.write(job.stdin.fileno(), b"running\\n")
            assert job.stdout.readline() == b"running\\n"
        job.communicate()
        sys.exit(job.returncode)
    """
    box.run(source, *run.words, "--file", "log", "--", "sh", "-c", "echo $$; exec cat")


def test_statuses_of_commands_that_end_or_cannot_start(run, box):
    (box / "plain").write_text("echo $1; exit 42")
    assert "Permission denied" in run.start("./plain").finish(126).stderr
    (box / "plain").chmod(0o700)
    assert run.start("./plain", "--file").finish(42).stdout == "--file\n"
    assert "cannot run './missing': no such command" in run.start("./missing").finish(127).stderr
    with open("/dev/full", "w") as full:
        assert "No space left on device" in run.start("echo", "lost", stdout=full).finish(1).stderr
    assert run.logged("level") == ["ERROR", "INFO", "ERROR", "ERROR", "INFO", "ERROR"]


def test_a_log_that_cannot_be_written_fails_a_command_that_succeeded(run):
    assert "No space left on device" in run.start("echo", "lost", options=("--file", "/dev/full")).finish(1).stderr


# A real-time signal is queued, so a second copy would show. Lower numbers are delivered first.
COUNTS = """
    wanted = signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGCONT, signal.SIGRTMIN, signal.SIGRTMAX
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    print(0)
    while True:
        print(signal.sigwaitinfo(wanted).si_signo)
"""


def test_each_signal_arrives_once_whether_sent_to_exec_or_its_group(run):
    program = run.python(COUNTS)
    program.hear()
    for number in signal.SIGRTMIN, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1:
        for send in os.killpg, os.kill, os.killpg, os.killpg:
            send(program.pid, number)
            assert program.hear() == number
            program.send_signal(signal.SIGRTMAX)
            assert program.hear() == signal.SIGRTMAX
    program.terminate()
    assert program.finish(-signal.SIGTERM).stdout == ""
    assert run.logged("message")[-1].endswith("was killed by SIGTERM")


def test_a_terminals_ctrl_c_arrives_once_and_its_input_is_the_commands(run, box):
    keyboard, terminal = os.openpty()
    run.write("print(int(os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()), flush=True); input()", "asks.py")
    command = "sh", "-c", '"$0" asks.py; exec "$0" app.py', sys.executable
    run.write(COUNTS)
    takes_terminal = (
        "import os, sys, fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
    )
    program = box.command(
        sys.executable, "-Sc", takes_terminal, *run.words, "--file", "log", "--", *command, stdin=terminal
    )
    os.close(terminal)
    assert program.hear() == 1
    os.write(keyboard, b"\n")
    program.hear()
    os.write(keyboard, b"\x03")
    assert program.hear() == signal.SIGINT
    program.send_signal(signal.SIGRTMAX)
    assert program.hear() == signal.SIGRTMAX
    os.close(keyboard)
    assert {program.hear(), program.hear()} == {signal.SIGHUP, signal.SIGCONT}
    program.terminate()
    program.finish(-signal.SIGTERM)


@pytest.mark.parametrize("options", [["--json", "log.jsonl"], []], ids=["file", "console"])
def test_a_reader_that_leaves_gives_the_command_sigpipe(run, options):
    program = run.shell("while echo more; do sleep 0.01; done", options=options)
    stream = program.stdout if options else program.stderr
    assert stream.readline().endswith("more\n")
    stream.close()
    assert program.wait() == -signal.SIGPIPE


def test_a_process_that_outlives_the_command_can_still_write(run, box):
    os.mkfifo(box / "ready")
    os.mkfifo(box / "go")
    run.write("""
        print("early")
        open("ready").close()
        open("go").close()
        print("late")
        subprocess.run([sys.executable, "-c", "import sys; print('pbbackend' in sys.modules)"])
    """)
    program = run.shell('"$0" app.py & : > ready')
    assert program.wait() == 0
    assert run.logged("message") == ["early", "processes outlive sh, and what they write from now on is not logged"]
    (box / "go").write_text("")
    assert program.finish().stdout == "early\nlate\nFalse\n"


def test_a_sigkill_to_exec_ends_the_command_and_the_next_exec_saves_its_records(run, box):
    program = run.python('print(os.getpid()); input(); logging.warning("last"); open("done", "w"); signal.pause()')
    ended = os.pidfd_open(pid := program.hear())
    program.freeze()
    program.tell()
    until((box / "done").exists)
    program.kill()
    select.select([ended], [], [])
    os.close(ended)
    program.finish(-signal.SIGKILL)
    run.start("true").finish()
    assert run.logged("message")[:2] == [str(pid), "last"]


def test_torchruns_workers_are_named_by_rank(run):
    run.write(
        'print("printed by", os.environ["RANK"]); logging.getLogger("app").info("logged by %s", os.getenv("RANK"))'
    )
    local = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    run.start(sys.executable, "-m", "torch.distributed.run", *local, "app.py").finish()
    assert sorted(each[:2] for each in run.logged("worker", "message", "file") if each[2].endswith("/app.py")) == [
        (f"rank-{rank}", f"{verb} by {rank}") for rank in (0, 1) for verb in ("logged", "printed")
    ]
