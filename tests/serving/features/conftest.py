"""These tests can be pointed at Triton too: see docs/development.md."""

import contextlib

import pytest

from support.serving import either_server
from support.serving_features import write_features
from support.serving_scripts import Scripts


@pytest.fixture(scope="session")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    write_features(folder / "models")
    with either_server(folder, folder / "models") as host, contextlib.closing(Scripts(host, folder)) as scripts:
        yield scripts


@pytest.fixture
def stream(scripts):
    with scripts.stream() as stream:
        yield stream
