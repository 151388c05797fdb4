"""The worker in a node's stubs: a Runner that takes and gives bytes, and finds users' files among the node's copies."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partialmethod
from pathlib import Path
from typing import Any

from pbbackend._util import user_code
from pbbackend.federation.executors.ray import wire
from pbbackend.ipc import Arena
from pbbackend.training.runner import Runner


class RemoteRunner:
    def initialize(self, args: Mapping[str, Any]) -> None:
        root = user_code.root = args["root"]
        sys.path[:0] = [root + entry for entry in args["import_path"]]
        with contextlib.suppress(OSError):
            os.chdir(root + args["working_folder"])
        self._runner = Runner()
        self._runner.initialize(wire.loads(args["recipe"]) | {"data": args["data"], "out": Path()})

    def warm_up(self) -> None:
        self._runner.warm_up()

    def _perform(self, method: Callable[..., object], arenas: Sequence[Arena], packed: bytes, out: Path) -> bytes:
        """`out` stands in for the run's folder during this call."""
        self._runner.out = out
        result = method(self._runner, *arenas, *wire.loads(packed))
        return wire.dumps(result.replace(user_code.root, "") if isinstance(result, str) else result)

    build = partialmethod(_perform, Runner.build)
    train = partialmethod(_perform, Runner.train)
    evaluate = partialmethod(_perform, Runner.evaluate)
