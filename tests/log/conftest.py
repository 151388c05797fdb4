import pytest

import pbbackend as pb
from pbbackend.testing import Collector


@pytest.fixture
def isolated(box):
    """For tests that leave a dead hub, which any `pbbackend recover` on the same /dev/shm would take."""
    box.isolate()
    return box


@pytest.fixture
def sink():
    return Collector()


@pytest.fixture
def hub(sink):
    with pb.LogHub([sink]) as hub:
        yield hub


@pytest.fixture
def logged(hub, sink):
    """Returns the records that the hub has been sent so far."""

    def flushed():
        assert hub.flush()
        return sink.records

    return flushed


@pytest.fixture
def log():
    return pb.get_logger("app")
