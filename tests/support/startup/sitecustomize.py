"""Keeps the garbage collector away from the large libraries, in each Python that has this folder on its path.

Left to itself, it takes a third of the time of a short program that imports torch, during the import and at exit. A
program that imports none of these libraries is not affected.

The modules that the variable HIDDEN_MODULES names cannot be imported, as if they were not installed.
"""

import gc
import os
import sys
from importlib.machinery import PathFinder

_LARGE = {
    "matplotlib.figure",
    "mlflow",
    "mlflow.cli",
    "mlflow.server",
    "mlflow.server.asgi",
    "mlflow.store.tracking.sqlalchemy_store",
    "ray",
    "ray.scripts.scripts",
    "torch",
    "torch._dynamo",
    "wandb",
}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in _LARGE else None
        if spec is None or spec.loader is None:
            return None
        loader = spec.loader

        def exec_module(module):
            del loader.exec_module
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                loader.exec_module(module)
            finally:
                if was_enabled:
                    gc.freeze()
                    gc.enable()

        loader.exec_module = exec_module
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
sys.modules.update(dict.fromkeys(os.environ.get("HIDDEN_MODULES", "").split()))
