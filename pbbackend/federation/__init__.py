"""Federated learning on worker stubs."""

from typing import TYPE_CHECKING, Any

from pbbackend.config import Config
from pbbackend.federation._federation import Federation
from pbbackend.federation._result import Result

if TYPE_CHECKING:
    from pbbackend.federation._selection import Candidates, Selection
    from pbbackend.federation._strategy import Strategy, Update

__all__ = ["Candidates", "Config", "Federation", "Result", "Selection", "Strategy", "Update"]


def __getattr__(name: str) -> Any:
    # These need torch, which a run imports only after it has set the stubs importing it too.
    if name in ("Strategy", "Update"):
        from pbbackend.federation import _strategy

        return getattr(_strategy, name)
    if name in ("Candidates", "Selection"):
        from pbbackend.federation import _selection

        return getattr(_selection, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
