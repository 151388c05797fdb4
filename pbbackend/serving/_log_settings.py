"""The log settings that clients can change."""

import os
from collections.abc import Mapping
from typing import Any

from pbbackend.serving._errors import RequestError, brief

_FIXED = "log_file", "log_format"


class LogSettings(dict[str, Any]):
    """Triton's switches for `pb_utils.Logger`. They go to a stub with each request."""

    def __init__(self, *, verbose: bool = False, file: str = "", format: str = "default") -> None:
        """`file` and `format` only describe the log."""
        super().__init__(log_file=os.fsencode(file).decode(errors="replace"), log_format=format)
        self.update(log_info=True, log_warning=True, log_error=True, log_verbose_level=int(verbose))

    def change(self, changes: Mapping[str, Any]) -> None:
        """Makes all of the changes, or raises RequestError and makes none."""
        for key, value in changes.items():
            if key not in self:
                raise RequestError(f"{brief(key)} is not a log setting: use {', '.join(self)}")
            if key in _FIXED:
                if value != self[key]:
                    raise RequestError(f"{key} cannot be changed by a request: the host decides where and how it logs")
            elif type(value) is not type(self[key]) or not 0 <= value < 1 << 32:
                wanted = "true or false" if isinstance(self[key], bool) else "a whole number from 0 up"
                raise RequestError(f"{key} is {brief(value)}, but must be {wanted}")
        self.update(changes)
