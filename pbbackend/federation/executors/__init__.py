"""Where client tasks run: on stubs, in this process, or on Ray. Each runs the same Runner, and gives the same bits."""

from collections.abc import Callable

from pbbackend.federation.executors._base import Executor, PoolSettings, Stopped, Version
from pbbackend.federation.executors._inline import InlineExecutor
from pbbackend.federation.executors._stubs import StubExecutor
from pbbackend.federation.executors.ray.executor import RayExecutor

__all__ = ["EXECUTORS", "Executor", "PoolSettings", "Stopped", "Version"]

EXECUTORS: dict[str, Callable[..., Executor]] = {"stubs": StubExecutor, "inline": InlineExecutor, "ray": RayExecutor}
