import contextlib

import pytest

from support.ipc import Child


@pytest.fixture(autouse=True)
def _nothing_left_in_shared_memory(pb_no_leaks):
    pass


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
