import json
import os
import subprocess
import sys
from pathlib import Path

from support import ipc_workload

TESTS = Path(__file__).parents[1]
STUB = (TESTS.parent / "pbbackend" / "_core" / "native.pyi").read_text()


def test_no_entry_point_leaks_or_steals_a_reference(tmp_path):
    command = [sys.executable, "-m", "support.ipc_workload", "leaks"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {scenario.__name__: {} for scenario in ipc_workload.SCENARIOS}


def stubtest(folder, stub):
    """The stub is checked in a package of its own, since reading the rest would take most of the time."""
    package = folder / "stubs" / "pbbackend" / "_core"
    package.mkdir(parents=True)
    for each in package, package.parent:
        (each / "__init__.pyi").touch()
    (package / "native.pyi").write_text(stub)
    command = [sys.executable, "-m", "mypy.stubtest", "--concise", "pbbackend._core.native"]
    environment = os.environ | {"MYPYPATH": str(folder / "stubs"), "PYTHONPATH": str(TESTS.parent)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_type_stub_matches_the_extension(tmp_path):
    done = stubtest(tmp_path, STUB)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_wrong_name_type_or_keyword_in_the_stub_is_found(tmp_path):
    wrong = STUB.replace("def give_up(", "def give_in(").replace("MAX_SLOTS: Final[int]", "MAX_SLOTS: Final[str]")
    done = stubtest(tmp_path, wrong.replace("def acquire(self, *, timeout_s", "def acquire(self, *, timeout"))
    assert done.returncode == 1
    found = {line.split()[0].removeprefix("pbbackend._core.native.") for line in done.stdout.splitlines()}
    assert found == {"Claim.give_in", "Claim.give_up", "MAX_SLOTS", "Mutex.acquire"}
