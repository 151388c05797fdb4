"""Where client tasks run: on stubs, in this process, or on Ray. Each runs the same Runner, and gives the same bits."""

from collections.abc import Callable

from pbbackend.federation.executors._base import Executor, Stopped, Version
from pbbackend.federation.executors._inline import Inline
from pbbackend.federation.executors._stubs import Stubs
from pbbackend.federation.executors.ray.executor import OnRay

__all__ = ["EXECUTORS", "Executor", "Stopped", "Version"]

EXECUTORS: dict[str, Callable[..., Executor]] = {"stubs": Stubs, "inline": Inline, "ray": OnRay}
