import contextlib

import pytest

from support.logs import Box

collect_ignore = ["install"]  # They download packages, and have make targets of their own.


@pytest.fixture
def box(tmp_path):
    with contextlib.closing(Box(tmp_path)) as box:
        yield box
