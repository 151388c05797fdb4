"""Which of a user's files go to the nodes."""

import functools
import inspect
import json
import os
import sys
from pathlib import Path

import pytest
import torch

from pbbackend._util import portable
from pbbackend.errors import ConfigError
from pbbackend.federation.executors.ray import _files
from support import federation_parts


@pytest.fixture
def write(tmp_path):
    def write(sources):
        for name, text in sources.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def names(bundle, folder):
    return sorted(str(Path(path).relative_to(folder)) for path in bundle.contents)


def test_imports_are_followed_and_nothing_else_is_taken_or_run(write, tmp_path):
    needed = {
        "model.py": "import json, torch, pbbackend, no_such_module\nimport a_pack.inner\ndef late():\n import a_late",
        "a_late.py": "from a_space import one\nraise SystemExit",
        "a_space/one.py": "from . import two\nimport model",
        "a_space/two.py": "this is not Python (",
        "a_pack/__init__.py": "from .deep.leaf import thing",
        "a_pack/inner.py": "from ........................ import nothing\nfrom a_pack.blocks import B\nimport a_top",
        "a_pack/blocks.py": "",
        "a_top.py": "",
        "a_pack/deep/leaf.py": "from ..beside import *",
        "a_pack/beside.py": "",
    }
    write(needed | {"unused.py": "", "a_pack/unused.py": "", ".env": "SECRET=1"})
    bundle = _files.collect([str(tmp_path / "model.py")], [])
    assert names(bundle, tmp_path) == sorted(needed)
    assert "a_pack" not in sys.modules


def test_a_module_on_the_path_brings_its_packages_and_its_place_on_the_path(write, tmp_path, monkeypatch):
    write({"src/b_pack/__init__.py": "", "src/b_pack/nets.py": "import b_other", "lib/b_other.py": ""})
    for folder in "src", "lib":
        monkeypatch.syspath_prepend(tmp_path / folder)
    bundle = _files.collect(["b_pack.nets"], [])
    assert names(bundle, tmp_path) == ["lib/b_other.py", "src/b_pack/__init__.py", "src/b_pack/nets.py"]
    assert bundle.import_path == [str(tmp_path / "lib"), str(tmp_path / "src")]


def test_a_relative_import_is_followed_whatever_came_before_it(write, tmp_path):
    needed = {
        "v1.0/model.py": "try:\n from . import missing\nexcept ImportError:\n import types, c_pack",
        "v1.0/c_pack/__init__.py": "import types\nfrom .types import Kind\nfrom . import last",
        "v1.0/c_pack/types.py": "",
        "v1.0/c_pack/last.py": "",
    }
    write(needed)
    assert names(_files.collect([str(tmp_path / "v1.0/model.py")], []), tmp_path) == sorted(needed)


def test_a_chain_of_imports_may_be_longer_than_the_recursion_limit(write, tmp_path):
    length = sys.getrecursionlimit()
    write({f"d_{number}.py": f"import d_{number + 1}" for number in range(length)})
    assert len(_files.collect([str(tmp_path / "d_0.py")], []).contents) == length


def test_a_listed_module_brings_its_place_on_the_path(write, tmp_path, monkeypatch):
    write({"plugins/e_computed.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "plugins")
    assert _files.collect([], [str(tmp_path / "plugins/e_computed.py")]).import_path == [str(tmp_path / "plugins")]


def test_libraries_are_left_to_the_node():
    assert (
        _files.collect(["torch.nn", torch.nn.__file__, "json", json.__file__, "pbbackend.training"], []).contents == {}
    )


def test_code_is_found_wherever_it_is_in_what_was_passed():
    passed = [
        {"key": functools.partial(federation_parts.Wide, parameters=torch.ones(1))},
        json.JSONDecoder,
        os,
        pytest.approx,
    ]
    found = set(portable.describe(passed).sources)
    assert found == {
        ("support.federation_parts", federation_parts.__file__),
        (pytest.approx.__module__, inspect.getfile(pytest.approx)),
    }


def test_listed_folders_go_whole_up_to_a_limit(write, tmp_path):
    write({"assets/a.txt": "a", "assets/more/b.txt": "b", "assets/__pycache__/c.pyc": ""})
    assert names(_files.collect([], [str(tmp_path / "assets")]), tmp_path) == ["assets/a.txt", "assets/more/b.txt"]
    with (tmp_path / "assets/huge.bin").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ConfigError, match=r"at most 268,435,456 .* The largest is .*huge\.bin"):
        _files.collect([], [str(tmp_path / "assets")])


def test_a_node_uses_the_files_in_place_only_if_they_are_the_same(write, tmp_path):
    write({"model.py": "new = 1"})
    bundle = _files.collect([str(tmp_path / "model.py")], [])
    assert _files.install(bundle, tmp_path / "copies") == ""
    write({"model.py": "old = 1"})
    root = _files.install(bundle, tmp_path / "copies")
    assert Path(f"{root}{tmp_path}/model.py").read_text() == "new = 1"
    assert (tmp_path / "model.py").read_text() == "old = 1"
