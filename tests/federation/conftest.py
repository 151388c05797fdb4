from functools import partial

import pytest

from support.federation import Runs


@pytest.fixture
def run(tmp_path):
    return Runs(tmp_path)


@pytest.fixture
def solve(run):
    from support import least_squares

    return partial(least_squares.solve, run)
