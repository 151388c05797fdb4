"""Closing a ModelServer while it starts, and while Python exits."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pbbackend as pb
from pbbackend.serving import ModelServer
from support.logs import until
from support.serving import write_model

CONFIG = """
    input { name: "x" data_type: TYPE_FP32 dims: [2] }
    output { name: "y" data_type: TYPE_FP32 dims: [2] }
"""


def repository_with(tmp_path, *, initialize="pass", finalize="pass"):
    source = f"""
        class TritonPythonModel:
            def initialize(self, args):
                {initialize}
            def execute(self, requests):
                return []
            def finalize(self):
                {finalize}
    """
    write_model(tmp_path / "models", "m", CONFIG, source)
    return tmp_path / "models"


@pytest.fixture
def hanging(tmp_path):
    """A server whose model never finishes initializing, and a function that waits for its stub's pid."""
    path = tmp_path / "pid"
    initialize = f"pathlib.Path({str(path)!r}).write_text(str(os.getpid())); time.sleep(600)"
    server = ModelServer(repository_with(tmp_path, initialize=initialize))
    yield server, lambda: int(until(lambda: path.exists() and path.read_text()))
    server.close(timeout_s=0)


def test_close_ends_a_start_that_hangs(hanging):
    server, stub_pid = hanging
    with ThreadPoolExecutor(1) as threads:
        starting = threads.submit(server.start)
        pid = stub_pid()
        server.close(timeout_s=0.1)
        assert isinstance(starting.exception(), pb.PoolClosed)
    assert not os.path.exists(f"/proc/{pid}")


def test_a_lifespan_that_is_cancelled_while_starting_leaves_no_stub(hanging):
    server, stub_pid = hanging

    async def host():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "lifespan.startup"})
        lifespan = asyncio.create_task(server({"type": "lifespan"}, messages.get, asyncio.Queue().put))
        pid = await asyncio.to_thread(stub_pid)
        lifespan.cancel()
        await asyncio.wait([lifespan])
        return pid

    assert not os.path.exists(f"/proc/{asyncio.run(host())}")


def test_close_works_from_atexit_and_leaves_the_parents_server_alone_in_a_forked_child(tmp_path):
    repository = repository_with(tmp_path, finalize="pathlib.Path('finalized').touch()")
    source = "import atexit, sys, pbbackend.serving as s; atexit.register(s.ModelServer(sys.argv[1]).start().close)"
    source += "; import os; os.fork() or sys.exit(); assert os.wait()[1] == 0 and not os.path.exists('finalized')"
    done = subprocess.run([sys.executable, "-c", source, repository], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0
    assert "Traceback" not in done.stderr
    assert (tmp_path / "finalized").exists()
