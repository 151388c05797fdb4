"""Runs pbbackend's start-up hook, leaves `sys.path` as it would be, and hands over to the next `sitecustomize`.

Any Python may import this file, so it keeps to what Python 2.7 can parse.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
_hook = __import__("pbbackend_hook") if sys.version_info >= (3, 11) else None
sys.modules.pop("pbbackend_hook", None)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
sys.path_importer_cache.pop(_folder, None)
if _hook is not None:
    _hook.run()

# If there is no other, `site` ignores the ImportError, as it would have.
_this_module = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to.
__import__("sitecustomize")
