"""The layers of the C core, read from its #include lines. A module is x.c together with x.h."""

import graphlib
import re
from pathlib import Path

CORE = Path(__file__).parents[2] / "pbbackend" / "_core"


def module_of(path):
    return path.relative_to(CORE).with_suffix("").as_posix()


def dependencies():
    found = {}
    for path in CORE.rglob("*.[ch]"):
        included = set(re.findall(r'^#\s*include "(.+)\.h"', path.read_text(), re.MULTILINE))
        found.setdefault(module_of(path), set()).update(included - {module_of(path)})
    assert found["log/hub_layout"] == {"ipc/lock", "ipc/ring"}
    assert set().union(*found.values()) <= found.keys(), "includes are written from the root of the core"
    return found


def test_ipc_includes_only_ipc():
    used = {each for module, included in dependencies().items() if module.startswith("ipc/") for each in included}
    assert {each.partition("/")[0] for each in used} == {"ipc"}


def test_no_modules_include_each_other():
    graphlib.TopologicalSorter(dependencies()).prepare()  # Raises CycleError, which names the modules.


def test_a_function_is_declared_only_by_its_own_module():
    """Otherwise a call could go where no #include does."""
    defined, declared = set(), set()
    for path in CORE.rglob("*.[ch]"):
        for name, end in re.findall(
            r"^(?!static)\w[\w *]*\b(pb_\w+)\([^;{]*\)\s*([;{])", path.read_text(), re.MULTILINE
        ):
            (declared if end == ";" else defined).add((module_of(path), name))
    assert ("ipc/ring", "pb_ring_seal") in defined
    assert declared == defined
