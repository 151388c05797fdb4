"""One version of one model, as the host sees it: a pool of stubs, and what their failures mean to a client."""

import asyncio
import sys
from typing import Any

import numpy as np

from pbbackend._util.machine import usable_cpus
from pbbackend.errors import ConfigError, IpcError, PoolClosed, PoolFull, StubDied, StubError, StubTimeout
from pbbackend.ipc import Arena
from pbbackend.log import Logger, LogHub, context
from pbbackend.pool.managed import ManagedPool
from pbbackend.serving._protocol import Reply
from pbbackend.serving._refusal import Refusal
from pbbackend.serving._repository import Source
from pbbackend.serving._settings import Limits, LogSettings
from pbbackend.serving._signature import Signature
from pbbackend.serving._unsupported import without_effect

_WORKER_MODULE = "pbbackend.serving.triton.worker"
_READY_WAIT_S = 2.0


class Model:
    config: dict[str, Any]  # With what auto_complete_config added.
    signature: Signature

    def __init__(
        self, source: Source, *, limits: Limits, logging: LogSettings, metrics: Arena, hub: LogHub | None, log: Logger
    ) -> None:
        self.name, self.version = source.name, source.version
        self._limits = limits
        self._logging = logging
        self._log = log
        self._has_is_ready = False
        self._says_ready = True
        self._asking: asyncio.Task[None] | None = None
        self.pool = ManagedPool(
            f"{_WORKER_MODULE}:Worker",
            stubs=len(source.instances),
            hub=hub,
            args=vars(source) | {"metrics": metrics, "logging": logging, "max_body_bytes": limits.max_body_bytes},
            threads=max(usable_cpus() // len(source.instances), 1),
            preload=[_WORKER_MODULE, *(["torch"] if source.needs_torch else [])],
            max_restarts=sys.maxsize,  # Or a few bad requests in a row would end the model for everyone.
            max_queue=limits.max_queue,
        )

    def __str__(self) -> str:
        return f"model {self.name!r} version {self.version}"

    def wait_until_ready(self) -> None:
        try:
            self.pool.started().result()
            self.config, self._has_is_ready = self.pool.call("describe")
        except StubError as error:
            raise ConfigError(f"{self} cannot be served: {_cause(error)}") from error
        self.signature = Signature(self.config)
        if ignored := without_effect(self.config):
            self._log.warning("%s: no effect here: %s", str(self), ", ".join(ignored))
        stubs = len(self.pool.health().stubs)
        self._log.info("%s is ready, on %d stub%s", str(self), stubs, "" if stubs == 1 else "s")

    async def infer(self, body: bytes, *, head_bytes: int | None, is_compressed: bool) -> Reply:
        arguments = np.frombuffer(body, np.uint8), head_bytes, is_compressed, self._logging
        try:
            with context(model=self.name):
                return Reply(*await self.pool.acall("infer", *arguments, timeout_s=self._limits.timeout_s))
        except StubTimeout as error:
            if not error.stub:
                raise Refusal(f"{self} is busy: no stub became free in {self._limits.timeout_s:g} s", 503) from None
            raise Refusal(f"{self} did not answer in {self._limits.timeout_s:g} s", 504) from None
        except StubDied as error:
            raise Refusal(f"{self} lost a stub, which is being replaced: {_cause(error)}", 503) from None
        except StubError as error:
            raise Refusal(f"{self} failed: {_cause(error)}", 500) from None
        except (PoolFull, PoolClosed, IpcError) as error:
            raise Refusal(f"{self} cannot take the request: {error}", 503) from None

    async def is_ready(self) -> bool:
        """The model's own `is_ready` is asked only on an idle stub. Otherwise its last answer stands."""
        health = self.pool.health()
        if self._has_is_ready and any(stub.state == "idle" for stub in health.stubs):
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(self._ask())
            await asyncio.wait([self._asking], timeout=_READY_WAIT_S)
        return health.ready > 0 and self._says_ready

    async def _ask(self) -> None:
        try:
            self._says_ready = await self.pool.acall("is_ready", timeout_s=self._limits.timeout_s)
        except (PoolFull, PoolClosed):
            pass
        except StubError as error:
            if error.stub:
                self._says_ready = False
                self._log.warning("%s: is_ready() failed: %s", str(self), _cause(error))


def _cause(error: StubError) -> str:
    """Without the stub's last records, which are for the log and may tell of other clients' requests."""
    if not error.type_name:
        return str(error).partition("\n")[0]
    if error.type_name == "ConfigError":
        return error.text
    return f"{error.type_name}: {error.text} ({error.file}:{error.line})"
