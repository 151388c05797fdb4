import contextlib

import pytest

from support.pools import STREAM_WORKER, Rig


@pytest.fixture
def rig(tmp_path):
    with contextlib.closing(Rig(tmp_path)) as rig:
        yield rig


@pytest.fixture
def pool(rig):
    return rig.start()


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with contextlib.closing(Rig(tmp_path_factory.mktemp("pool"))) as rig:
        yield rig


@pytest.fixture(scope="module", params=[1, 8], ids=["one at a time", "concurrent"])
def streaming(shared_rig, request):
    """One stub, which a module's tests share."""
    with shared_rig.make(worker=STREAM_WORKER, concurrency=request.param, max_restarts=100) as pool:
        yield pool
