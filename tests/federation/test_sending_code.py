"""Which of a program's code a stub imports, and which it gets a copy of. These programs need no torch."""

import json
import sys
import textwrap

import pytest

WORKER = """
from pbbackend._util import portable

class Caller:
    def call(self, description):
        return portable.restore(description)()
"""

SEND = """
import json, os, threading
import pbbackend as pb
from pbbackend._util import portable

def in_stub(*functions):
    with pb.LogHub([pb.FileSink("run.log")]), pb.StubPool("caller.py:Caller", stubs=1) as pool:
        print(json.dumps([pool.call("call", portable.describe(function)) for function in functions]))
"""


@pytest.fixture
def answers(box):
    """Runs Python with these arguments, and returns what the functions that it sent returned in the stub."""
    (box / "caller.py").write_text(WORKER)
    return lambda *arguments: json.loads(box.command(sys.executable, *arguments).finish().stdout)


@pytest.fixture
def write(box):
    def write(name, source):
        (box / name).parent.mkdir(exist_ok=True)
        (box / name).write_text(SEND + textwrap.dedent(source))
        return box / name

    return write


def test_a_guarded_script_is_imported_so_its_set_up_and_its_globals_are_the_stubs_own(answers, write):
    script = """
        import decimal
        decimal.getcontext().prec = 3
        lock, notes, rate = threading.Lock(), open("notes.txt", "a"), "at import"

        def state():
            with lock:
                print("written", file=notes)
                return [decimal.getcontext().prec, rate]

        if __name__ == "__main__":
            rate = "under the guard"
            class Unrelated:
                def state(self): ...
            in_stub(state)
    """
    assert answers(write("script.py", script)) == [[3, "at import"]]


def test_code_under_the_guard_has_the_scripts_set_up_and_a_copy_of_its_variables(answers, write):
    script = """
        import decimal
        decimal.getcontext().prec = 3

        if __name__ == "__main__":
            with open("caller.py"):
                rate = 0.5
                def state():
                    return [decimal.getcontext().prec, rate]
                in_stub(state, lambda: 2 * rate)
    """
    assert answers(write("script.py", script)) == [[3, 0.5], 1.0]


BY_VALUE = """
import dataclasses, enum, functools
import beside
print("started", file=open("starts.txt", "a"), flush=True)

@functools.cache
def fibonacci(number):
    return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)

class Size(enum.Enum):
    LARGE = 10

@dataclasses.dataclass
class Sum:
    size: Size
    def __call__(self):
        return fibonacci(self.size.value) + beside.OFFSET

class Wrapper:
    def __init__(self, inner):
        self.inner = inner
    def __getattr__(self, name):
        return getattr(self.inner, name)
    def __call__(self):
        return self.size.name

in_stub(Sum(Size.LARGE), Wrapper(Sum(Size.LARGE)))
"""

# As IPython does it: `__main__` is a module with no file, and each cell is compiled under a made-up name.
NOTEBOOK = """
import sys, types
launcher, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
exec(compile(open("script.py").read(), "/tmp/ipykernel_1/2.py", "exec"), vars(sys.modules["__main__"]))
"""


@pytest.mark.parametrize("start", ["script", "script with a guard elsewhere", "-c", "notebook"])
def test_a_program_that_cannot_be_imported_is_copied_and_not_started_again(answers, write, box, start):
    (box / "beside.py").write_text("import threading\nlock = threading.Lock()\nOFFSET = 100")
    script = write("script.py", BY_VALUE + ('if __name__ == "__main__": pass' if "guard" in start else ""))
    arguments = {"-c": ["-c", script.read_text()], "notebook": ["-c", NOTEBOOK]}.get(start, [script])
    assert answers(*arguments) == [155, "LARGE"]
    assert (box / "starts.txt").read_text() == "started\n"


def test_a_module_that_sends_a_lambda_while_it_is_being_imported_is_not_started_again(answers, write):
    write("experiment.py", "in_stub(lambda: 1)")
    assert answers("-c", "import experiment") == [1]


def test_a_file_that_was_loaded_under_a_made_up_name_is_imported_by_its_path(answers, write):
    write("far away/json.py", "lock = threading.Lock()\ndef pid_at_import(pid=os.getpid()): return pid == os.getpid()")
    script = """
        from pbbackend._util import user_code
        in_stub(user_code.load(user_code.resolve("far away/json.py:pid_at_import")))
    """
    assert answers(write("script.py", script)) == [True]


EDITS = """
import pathlib, sys
sys.dont_write_bytecode = True
import layers, nets

def edit(name, old, new):
    pathlib.Path(name).write_text(pathlib.Path(name).read_text().replace(old, new))
"""


def test_code_whose_file_was_edited_after_its_import_runs_as_it_was_imported(answers, box):
    (box / "layers.py").write_text("WIDTH = 1\ndef act():\n    return 'relu'")
    (box / "nets.py").write_text("import layers\ndef net():\n    return [layers.WIDTH, layers.act()]")
    script = """
edit("layers.py", "1", "2")
constant = portable.describe(nets.net)
edit("layers.py", "'relu'", "'cos' (")
function = portable.describe(nets.net)
edit("layers.py", " (", "")
in_stub(lambda: portable.restore(constant)(), lambda: portable.restore(function)())
"""
    assert answers("-c", SEND + EDITS + script) == [[1, "relu"]] * 2


def test_a_new_file_that_cannot_be_copied_is_imported_unless_its_code_has_changed(answers):
    script = """
import pathlib, sys
sys.dont_write_bytecode = True
source = "import threading\\nlock = threading.Lock()\\ndef net():\\n    return lock.locked()"
pathlib.Path("nets.py").write_text(source)
import nets
unchanged = portable.describe(nets.net).sources
pathlib.Path("nets.py").write_text(source.replace("return", "return not"))
try:
    portable.describe(nets.net)
except pb.Error as error:
    print(json.dumps([unchanged[0].name, str(error)]))
"""
    name, error = answers("-c", SEND + script)
    assert (name, "nets.py has changed since it was imported" in error, "`lock`" in error) == ("nets", True, True)
