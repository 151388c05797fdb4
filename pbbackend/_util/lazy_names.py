"""Names of a package that are imported when they are first used, so that a process which only logs starts quickly."""

import sys
from collections.abc import Callable, Iterable, Mapping


def lazy_names(
    package: str, names_by_module: Mapping[str, Iterable[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. Hide them from type checkers, which would then accept any name.

    The keys are the package's own modules, and those without an underscore are lazy names too.
    """
    modules = {name: module for module, names in names_by_module.items() for name in names}
    modules |= {module: module for module in names_by_module if not module.startswith("_")}
    namespace = vars(sys.modules[package])

    def get(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = __import__(f"{package}.{modules[name]}", fromlist=["__name__"])
        namespace[name] = module if name == modules[name] else getattr(module, name)
        return namespace[name]

    return get, lambda: sorted({*namespace, *modules})
