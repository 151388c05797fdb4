import contextlib
import gc
from pathlib import Path

import pytest

from pbbackend.ipc import shm
from support.ipc import Child


@pytest.fixture(autouse=True)
def _nothing_left_in_shared_memory(monkeypatch):
    made, create = [], shm._create_empty

    def noting(name):
        made.append(Path(shm.path(name)))
        return create(name)

    monkeypatch.setattr(shm, "_create_empty", noting)
    yield
    if any(path.exists() for path in made):
        gc.collect()
    assert [path for path in made if path.exists()] == []


@contextlib.contextmanager
def children(method):
    with contextlib.ExitStack() as stack:
        yield lambda function, *args: stack.enter_context(contextlib.closing(Child(method, function, *args)))


@pytest.fixture(params=["fork", "spawn"])
def start(request):
    """Starts a child, in each of the two ways. Whatever still runs after the test is killed."""
    with children(request.param) as starter:
        yield starter


@pytest.fixture
def fork():
    with children("fork") as starter:
        yield starter
