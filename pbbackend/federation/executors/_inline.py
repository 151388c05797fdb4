"""The executor that runs clients in this process."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pbbackend._util import seeds
from pbbackend._util.raised import Raised
from pbbackend.config import Config
from pbbackend.errors import StubError
from pbbackend.federation.executors._base import Executor, Version, Wait, arenas_of
from pbbackend.ipc import Arena
from pbbackend.log import LogHub


class InlineExecutor(Executor):
    """Runs each call when its result is asked for, on the asking thread, where a debugger can follow it."""

    def __init__(
        self, config: Config, given: Mapping[str, Any], *, hub: LogHub, out: Path, should_stop: Callable[[], bool]
    ) -> None:
        import torch

        from pbbackend.training.runner import Runner

        super().__init__(should_stop)
        self._with_gradients = partial(torch.set_grad_enabled, True)  # As in a stub, even under the caller's no_grad.
        self._runner = Runner()
        self._runner.shares_process = True
        self._set_up = partial(
            self._runner.set_up, config, given, data=self.data, initial=self.initial, out=out, route=hub.route
        )

    def start(self) -> None:
        self._run(self._set_up)

    def send_lazy(self, sets: object, describe: Callable[[], object]) -> object:
        self._runner.lazy_sets = sets
        return None

    def _submit(
        self, method: str, args: list[Any], version: Version | None, slot: Arena | None, timeout_s: float | None
    ) -> Wait:
        return partial(self._run, partial(getattr(self._runner, method), *arenas_of(version, slot), *args))

    def _run(self, call: Callable[[], Any]) -> Any:
        self.check_stop()
        try:
            with seeds.preserved(), self._with_gradients(), self._runner.without_leftovers():
                return call()
        except (Exception, SystemExit) as error:
            raised = Raised.of(error)
            raise raised.as_error(StubError, str(raised)) from error
