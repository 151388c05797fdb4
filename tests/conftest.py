import contextlib
import time

import pytest

from pytest_pbbackend import pb_log, pb_no_leaks  # noqa: F401  Also where the package is not installed anew.
from support.logs import Box

collect_ignore = ["install"]  # They download packages, and have make targets of their own.

# The folders whose files take longest. They start first, so that no process is left alone with one at the end.
_SLOW_FIRST = ["ray", "tracking", "benchmarks", "federation", "cli", "log", "released", "native", "pool", "serving"]


def pytest_collection_modifyitems(items):
    places = {folder: place for place, folder in enumerate(_SLOW_FIRST)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


@pytest.fixture
def box(tmp_path):
    with contextlib.closing(Box(tmp_path)) as box:
        yield box


@pytest.fixture
def caplog(caplog, monkeypatch):
    """Without W&B's debug log, which goes only to its own files. pytest taps it if an earlier test imported W&B."""
    monkeypatch.setattr(caplog.handler, "filters", [lambda record: record.name.partition(".")[0] != "wandb"])
    return caplog


@pytest.fixture
def set_time_zone():
    """Sets this process's time zone, and that of its children, until the test ends."""
    with pytest.MonkeyPatch.context() as patch:
        yield lambda name: (patch.setenv("TZ", name), time.tzset())
    time.tzset()
