"""Shared memory between processes, made to survive the death of any of them."""

from typing import TYPE_CHECKING

from pbbackend._util.lazy_names import lazy_names
from pbbackend.errors import IpcError, IpcTimeout, PeerGone

if TYPE_CHECKING:
    from pbbackend.ipc._arena import Arena
    from pbbackend.ipc._ring import Ring
    from pbbackend.ipc._segment import Segment
    from pbbackend.ipc._sync import Condition, Lock
else:
    __getattr__, __dir__ = lazy_names(
        __name__, {"_arena": ["Arena"], "_ring": ["Ring"], "_segment": ["Segment"], "_sync": ["Condition", "Lock"]}
    )

__all__ = ["Arena", "Condition", "IpcError", "IpcTimeout", "Lock", "PeerGone", "Ring", "Segment"]
