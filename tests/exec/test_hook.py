"""The start-up hook: which Pythons it takes over, and that they cannot tell."""

import json
import sys
import textwrap
import venv

from support.logs import messages

LOOKS = """
    import json
    hooks = [getattr(sys.modules.get(name), "__file__", None) for name in ("sitecustomize", "usercustomize")]
    print(json.dumps([sys.path, hooks, getattr(sys, "customized", 0)]))
"""


def test_the_users_own_hooks_run_and_the_import_path_is_as_ever(run, box):
    (box / "hooks").mkdir()
    for name in "sitecustomize", "usercustomize":
        run.write("sys.customized = getattr(sys, 'customized', 0) + 1", f"hooks/{name}.py")
    venv.create(box / "other", system_site_packages=True, symlinks=True)  # Only then is there a usercustomize.
    run.write(LOOKS)
    script = 'other/bin/python app.py; PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}hooks other/bin/python app.py; "$0" app.py'
    plain = box.command("sh", "-c", script, sys.executable).finish()
    done = run.shell(script).finish()
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)
    assert [json.loads(line)[2] for line in done.stdout.splitlines()] == [0, 2, 0]
    assert run.logged("line") == [run.line_of("print")] * 3


def test_another_environment_keeps_its_own_packages(run, box):
    venv.create(box / "other", symlinks=True)
    (packages,) = (box / "other").glob("lib/*/site-packages")
    (packages / "msgpack.py").write_text("WHOSE = 'theirs'")
    run.write("""
        import importlib.util, msgpack
        print(msgpack.WHOSE, importlib.util.find_spec("posix_ipc"), importlib.util.find_spec("typer"))
        logging.basicConfig(format="%(name)s")
        logging.getLogger("app").warning("with fields", extra={"step": 1})
    """)
    assert run.start("other/bin/python", "app.py").finish().stderr == "app\n"
    assert run.logged("line", "message", "fields")[0] == (run.line_of("print"), "theirs None None", None)
    assert run.logged("logger") == ["stdout", "app"]


def test_a_python_that_cannot_take_the_hook_arrives_as_lines(run, box):
    (box / "old" / "pbbackend").mkdir(parents=True)
    (box / "old" / "pbbackend" / "__init__.py").touch()
    run.write("print('pbbackend' in sys.modules)")
    starts = '"$0" -I', '"$0" -S', 'PBBACKEND_PYTHON=cpython-399 "$0"', 'PYTHONPATH=$PYTHONPATH:old "$0"'
    assert run.shell("; ".join(f"{start} app.py" for start in starts)).finish().stderr == ""
    assert run.logged("file", "worker", "message") == [("<stdout>", "sh", "False")] * 4


def test_install_covers_the_logging_of_a_child_that_never_imports_pbbackend(box):
    done = box.run("""
        import subprocess
        before = dict(os.environ)
        with pb.LogHub([pb.JsonSink("log.jsonl")]):
            pb.install()
            subprocess.run([sys.executable, "-c", "import logging; logging.getLogger('a').info('logged'); print(1)"])
            pb.uninstall()
        assert os.environ == before
    """)
    assert (done.stdout, done.stderr, messages(box / "log.jsonl")) == ("1\n", "", ["logged"])


def test_a_python_loads_only_what_it_has_a_use_for_and_its_records_keep_their_order(run, box):
    (box / "app.py").write_text(
        textwrap.dedent("""
        import sys, warnings
        for number in range(500):
            print(number)
        print("x" * 10_000)
        warnings.warn("careful")
        assert not {"logging", "pbbackend"} & sys.modules.keys()
        import logging
        logging.getLogger("app").info("logged")
        slow = {"dataclasses", "inspect", "json", "hashlib", "socket", "pbbackend.log._hub", "pbbackend.pool"}
        sys.exit(", ".join(slow & sys.modules.keys()) or 0)
    """)
    )
    run.start(sys.executable, "app.py").finish()
    assert run.logged("message") == [*map(str, range(500)), "x" * 10_000, "UserWarning: careful", "logged"]
    assert set(run.logged("file", "worker")) == {(str(box / "app.py"), "main")}


def test_last_words_of_pythons_that_never_import_logging(run):
    sources = [
        "import sys; print('unfinished', end=''); import os; os._exit(0)",
        "import sys; sys.exit('giving up')",
        "1 /",
        "import sys; sys.stdout.close(); print()",
        "import threading; threading.Thread(target=lambda: [][0], name='t').start()",
        "import sys; old = sys.excepthook; sys.excepthook = lambda *each: [print('own hook'), old(*each)]; {}[0]",
    ]
    done = run.shell("; ".join(f'"$0" -c "{source}"' for source in sources) + "; true").finish()
    assert (done.stderr.count("Traceback"), done.stdout) == (3, "own hook\n")
    assert sorted(each[:2] for each in run.logged("message", "line", "logger") if each[2] != "pbbackend.exec") == [
        ("giving up", 1),
        ("own hook", 1),
        ("the process ended with an uncaught KeyError", 1),
        ("the process ended with an uncaught SyntaxError", 1),
        ("the process ended with an uncaught ValueError", 1),
        ("the thread t ended with an uncaught IndexError", 1),
        ("unfinished", 1),
    ]


def test_a_record_still_serves_as_a_dataclass_and_lazy_names_are_listed():
    import dataclasses

    import pbbackend as pb

    record = pb.Record("a.py", 1, 20, "text", fields={"step": 1})
    assert pb.Record(**dataclasses.asdict(record)) == record != dataclasses.replace(record, line=2)
    for package in pb, pb.log, pb.ipc:
        assert all(name in dir(package) and hasattr(package, name) for name in package.__all__)
        assert not hasattr(package, "missing")
