"""What a command writes: in the log once, and on its own streams as without exec."""

import os
import subprocess
import sys

import pytest

from support.logs import lines, records

SPEAKS = """
    import threading, warnings
    log = logging.getLogger("app")
    log.warning("no handler")
    logging.basicConfig(level="INFO", format="%(levelname)s: %(message)s")
    log.info("step %d", 1)
    print("printed", 2)
    print("complained", file=sys.stderr)
    warnings.warn("careful")
    alone = logging.getLogger("alone")
    alone.propagate = False
    alone.addHandler(logging.StreamHandler(sys.stdout))
    alone.error("own handler")
    raise KeyError("fatal")
"""


def test_logging_print_warnings_and_a_traceback_are_logged_once_and_shown_as_ever(run, box):
    done = run.python(SPEAKS).finish(1)
    plain = box.command(sys.executable, "app.py").finish(1)
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)
    *spoken, (*_, death) = run.logged("logger", "level", "line", "message")
    assert spoken == [
        ("app", "WARNING", run.line_of("no handler"), "no handler"),
        ("app", "INFO", run.line_of("step"), "step 1"),
        ("stdout", "INFO", run.line_of("printed"), "printed 2"),
        ("stderr", "WARNING", run.line_of("complained"), "complained"),
        ("py.warnings", "WARNING", run.line_of("careful"), "UserWarning: careful"),
        ("alone", "ERROR", run.line_of("own handler"), "own handler"),
        ("pbbackend.uncaught", "CRITICAL", run.line_of("fatal"), "the process ended with an uncaught KeyError"),
    ]
    assert death.endswith("exited with status 1")
    assert set(run.logged("file", "worker")[:-1]) == {(str(box / "app.py"), "main")}


def test_with_no_file_the_log_takes_the_place_of_the_output(run):
    done = run.python(SPEAKS, options=["--level", "warning", "--format", "%(worker)s %(name)s %(message)s"]).finish(1)
    assert done.stdout == ""
    assert [line for line in done.stderr.splitlines() if line.startswith("main ")][:-1] == [
        "main app no handler",
        "main stderr complained",
        "main py.warnings UserWarning: careful",
        "main alone own handler",
        "main pbbackend.uncaught the process ended with an uncaught KeyError",
    ]
    assert (done.stderr.count("KeyError: 'fatal'"), done.stderr.count("careful")) == (1, 1)


def test_text_bytes_and_other_programs_output_keep_their_order_and_bytes(run, box):
    source = r"""
        import ctypes
        print("caf\xe9 " + "x" * 9000)
        sys.stdout.buffer.write(bytes(range(128, 256)) + b"\n")
        subprocess.run(["echo", "from echo"])
        ctypes.CDLL(None).dprintf(1, b"from C\n")
        sys.stdout.reconfigure(encoding="latin-1", newline="\r\n")
        print("\xe9t\xe9")
        print("no newline", end="")
    """
    with (box / "out").open("wb") as out:
        run.python(source, stdout=out).finish()
    first, high = "caf\xe9 " + "x" * 9000, bytes(range(128, 256))
    assert (box / "out").read_bytes() == f"{first}\n".encode() + high + b"\nfrom echo\nfrom C\n\xe9t\xe9\r\nno newline"
    logged = run.logged("file", "message")
    assert [text for file, text in logged if file != "<stdout>"] == [first, "\xe9t\xe9", "no newline"]
    as_lines = [high.decode(errors="backslashreplace"), "from echo", "from C"]
    assert [text for file, text in logged if file == "<stdout>"] == as_lines


def test_two_streams_that_lead_to_one_place_keep_the_order_of_the_prints(run):
    source = "for number in range(2000): print(number, file=sys.stderr if number % 3 else sys.stdout)"
    done = run.python(source, stderr=subprocess.STDOUT).finish()
    assert done.stdout.split() == run.logged("message") == [str(number) for number in range(2000)]


def test_streams_that_lead_elsewhere_keep_their_bytes_and_stay_out_of_the_log(run, box):
    run.write('print("data"); logging.warning("logged")', "a.py")
    run.write("""
        print(subprocess.check_output([sys.executable, "a.py"]), sys.stdin.read().upper(), end="")
        saved = os.dup(1)
        os.dup2(os.open("turned", os.O_WRONLY | os.O_CREAT), 1)
        print("elsewhere")
        os.dup2(saved, 1)
        print("back")
    """)
    done = run.shell('"$0" a.py > file; "$0" a.py | "$0" app.py').finish()
    assert ((box / "file").read_text(), (box / "turned").read_text()) == ("data\n", "elsewhere\n")
    assert done.stdout == "b'data\\n' DATA\nback\n"
    assert run.logged("message") == ["logged"] * 3 + ["b'data\\n' DATA", "back"]


