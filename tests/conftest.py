import contextlib

import pytest

from support.logs import Box

collect_ignore = ["install"]  # They download packages, and have make targets of their own.


@pytest.fixture
def box(tmp_path):
    with contextlib.closing(Box(tmp_path)) as box:
        yield box


@pytest.fixture
def caplog(caplog, monkeypatch):
    """Without W&B's debug log, which goes only to its own files. pytest taps it if an earlier test imported W&B."""
    monkeypatch.setattr(caplog.handler, "filters", [lambda record: record.name.partition(".")[0] != "wandb"])
    return caplog
