"""A pytest plugin for an environment without torch. Every test is tried, and must pass or prove that it needs torch.

The proof is a failed `import torch` in test code, training or federation, or a failure of a test that needs_torch.txt
lists. A listed test that passes, a line there that matches no test, and any other skip are all failures.
"""

import importlib.util
import traceback
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
PACKAGE = TESTS.parent / "pbbackend"
LIST = TESTS / "install" / "needs_torch.txt"
PREFIXES = tuple(line for line in LIST.read_text().splitlines() if line and not line.startswith("#"))

_seen = set()


def pytest_configure():
    if importlib.util.find_spec("torch") is not None:
        raise pytest.UsageError("torch is installed")


def _asks_for_torch(error):
    """Not if the import came by way of a package that should do without it."""
    if error is None:
        return False
    if not (isinstance(error, ModuleNotFoundError) and error.name == "torch"):
        return _asks_for_torch(error.__cause__)  # pytest wraps what collection raises.
    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = {file.relative_to(PACKAGE).parts[0] for file in files if file.is_relative_to(PACKAGE)}
    return packages <= {"training", "federation"}


def _judge(report, call):
    _seen.add(report.nodeid)
    is_listed = report.nodeid.startswith(PREFIXES)
    if report.failed and (is_listed or _asks_for_torch(call.excinfo and call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "needs torch")
    elif report.skipped:
        report.outcome, report.longrepr = "failed", f"only the lack of torch may skip a test: {report.longrepr}"
    elif is_listed and report.when == "call":
        report.outcome, report.longrepr = "failed", f"it passes without torch: take it out of {LIST}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _judge(report, report.call)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(call):
    return _judge((yield), call)


def pytest_collection_finish(session):
    names = _seen | {item.nodeid for item in session.items}
    if unused := [prefix for prefix in PREFIXES if not any(name.startswith(prefix) for name in names)]:
        raise pytest.UsageError(f"{LIST} names tests that do not exist: {', '.join(unused)}")