def test_the_streams_serve_real_programs(run, box):
    run.write("def test_it(capfd):\n print('inside')\n assert capfd.readouterr().out == 'inside\\n'", "test_it.py")
    source = """
        import click, io, pytest, rich, tqdm
        out = sys.stdout
        assert isinstance(out, io.TextIOWrapper) and out is sys.__stdout__ and out.writable() and not out.isatty()
        assert (out.fileno(), out.buffer.raw.fileno()) == (1, 1)
        assert (out.name, out.mode, out.encoding) == ("<stdout>", "w", "utf-8")
        pytest.raises(TypeError, out.write, b"bytes")
        click.echo("click")
        rich.print("[bold]rich[/bold]")
        out.writelines(["write", "lines\\n"])
        for _ in tqdm.trange(300, mininterval=0, bar_format="{n}"):
            pass
        assert pytest.main(["-qq", "-p", "no:cacheprovider", "test_it.py"]) == 0
        class Late:
            def __del__(self):
                print("at shutdown", file=sys.stderr)
        late = Late()
        sys.stdout = io.TextIOWrapper(out.detach(), line_buffering=True)
        print("wrapped")
    """
    done = run.python(source, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}).finish()
    shown = ["click", "rich", "writelines", ".", "[100%]", "wrapped"]
    assert done.stdout.split() == shown
    logged = run.logged("logger", "message")
    assert " ".join(text for logger, text in logged if logger == "stdout").split() == shown
    assert [text for logger, text in logged if logger == "stderr"] == ["0", "300", "at shutdown"]


@pytest.mark.parametrize("options", [["--json", "log.jsonl"], []], ids=["file", "console"])
def test_prompts_show_before_their_answer(run, options):
    run.write('print("hello", input("name? "))')
    program = run.shell('printf "sure? "; read answer; echo; "$0" app.py', options=options)
    stream, seen = program.stdout if options else program.stderr, b""
    for prompt, answer in (b"sure? ", "yes\n"), (b"name? ", "you\n"):
        while prompt not in seen:
            seen += (data := os.read(stream.fileno(), 4096))
            assert data
        program.stdin.write(answer)
        program.stdin.flush()
    done = program.finish()
    assert (done.stdout if options else done.stderr).endswith("hello you\n")


def test_a_log_on_standard_output_takes_that_streams_place(run, box):
    done = run.python('print("once"); print("shown", file=sys.stderr)', options=["--json", "/dev/stdout"]).finish()
    (box / "log.jsonl").write_text(done.stdout)
    assert (run.logged("message"), done.stderr) == (["once", "shown"], "shown\n")


def test_options_reach_the_hub_with_or_without_the_dashes(run, box):
    name = f"exec-{os.getpid()}"
    run.write(f"""
        log = logging.getLogger("app")
        log.debug("hidden")
        subprocess.run([sys.executable, "-Im", "pbbackend", "level", "{name}", "DEBUG"], stdout=subprocess.DEVNULL)
        log.debug("password=secret")
        os.write(1, b"token: secret")
    """)
    options = "--file=a.log", "--file", "b.log", "--format=%(message)s", "--name", name, "--redact", "password"
    box.command(*run.words, *options, "--redact", "token", sys.executable, "-B", "app.py").finish()
    assert lines(box / "a.log") == lines(box / "b.log")
    assert lines(box / "a.log")[1:] == ["password=[redacted]", "token: [redacted]"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--level", "loud"], "'loud' is not a level"),
        (["--json", "a", "--format", "%(message)s"], "--format is for text"),
        (["--file", "/dev/null/log"], "/dev/null"),
    ],
)
def test_a_bad_option_is_refused_before_the_command_runs(run, box, options, problem):
    assert problem in run.start("touch", "ran", options=options).finish(1).stderr
    assert not (box / "ran").exists()


def test_a_hub_or_a_pool_of_the_program_gets_no_output_that_it_would_not_have(run, box):
    run.write("class Worker:\n def speak(self): print('in the stub')", "worker.py")
    run.python("""
        import pbbackend as pb
        with pb.LogHub([pb.JsonSink("own.jsonl")]):
            pb.get_logger("app").info("its own")
            print("printed meanwhile")
        with pb.StubPool("worker:Worker", stubs=1) as pool:
            pool.call("speak")
        logging.getLogger("app").info("afterwards")
    """).finish()
    assert [(each["worker"], each["message"]) for each in records(box / "own.jsonl")] == [("main", "its own")]
    logged = [("main", "printed meanwhile"), ("stub-0", "in the stub"), ("main", "afterwards")]
    assert run.logged("worker", "message") == logged


def test_an_inner_exec_has_its_own_log_and_its_output_is_lines_of_the_outer(run, box):
    run.write('print("deep"); sys.exit(3)')
    done = run.start(*run.words, "--json", "inner.jsonl", "--", sys.executable, "app.py").finish(3)
    assert done.stdout == "deep\n"
    assert [each["line"] for each in records(box / "inner.jsonl") if each["message"] == "deep"] == [2]
    assert [file for file, text in run.logged("file", "message") if text == "deep"] == ["<stdout>"]
