"""The executor for Ray, in the parent.

The parent does not load Ray. A Ray driver takes over its process's signal handlers, cannot be interrupted while it
connects, and ends the process when it loses the cluster. So the driver is a stub, which can be killed and whose death
is an error like any other.
"""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pbbackend._util import portable
from pbbackend._util.extras import require_installed
from pbbackend.config import Config
from pbbackend.errors import Error, RunError, StubDied, StubError, StubTimeout
from pbbackend.federation.executors._base import POLL_S, Executor, PoolSettings, Version, Wait, runner_args
from pbbackend.federation.executors.ray import _files, _messages
from pbbackend.ipc import Arena
from pbbackend.log import LogHub
from pbbackend.pool.managed import ManagedPool

_HANDSHAKE_S = 10.0  # For Ray's own handshake, once the address has answered.
_LOCAL_START_S = 120.0
_CLOSE_TIMEOUT_S = 6.0
_BATCH_WAIT_S = 0.005  # While results are at hand, new calls wait this long to be sent together.
_MAX_CALLS_PER_MESSAGE = 64  # Each has two arenas, and one message carries only so many descriptors.
_LONGEST_TEMPORARY_PATH = 20  # Ray keeps sockets deep inside its folder, and their paths are limited to 107 bytes.
_JOIN_ADVICE = ": check that it is Ray's head, and that this machine is a node (`ray start --address=... --num-cpus=0`)"


class RayExecutor(Executor):
    """Connects at once, so that the nodes start their stubs while the parent reads the data."""

    calls_per_worker = _messages.MAX_TASKS_PER_STUB
    tasks_per_sum = 1 << 14

    def __init__(
        self, config: Config, given: Mapping[str, Any], *, hub: LogHub, out: Path, should_stop: Callable[[], bool]
    ) -> None:
        require_installed("ray", extra="ray")
        runtime, for_runner = config.runtime, runner_args(config, given)
        code = *_code_of(config, for_runner["given"]), *given.get("data_code", ()), *given.get("strategy_code", ())
        bundle = _files.collect(code, runtime.files)
        super().__init__(should_stop)
        self._address = runtime.address
        self._retries = config.clients.retries
        self._unsent: list[list[Any]] = []
        self._sent_at = 0.0
        self._outcomes: dict[int, Any] = {}
        self._call_ids = itertools.count()
        self._folder = None if runtime.address else _make_folder()
        args = {
            "settings": _messages.Settings.of(config, out=out, local_folder=self._folder),
            "setup": _messages.dumps([PoolSettings.of(config, given), _messages.dumps(for_runner), bundle]),
        }
        self._driver = ManagedPool(
            "pbbackend.federation.executors.ray._driver:Driver", stubs=1, hub=hub, args=args, preload=(), max_restarts=0
        ).launch()
        self._driver.mute_deaths()
        self._limit_s = runtime.wait_s + _HANDSHAKE_S if runtime.address else _LOCAL_START_S
        self._connected = self._driver.begin("connect", timeout_s=self._limit_s)

    def start(self) -> None:
        with self._as_run_error():
            self._wait(self._connected)

    def build(self) -> Wait:
        def build_with_retries() -> Any:
            for _ in range(self._retries):
                with suppress(StubDied):
                    return Executor.build(self)()
            return Executor.build(self)()

        self._driver.begin("share", [self.data])
        return build_with_retries

    def share_initial(self) -> None:
        with self._as_run_error():
            self._wait(self._driver.begin("share_initial", [self.initial]))

    def train(
        self, assignment: object, version: Version, slot: Arena, *, timeout_s: float | None, is_summed: bool
    ) -> Wait:
        return self._submit(_messages.SUM if is_summed else "train", [assignment], version, slot, timeout_s)

    def _submit(
        self, method: str, args: list[Any], version: Version | None, slot: Arena | None, timeout_s: float | None
    ) -> Wait:
        """Queues the call. The queued calls go to the driver together, when a result is next waited for."""
        call_id = next(self._call_ids)
        self._unsent.append([call_id, method, _messages.dumps(args), version, slot, timeout_s])
        return partial(self._result, call_id)

    def _result(self, call_id: int) -> Any:
        if call_id in self._outcomes and self._unsent and time.monotonic() > self._sent_at + _BATCH_WAIT_S:
            self._exchange(None)
        while call_id not in self._outcomes:
            self._exchange(call_id)
        packed, failure = self._outcomes.pop(call_id)
        if failure is not None:
            raise _messages.Failure(*failure).as_error()
        return _messages.loads(packed)

    def _exchange(self, wanted: int | None) -> None:
        self.check_stop()
        calls, self._unsent = self._unsent[:_MAX_CALLS_PER_MESSAGE], self._unsent[_MAX_CALLS_PER_MESSAGE:]
        # Not `run`: a KeyboardInterrupt in a blocking call kills the driver, which then cannot stop the nodes.
        exchange = self._driver.begin("exchange", [calls, None if self._unsent else wanted, POLL_S])
        with self._as_run_error():
            stubs, outcomes = self._wait(exchange)
        self.workers, self._sent_at = max(stubs, 1), time.monotonic()
        self._outcomes |= outcomes

    @contextmanager
    def _as_run_error(self) -> Iterator[None]:
        """Turns a failure of the driver into RunError. As a StubError it would count as a client's, and be retried."""
        cluster = f"Ray at {self._address}" if self._address else "the run's own Ray"
        try:
            yield
        except StubTimeout:
            advice = _JOIN_ADVICE if self._address else ""
            raise RunError(f"{cluster} did not let the run join within {self._limit_s:g} s{advice}") from None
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
                    self._driver.call("close", timeout_s=_CLOSE_TIMEOUT_S)
        finally:
            self._driver.abort()  # Which also ends every process of the run's own Ray.
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)
            super().close(at_once=at_once)


def _make_folder() -> str:
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_PATH
    return tempfile.mkdtemp(prefix="pbray-", dir=None if is_short else "/tmp")


def _code_of(config: Config, given: portable.Description) -> Iterator[str]:
    """The files and modules that clients run."""
    named = config.model.name, config.clients.class_, config.train.loss, config.train.optimizer
    flower = config.flower.client, config.flower.on_fit_config_fn, config.flower.on_evaluate_config_fn
    for target in *named, *flower, config.data.collate, config.strategy.name, *config.clients.callbacks:
        if target and ":" in target:
            yield target.rpartition(":")[0]
    for source in given.sources:
        yield from source
