"""Files that change while a pool is open."""

import os
import signal

import pytest

import pbbackend as pb
from support.pools import parent_of

WORKER = """
import importlib, os, neighbour, early
class Worker:
    def versions(self):
        import lazy
        return [{!r}, neighbour.version, early.version, lazy.version]
    def reload(self):
        return importlib.reload(neighbour).version
    def pid(self):
        return os.getpid()
"""


def write_all(rig, version):
    rig.create("edited.py", WORKER.format(version))
    for name in "neighbour", "early", "lazy":
        rig.create(f"{name}.py", f"version = {version!r}")


def test_replacements_run_the_version_that_the_pool_began_with_until_it_is_started_again(rig):
    write_all(rig, "old")
    pool = rig.start(worker=f"{rig.folder}/edited.py:Worker", preload=["early"], env={"PYTHONPATH": str(rig.folder)})
    assert pool.call("versions") == ["old"] * 4
    write_all(rig, "newer")
    for victim in int, parent_of:
        pid = pool.call("pid")
        stub = rig.watch([pid])
        os.kill(victim(pid), signal.SIGKILL)
        assert stub.end_within()
        assert pool.call("versions") == ["old"] * 4
    assert any(message.startswith(f"{rig.folder}/neighbour.py has changed") for message in rig.messages())
    assert pool.call("reload") == "newer"
    pool.close()
    assert pool.start().call("versions") == ["newer"] * 4


def test_installed_library_that_has_changed_is_refused_by_name(rig):
    (rig.folder / "site-packages").mkdir()
    rig.create("site-packages/library.py", "version = 1")
    pool = rig.start(env={"PYTHONPATH": str(rig.folder / "site-packages")})
    assert pool.call("evaluate", "__import__('library').version") == 1
    rig.create("site-packages/library.py", "version = 2")
    with pytest.raises(pb.StubDied):
        pool.call("end", "exit")
    with pytest.raises(pb.StubError, match=r"library\.py has changed since another stub imported it"):
        pool.call("evaluate", "__import__('library').version")
