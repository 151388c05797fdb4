"""The interface of an executor, and what the executors with stubs have in common."""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

from pbbackend._util import portable
from pbbackend._util.stub_variables import stub_variables
from pbbackend.config import Config
from pbbackend.errors import BadType, ConfigError
from pbbackend.ipc import Arena
from pbbackend.log import LogHub
from pbbackend.pool.managed import ManagedPool

POLL_S = 0.1

Wait = Callable[[], Any]  # Blocks until a call has its result.


class Stopped(Exception):
    """The run was asked to stop."""


class Version(NamedTuple):
    """Global weights. The arena holds them, unchanged, for as long as any task needs them."""

    number: int
    arena: Arena


class Executor:
    """Calls the Runner's methods. An exception in one comes back as StubError, and a lost worker as StubDied."""

    workers = 1
    tasks_per_sum = 256  # At most. With several sums for each stub, it need not wait while the parent reads one.
    calls_per_worker = 4  # How many assignments to keep submitted for each worker, where memory allows.

    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self.data = Arena()
        self.initial = Arena()
        self.should_stop = should_stop

    def start(self) -> None:
        """Blocks until calls can be run. Raises Stopped if the run is asked to stop meanwhile."""
        raise NotImplementedError

    def send_lazy(self, sets: object, describe: Callable[[], object]) -> object:
        """What to put into `data`, so that the Runners get a user's lazy data sets."""
        return describe()

    def build(self) -> Wait:
        """Once `data` is filled: has the model built into `initial`. The result is that of `Runner.build`."""
        return self._submit("build", [], None, self.initial, None)

    def share_initial(self) -> None:
        """Before the first call with a version, if the workers need `initial`. It must not change afterwards."""

    def train(
        self, assignment: object, version: Version, slot: Arena, *, timeout_s: float | None, is_summed: bool
    ) -> Wait:
        return self._submit("train", [assignment], version, slot, timeout_s)

    def evaluate(self, version: Version, start: int, stop: int, state: bytes | None, owner: int | None) -> Wait:
        return self._submit("evaluate", [start, stop, state, owner], version, None, None)

    def ask_to_evaluate(
        self, version: Version, client: int, round: int, state: bytes | None, *, timeout_s: float | None
    ) -> Wait:
        return self._submit("ask_to_evaluate", [client, round, state], version, None, timeout_s)

    def _submit(
        self, method: str, args: list[Any], version: Version | None, slot: Arena | None, timeout_s: float | None
    ) -> Wait:
        """The method gets the version's arena and the slot, where there is one, and then `args`."""
        raise NotImplementedError

    def has_workers(self) -> bool:
        """False once no worker is left, and none will be restarted."""
        return True

    def close(self, *, at_once: bool) -> None:
        """`at_once` kills the workers instead of letting them finish."""
        self.data.close()
        self.initial.close()

    def check_stop(self) -> None:
        if self.should_stop():
            raise Stopped

    def _wait(self, future: Future[Any]) -> Any:
        while not future.done():
            self.check_stop()
            with contextlib.suppress(TimeoutError):
                future.exception(POLL_S)
        return future.result()


def arenas_of(version: Version | None, slot: Arena | None) -> list[Arena]:
    return [*([version.arena] if version else []), *([slot] if slot else [])]


def runner_args(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """The config and the objects that the user passed, as `Runner.initialize` takes them in another process."""
    return {"config": config.without_secrets(keep_args=True).to_dict(), "given": _describe_together(given)}


def _describe_together(given: Mapping[str, Any]) -> portable.Description:
    """In one pickle, so that the parts that go by value still share the variables that they have in common."""
    try:
        return portable.describe(dict(given))
    except BadType:
        for argument, value in given.items():
            _describe(argument, value)  # Raises an error that names the argument.
        raise


def _describe(argument: str, value: object) -> portable.Description:
    try:
        return portable.describe(value)
    except BadType as error:
        raise ConfigError(
            f"Federation({argument}=) cannot be copied into stubs: {error}. Make that object inside the code that uses "
            'it, or move both to the top level of a module, or set runtime.executor = "inline"'
        ) from None


class PoolSettings(NamedTuple):
    """The settings of every pool of a run, on this machine or on a Ray node."""

    threads: int
    preload: list[str]
    max_restarts: int

    @classmethod
    def of(cls, config: Config, given: Mapping[str, Any]) -> Self:
        makes_torch_optimizer = (
            config.train.optimizer != "sgd" or config.clients.class_ or {"client", "optimizer"} & given.keys()
        )
        preload = [
            "numpy.random",
            "pbbackend.training.runner",
            "pbbackend.federation.transforms",
            *(["torch._dynamo"] if makes_torch_optimizer else []),
        ]
        # So that a client that crashes every time fails its round, and not the pool.
        max_restarts = 2 * (config.clients.retries + 2) * config.clients.per_round + 5
        return cls(config.runtime.threads, preload, max_restarts)

    def launch(self, worker: str, *, stubs: int, hub: LogHub, args: object) -> ManagedPool:
        return ManagedPool(worker, stubs=stubs, hub=hub, args=args, env=stub_variables(), **self._asdict()).launch()
