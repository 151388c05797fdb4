"""Runs pbbackend's start-up hook, leaves `sys.path` as it would be, and hands over to the next `sitecustomize`.

Any Python may import this file, so it keeps to what Python 2.7 can parse.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
sys.path_importer_cache.pop(_folder, None)

# Two installations may each have put their hook on PYTHONPATH.
if sys.version_info >= (3, 11) and "pbbackend_startup" not in sys.modules:
    sys.modules["pbbackend_startup"] = _package = type(sys)("pbbackend_startup")
    _package.__path__ = [os.path.join(os.path.dirname(_folder), "startup")]
    __import__("pbbackend_startup._hook", fromlist=["run"]).run()

# If there is no other, `site` ignores the ImportError, as it would have.
_this_module = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to.
__import__("sitecustomize")
