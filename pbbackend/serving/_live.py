"""LiveModel, with which a host publishes a model's weights while it trains."""

import os
from collections.abc import Callable, Mapping

from torch import Tensor

from pbbackend.errors import BadType, RunError
from pbbackend.ipc import Arena
from pbbackend.serving._versions import Published
from pbbackend.training import Callback


class LiveModel(Callback):
    """The newest weights, in shared memory. Among a Federation's `callbacks`, it publishes every global version.

    Pass `newest()` to a stub with each call, and there to `load_version`. Any thread may use it, and none waits for
    another. A version is freed once it has been replaced and the last call that carries it has ended.
    """

    _newest: Published | None = None

    @property
    def version(self) -> int | None:
        """The newest version's number, or None before the first."""
        newest = self._newest
        return None if newest is None else newest.version

    def newest(self) -> object:
        """An argument for a pool's calls, which keeps its version alive. Raises RunError before the first version."""
        if self._newest is None:
            raise RunError("no version has been published yet: wait until `version` is not None, or call publish()")
        return self._newest

    def publish(self, state_dict: Mapping[str, Tensor], *, version: int) -> None:
        """Makes a copy of these weights the newest. For weights that come from elsewhere than a Federation."""
        if not isinstance(state_dict, Mapping):
            raise BadType(f"state_dict must be what a model's state_dict() returns, not {type(state_dict).__name__}")
        if not isinstance(version, int):
            raise BadType(f"version must be a whole number, not {version!r}")
        arena = Arena()
        arena.put(state_dict)
        self._newest = Published(version, os.urandom(16), arena)

    def on_version(self, version: int, state_dict: Callable[[], Mapping[str, Tensor]]) -> None:
        self.publish(state_dict(), version=version)
