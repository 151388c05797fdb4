import contextlib
import gc
import importlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from pytest_pbbackend import pb_log, pb_no_leaks  # noqa: F401  Also where the package is not installed anew.
from support import preloaded
from support.logs import Box

# Otherwise the idle threads of OpenMP and OpenBLAS spin for a while, on cores that other tests need.
os.environ.update(GOMP_SPINCOUNT="0", OPENBLAS_THREAD_TIMEOUT="4")

# A shell starts a background job with SIGINT ignored, and the tests' programs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

collect_ignore = ["install"]  # They download packages, and have make targets of their own.

# The folders whose files take longest. They start first, so that no process is left alone with one at the end.
_SLOW_FIRST = ["ray", "tracking", "benchmarks", "federation", "docs", "cli", "log", "exec", "released", "native"]
_SLOW_FIRST += ["pool", "serving", "report", "training"]

_STARTUP = Path(__file__).parent / "support" / "startup"
# The folders whose programs spend much of their time importing torch, Ray or a tracker.
_WITH_STARTUP = {"benchmarks", "cli", "data", "docs", "federation", "ray", "released", "report", "serving", "tracking"}
# The folders in which a run's stubs and MLflow's client are forked with their libraries already imported.
_WITH_PRELOADED_HELPERS = {"cli", "docs", "federation", "ray", "tracking", "training"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported by now stays, so the garbage collector need never look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        importlib.import_module("support.startup.sitecustomize")


def pytest_collection_modifyitems(items):
    places = {folder: place for place, folder in enumerate(_SLOW_FIRST)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


@pytest.fixture(scope="module", autouse=True)
def _startup(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name in _WITH_STARTUP:
            patch.setenv("PYTHONPATH", str(_STARTUP), prepend=os.pathsep if os.getenv("PYTHONPATH") else None)
        if request.path.parent.name in _WITH_PRELOADED_HELPERS:
            patch.setattr(subprocess, "Popen", preloaded.Popen)
        yield


@pytest.fixture(scope="session", autouse=True)
def _stop_servers():
    yield
    preloaded.stop_servers()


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
