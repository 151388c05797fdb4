"""Finds the hub whose files a new hub may share: that of the process which this one was started to replace."""

import contextlib
import hashlib
import os
import sys

from pbbackend.log import _control

_imported_in = os.getpid()


def program() -> str:
    """The same for processes with the same command line. It is a digest, since that may hold a password."""
    return hashlib.blake2b(ascii(sys.argv).encode(), digest_size=16).hexdigest()


def predecessor(paths: set[str]) -> _control.Control | None:
    """The parent's live hub on any of these files, if the parent has run its own command again, as gunicorn does."""
    process = sys.modules.get("multiprocessing.process")
    is_worker = _imported_in != os.getpid() or (process is not None and process.parent_process() is not None)
    if is_worker or not paths:
        return None
    for control in _control.readable_hubs():
        manifest = control.manifest
        is_parents = manifest.pid == os.getppid() and manifest.program == program()
        with contextlib.closing(control.claim):
            if is_parents and any(file.path in paths for file in manifest.files) and control.has_owner():
                return control
    return None
