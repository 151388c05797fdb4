"""Chooses where a body is decoded or encoded, so that a large one does not block the host's event loop.

A little JSON is converted on the loop, which is quicker than a call to a stub. A lot goes to stubs that do nothing
else. A thread would not do, because the parser holds the GIL until it has finished. Binary tensors need no conversion.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pbbackend._util.machine import usable_cpus
from pbbackend.log import LogHub
from pbbackend.pool.managed import ManagedPool
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferRequest, InferResponse
from pbbackend.serving._stub_calls import call_stub
from pbbackend.serving._tensors import Array
from pbbackend.serving.frontends.http import _bodies
from pbbackend.serving.frontends.http._bodies import OutputFormats
from pbbackend.serving.limits import Limits

_MAX_ON_LOOP_BYTES = 64 << 10  # Converting that much takes a few milliseconds at most.


class Codec:
    """It has as many stubs as the models have instances, up to one for each CPU. Its methods raise RequestError."""

    def __init__(self, models: Sequence[Any], *, limits: Limits, hub: LogHub | None) -> None:
        instances = sum(model.instance_count for model in models) or 1
        self._timeout_s = limits.timeout_s
        self._pool = ManagedPool(
            f"{__name__}:Worker",
            stubs=min(instances, usable_cpus()),
            hub=hub,
            preload=[__name__],
            max_restarts=sys.maxsize,
            max_queue=instances + len(models) * limits.max_queue,  # As many requests as the models can hold.
        )

    def launch(self) -> None:
        self._pool.launch()

    def wait_until_ready(self) -> None:
        self._pool.started().result()

    def close(self, *, timeout_s: float | None) -> None:
        self._pool.close(timeout_s=timeout_s)

    async def read_request(self, body: bytes, head_bytes: int) -> tuple[InferRequest, OutputFormats]:
        if head_bytes <= _MAX_ON_LOOP_BYTES:
            return _bodies.read_request(memoryview(body), head_bytes)
        request, formats = await self._call("read_request", np.frombuffer(body, np.uint8), head_bytes)
        return InferRequest.unpack(request), OutputFormats(*formats)

    async def write_head(
        self, identity: Mapping[str, str], response: InferResponse, formats: OutputFormats
    ) -> memoryview:
        json_bytes = sum(len(tensor.data) for tensor in response.outputs if not formats.is_binary(tensor))
        # A server that is closing still owes the responses of the requests that its models have finished.
        if json_bytes <= _MAX_ON_LOOP_BYTES or not self._pool.health().is_open:
            return memoryview(_bodies.write_head(identity, response, formats))
        return memoryview(await self._call("write_head", identity, response.pack(), formats))

    async def _call(self, method: str, *args: object) -> Any:
        code, content = await call_stub(self._pool, method, *args, title="the JSON codec", timeout_s=self._timeout_s)
        if code is not None:
            raise RequestError(content, ErrorCode(code))
        return content


class Worker:
    """Runs in a stub. A method returns None and its result, or an error's code and message."""

    def read_request(self, body: Array, head_bytes: int) -> tuple[int | None, object]:
        try:
            request, formats = _bodies.read_request(body.data, head_bytes)
        except RequestError as error:
            return error.code, str(error)
        return None, (request.pack(), formats)

    def write_head(
        self, identity: Mapping[str, str], response: list[Any], formats: tuple[bool, dict[str, bool]]
    ) -> tuple[int | None, object]:
        try:
            head = _bodies.write_head(identity, InferResponse.unpack(response), OutputFormats(*formats))
        except RequestError as error:
            return error.code, str(error)
        return None, np.frombuffer(head, np.uint8)
