"""The worker in a node's stubs: a Runner that takes and gives bytes, and finds users' files among the node's copies."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partialmethod
from pathlib import Path
from typing import Any

from pbbackend._util import user_code
from pbbackend.federation.executors.ray import _messages
from pbbackend.ipc import Arena
from pbbackend.training.runner import Runner


class RemoteRunner:
    def initialize(self, args: Mapping[str, Any]) -> None:
        root = user_code.root = args["root"]
        sys.path[:0] = [root + entry for entry in args["import_path"]]
        with contextlib.suppress(OSError):
            os.chdir(root + args["working_folder"])
        self._runner = Runner()
        of_node = {"data": args["data"], "initial": args["initial"], "out": Path()}
        self._runner.initialize(_messages.loads(args["runner_args"]) | of_node)

    def warm_up(self) -> None:
        self._runner.warm_up()

    def _call(self, method: Callable[..., object], arenas: Sequence[Arena], packed: bytes, out: Path) -> bytes:
        """`out` stands in for the run's folder during this call."""
        self._runner.out = out
        result = method(self._runner, *arenas, *_messages.loads(packed))
        return _messages.dumps(_with_user_paths(result))

    build = partialmethod(_call, Runner.build)
    train = train_and_sum = partialmethod(_call, Runner.train)
    evaluate = partialmethod(_call, Runner.evaluate)
    ask_to_evaluate = partialmethod(_call, Runner.ask_to_evaluate)


def _with_user_paths(value: object) -> object:
    """Turns the paths of the node's copies back into the user's own, in a text or in the texts of a list or tuple."""

    def fixed(item: object) -> object:
        if isinstance(item, list) and item and isinstance(item[0], str):  # A task that failed.
            return list(map(fixed, item))
        return item.replace(user_code.root, "") if isinstance(item, str) else item

    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(fixed, value))
    return fixed(value)
