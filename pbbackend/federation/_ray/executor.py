"""The executor for Ray, in the parent.

The parent does not load Ray. A Ray driver takes over its process's signal handlers, cannot be hurried while it
connects, and ends the process when it loses the cluster. So the driver is a stub, which can be killed and whose death
is an error like any other.
"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pbbackend import _portable
from pbbackend._extras import require_installed
from pbbackend.config import Config
from pbbackend.errors import Error, RunError, StubDied, StubError, StubTimeout
from pbbackend.federation._executors import POLL_S, Executor, PoolPlan, Version, Wait, recipe_of
from pbbackend.federation._ray import files, wire
from pbbackend.ipc import Arena
from pbbackend.log import LogHub
from pbbackend.pool._managed import ManagedPool

_JOINING_S = 10.0  # For Ray's own handshake, once the address has answered.
_LOCAL_START_S = 120.0
_CLOSING_S = 6.0
_LONGEST_TEMPORARY_PATH = 20  # Ray keeps sockets deep inside its folder, and their paths are limited to 107 bytes.


class OnRay(Executor):
    """Connects at once, so that the nodes start their stubs while the parent reads the data."""

    def __init__(
        self, config: Config, given: Mapping[str, Any], *, hub: LogHub, out: Path, should_stop: Callable[[], bool]
    ) -> None:
        require_installed("ray", extra="ray")
        runtime, recipe = config.runtime, recipe_of(config, given)
        bundle = files.collect(_code_of(config, recipe["given"]), runtime.files)
        super().__init__(should_stop)
        self._address = runtime.address
        self._retries = config.clients.retries
        self._tickets = itertools.count()
        self._folder = None if runtime.address else _make_folder()
        args = {
            "settings": wire.Settings.of(config, out=out, local_folder=self._folder),
            "setup": wire.dumps([PoolPlan.of(config, given), wire.dumps(recipe), bundle]),
        }
        self._driver = ManagedPool(
            "pbbackend.federation._ray.driver:Driver", stubs=1, hub=hub, args=args, preload=(), max_restarts=0
        ).launch()
        self._driver.hush()
        self._limit_s = runtime.wait_s + _JOINING_S if runtime.address else _LOCAL_START_S
        self._connected = self._driver.begin("connect", timeout_s=self._limit_s)

    def start(self) -> None:
        with self._as_run_error():
            self._wait(self._connected)

    def build(self) -> Wait:
        def once_connected() -> Any:
            for _ in range(self._retries):
                with suppress(StubDied):
                    return Executor.build(self)()
            return Executor.build(self)()

        self._driver.begin("share", [self.data])
        return once_connected

    def _submit(
        self, method: str, args: list[Any], version: Version | None, slot: Arena | None, timeout_s: float | None
    ) -> Wait:
        ticket = next(self._tickets)
        # Never `run`: a KeyboardInterrupt in a blocking call costs the stub, and then nobody stops the nodes.
        self._driver.begin("submit", [ticket, method, wire.dumps(args), version, slot, timeout_s])
        return partial(self._result, ticket)

    def _result(self, ticket: int) -> Any:
        outcome = None
        while outcome is None:
            self.check_stop()
            with self._as_run_error():
                stubs, outcome = self._wait(self._driver.begin("result", [ticket, POLL_S]))
        self.workers = max(stubs, 1)
        packed, failure = outcome
        if failure is not None:
            raise wire.Failure(*failure).as_error()
        return wire.loads(packed)

    @contextmanager
    def _as_run_error(self) -> Iterator[None]:
        """What befalls the driver must not pass for a client's failure, which would be tried again."""
        cluster = f"Ray at {self._address}" if self._address else "the run's own Ray"
        try:
            yield
        except StubTimeout:
            raise RunError(f"{cluster} did not let the run join within {self._limit_s:g} s") from None
        except StubDied as error:
            raise RunError(f"the connection to {cluster} is lost: {error}") from None
        except StubError as error:
            cause = (
                error.text
                if error.type_name == "RunError"
                else f"{cluster} cannot be used: {error.type_name}: {error.text}"
            )
            raise RunError(cause) from error

    def close(self, *, at_once: bool) -> None:
        try:
            if self._connected.done() and self._connected.exception() is None:
                with suppress(Error):
                    self._driver.call("close", timeout_s=_CLOSING_S)
        finally:
            self._driver.abort()  # Which also ends every process of the run's own Ray.
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)
            super().close(at_once=at_once)


def _make_folder() -> str:
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_PATH
    return tempfile.mkdtemp(prefix="pbray-", dir=None if is_short else "/tmp")


def _code_of(config: Config, described: Mapping[str, list[Any]]) -> Iterator[str]:
    """The files and modules that clients run."""
    named = config.model.name, config.clients.class_, config.train.loss, config.train.optimizer
    for target in *named, *config.clients.callbacks:
        if target and ":" in target:
            yield target.rpartition(":")[0]
    for description in described.values():
        for module, file in _portable.sources(description):
            yield module
            if file is not None:
                yield file
