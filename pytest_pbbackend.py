"""pytest's fixtures for pbbackend. It is outside the package, so that a run which uses none imports nothing more."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pbbackend.testing import CapturedLog

_REPORTED_RECORDS = 200


@pytest.fixture
def pb_log(request: pytest.FixtureRequest) -> Iterator["CapturedLog"]:
    """The log records of this process and of all that it starts. Reading them waits for those on their way."""
    from pbbackend.log.routing import text_line
    from pbbackend.testing import capture_logs

    with capture_logs() as captured:
        yield captured
    text = "".join(map(text_line, captured.records[-_REPORTED_RECORDS:]))
    request.node.add_report_section("teardown", "pb_log", text)


@pytest.fixture
def pb_no_leaks() -> Iterator[None]:
    """Fails if the test, or a process that it starts, leaves one of pbbackend's segments in /dev/shm."""
    from pbbackend.testing import no_leaked_segments

    with no_leaked_segments():
        yield
