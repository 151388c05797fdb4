"""A name with an underscore is for its own package and those below it. import-linter holds modules to the same rule.

The check reads no types. So a private attribute may be used on another object only if its name is defined in reach,
and in no package that the code imports from.
"""

import ast
import re
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Documented, despite the underscore.
PUBLIC = {"_asdict", "_fields", "_make", "_replace", "_exit", "_getframe", "_current_frames", "_xoptions", "_thread"}
PUBLIC |= {"_foreach_add_", "_foreach_copy_", "_foreach_div_"}
# Other libraries' private names that have no public counterpart. A comment at each use says why it is needed.
ALLOWED = {
    "pbbackend.log.startup._child": {"_socket"},
    "pbbackend.training._snapshot": {"_backward_hooks", "_post_accumulate_grad_hooks"},
    "pbbackend.training._spectral_norm": {"_forward_pre_hooks"},
    "pbbackend.stub._exit_functions": {"_run_exitfuncs"},
}


def is_private(name):
    return re.match("_[^_]", name) is not None


def is_within(package, outer):
    return f"{package}.".startswith(f"{outer}.")


class Module:
    def __init__(self, name, text):
        self.name = name.removesuffix(".__init__")
        self.package = name.rpartition(".")[0]
        self.tree = ast.parse(text)
        self.nodes = list(ast.walk(self.tree))
        self.classes = [node for node in self.nodes if isinstance(node, ast.ClassDef)]

    def imports(self):
        """Each as a dotted name, with the name that is imported at its end."""
        for node in self.nodes:
            if isinstance(node, ast.Import):
                yield from ((node, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = [self.package.rsplit(".", node.level - 1)[0]] if node.level else []
                yield from ((node, ".".join(filter(None, [*start, node.module, alias.name]))) for alias in node.names)


def is_own(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def defined_in(kind):
    """The private functions and attributes of a class or a module."""
    found = {node.attr for node in ast.walk(kind) if isinstance(node, ast.Attribute) and is_own(node)}
    for node in kind.body:
        targets = [getattr(node, "target", None), *getattr(node, "targets", [])]
        found |= {getattr(node, "name", ""), *(getattr(target, "id", "") for target in targets)}
    return set(filter(is_private, found))


def crossings(sources):
    modules = [Module(name, text) for name, text in sources.items()]
    packages = {module.package for module in modules}
    owners, classes = defaultdict(set), defaultdict(list)
    for module in modules:
        for name in defined_in(module.tree):
            owners[name].add(module.package)
        for kind in module.classes:
            classes[kind.name].append((module, kind))
            for name in defined_in(kind):
                owners[name].add(module.package)
    for module in modules:
        imported = set()
        for node, dotted in module.imports():
            parts = dotted.split(".")
            prefixes = [".".join(parts[:end]) for end in range(len(parts) + 1)]
            imported |= {prefix for prefix in prefixes if prefix in packages and prefix.count(".")}
            for place, part in enumerate(parts):
                owner = max((prefix for prefix in prefixes[: place + 1] if prefix in packages), key=len, default=None)
                is_excepted = owner is None and part in PUBLIC | ALLOWED.get(module.name, set())
                if is_private(part) and not is_excepted and not (owner and is_within(module.package, owner)):
                    yield f"{module.name}:{node.lineno} imports {dotted}"
        foreign = {package for package in imported if not is_within(module.package, package)}
        yield from _attribute_crossings(module, owners, foreign)
        yield from _inherited_crossings(module, classes)


def _attribute_crossings(module, owners, foreign):
    for node in module.nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr) and not is_own(node):
            is_in_reach = any(is_within(module.package, owner) for owner in owners[node.attr])
            is_excepted = node.attr in PUBLIC | ALLOWED.get(module.name, set())
            if not is_excepted and (not is_in_reach or owners[node.attr] & foreign):
                yield f"{module.name}:{node.lineno} uses {ast.unparse(node)}"


def _inherited_crossings(module, classes):
    def ancestors(home, kind):
        for base in kind.bases:
            name = ast.unparse(base).rpartition(".")[2]
            candidates = [each for each in classes[name] if each[1] is not kind]
            nearest = [each for each in candidates if each[0].package == home.package] or candidates
            for found in nearest[:1]:
                yield found
                yield from ancestors(*found)

    for kind in module.classes:
        for home, base in ancestors(module, kind):
            if not is_within(module.package, home.package):
                for name in sorted(defined_in(kind) & defined_in(base)):
                    yield f"{module.name}:{kind.lineno} {kind.name} shares {name} with {base.name}"


def sources_in(folder, prefix=""):
    paths = (ROOT / folder).rglob("*.py")
    return {prefix + ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def product():
    return sources_in("pbbackend") | sources_in("stub", "pbbackend.")


def test_no_code_crosses_a_wall(product):
    assert list(crossings(product | sources_in("benchmarks") | sources_in("examples"))) == []


def test_import_linter_has_a_wall_for_every_package_that_has_private_modules(product):
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    walled = {package for each in contracts if each["type"] == "protected" for package in each["allowed_importers"]}
    with_private = {name.rpartition(".")[0] for name in product if is_private(name.rpartition(".")[2])}
    assert with_private - walled == {"pbbackend.stub"}  # Nothing imports it, and it is not in pbbackend's folder.


LOWER = {
    "top.low.__init__": "",
    "top.low._inner": "",
    "top.low.seam": "class Hub:\n def _step(self): self._route = 1",
}


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("from top.low._inner import x", "imports top.low._inner.x"),
        ("from top.low import _inner", "imports top.low._inner"),
        ("from ..low.seam import _x", "imports top.low.seam._x"),
        ("import library._private", "imports library._private"),
        ("hub._step()", "uses hub._step"),
        ("library._global = 1", "uses library._global"),
        ("import top.low.seam\nclass A:\n def f(self, hub): self._route = hub._route", "uses hub._route"),
        ("class Mine(Hub):\n def _step(self): ...", "Mine shares _step with Hub"),
    ],
)
def test_each_kind_of_crossing_is_found(code, found):
    assert [each.partition(" ")[2] for each in crossings(LOWER | {"top.high.user": code})] == [found]


def test_a_package_and_those_below_it_may_use_its_private_names():
    code = "from top.low._inner import x\nclass Mine(Hub):\n def f(self, hub): hub._step(self._route)"
    assert list(crossings(LOWER | {"top.low.other": code, "top.low.below.user": code})) == []
