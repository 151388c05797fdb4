"""How `pbbackend run` starts, in new processes as users have them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pbbackend.federation import early_start
from support.federation import ON_STUBS, PARTS, Runs, logged, small_config, write_config

COMMAND = Path(sys.executable).with_name("pbbackend")
MODEL = """
import json, os, sys, torch

def Net():
    at_start = "=glibc.malloc.hugetlb=1" in open("/proc/self/environ").read()
    tunables = [at_start, os.environ.get("GLIBC_TUNABLES")]
    is_fork = "pbbackend.cli" in sys.modules
    print(json.dumps([is_fork, sys.flags.hash_randomization, *tunables, torch.get_num_threads()]))
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(64, 10))
"""
REPORTS_AT_EXIT = """
import atexit, json, os, sys

@atexit.register
def report():
    names = "PYTHONHASHSEED", "GLIBC_TUNABLES", "PBBACKEND_BEFORE_RESTART"
    state = sys.modules["pbbackend.cli._restart"].is_like_a_stub, open("/proc/self/comm").read().strip()
    print(json.dumps([*state, *map(os.environ.get, names)]))
"""


def test_the_stubs_are_forks_of_the_command_and_give_the_same_bits(box):
    (box / "own.py").write_text(MODEL)
    settings = {"model.name": f"{box / 'own.py'}:Net"}
    write_config(box / "run.json", settings | ON_STUBS)
    done = box.command(COMMAND, "run", "run.json", "--out", "out", env={"GLIBC_TUNABLES": "glibc.malloc.check=0"})
    assert Runs(box.folder)(settings).weights_sha256 in done.finish().stdout
    seen = [json.loads(record["message"]) for record in logged(box / "out", "INFO") if record["logger"] == "stdout"]
    assert seen
    assert all(each == [True, 0, True, "glibc.malloc.hugetlb=1:glibc.malloc.check=0", 1] for each in seen)


@pytest.mark.parametrize(
    ("program", "seed", "restarts"),
    [
        ([COMMAND], None, True),
        ([sys.executable, "-m", "pbbackend"], "0", True),
        ([COMMAND], "5", False),
        ([sys.executable, "-W", "ignore", "-m", "pbbackend"], None, False),
        ([sys.executable, "host.py"], None, False),
    ],
)
def test_only_the_plain_command_restarts_and_it_keeps_its_name_and_variables(tmp_path, program, seed, restarts):
    (tmp_path / "sitecustomize.py").write_text(REPORTS_AT_EXIT)
    (tmp_path / "host.py").write_text("from pbbackend.cli import main\nmain()\n")
    env = {"PYTHONPATH": str(tmp_path)} | ({} if seed is None else {"PYTHONHASHSEED": seed})
    done = subprocess.run([*program, "run", "--help"], cwd=tmp_path, env=env, capture_output=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [restarts, Path(program[0]).name[:15], seed, None, None]


@pytest.mark.parametrize(
    "settings",
    [
        {"runtime.executor": "inline"},
        {"data.source": f"{PARTS}:data"},
        {"strategy.name": f"{PARTS}:Strategy"},
        {"clients.selection": f"{PARTS}:Selection"},
        {"train.callbacks": [f"{PARTS}:count_rounds"]},
    ],
)
def test_imports_are_not_shared_where_the_command_itself_runs_users_code(settings):
    assert early_start.can_share(small_config(ON_STUBS))
    assert not early_start.can_share(small_config(ON_STUBS | settings))
