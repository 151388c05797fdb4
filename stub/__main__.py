"""Starts the fork server. It is run by its path, and imports the parent's own pbbackend whatever is on `sys.path`."""

import importlib.util
import json
import sys
from pathlib import Path


def _import_package(name: str, folder: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _main() -> None:
    launch = json.loads(sys.argv.pop())
    sys.path[:] = [*launch["sys_path"], *(entry for entry in sys.path if entry not in launch["sys_path"])]
    if not launch["is_fork"]:
        _import_package("pbbackend", Path(launch["package_folder"]))
    _import_package("pbbackend.stub", Path(__file__).parent)
    from pbbackend.pool.messages import Launch

    importlib.import_module("pbbackend.stub._fork_server").main(Launch(**launch))


if __name__ == "__main__":
    _main()
