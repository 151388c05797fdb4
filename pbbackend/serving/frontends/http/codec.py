"""Converting bodies to and from requests. Large JSON is converted in stubs, because it would hold the GIL for long."""

import asyncio
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import astuple

from pbbackend._util.machine import usable_cpus
from pbbackend.log import LogHub
from pbbackend.pool.managed import ManagedPool
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferRequest, InferResponse
from pbbackend.serving._stub_calls import call_stub
from pbbackend.serving._tensors import Array
from pbbackend.serving.frontends.http import _bodies, _generate_bodies
from pbbackend.serving.frontends.http._bodies import OutputFormats

MAX_ON_LOOP_BYTES = 64 << 10  # Converting that much takes a few milliseconds at most.


class Codec:
    """Its async methods raise RequestError. The requests that the server admits bound its queue."""

    def __init__(self, *, timeout_s: float, hub: LogHub | None) -> None:
        self._timeout_s = timeout_s
        self._pool = ManagedPool(
            f"{__name__}:Worker", stubs=1, hub=hub, preload=[__name__], max_restarts=sys.maxsize, max_queue=1 << 30
        )

    def launch(self) -> None:
        self._pool.launch()

    async def wait_until_ready(self, *, instances: int) -> None:
        """It then has as many stubs as the models have instances, up to one for each CPU."""
        await asyncio.shield(asyncio.wrap_future(self._pool.started()))
        if (stubs := min(instances, usable_cpus())) > 1:
            self._pool.resize(stubs, wait=False)

    def close(self, *, timeout_s: float | None) -> None:
        self._pool.close(timeout_s=timeout_s)

    async def read_request(self, body: bytes | memoryview, head_bytes: int) -> tuple[InferRequest, OutputFormats]:
        request, formats = await self._call("read_request", np.frombuffer(body, np.uint8), head_bytes)
        return InferRequest.unpack(request), OutputFormats(*formats)

    async def write_head(
        self, identity: Mapping[str, str], response: InferResponse, formats: OutputFormats
    ) -> bytes | memoryview:
        # A server that is closing still owes the responses of the requests that its models have finished.
        if not self._pool.health().is_open:
            return _bodies.write_head(identity, response, formats)
        return memoryview(await self._call("write_head", identity, response.pack(), astuple(formats)))

    async def read_generate(self, body: bytes | memoryview, inputs: _generate_bodies.Inputs) -> InferRequest:
        if len(body) <= MAX_ON_LOOP_BYTES:
            return _generate_bodies.read_request(body, inputs)
        return InferRequest.unpack(await self._call("read_generate", np.frombuffer(body, np.uint8), inputs))

    async def write_generate(self, identity: Mapping[str, str], response: InferResponse) -> bytes | memoryview:
        size = sum(len(tensor.data) for tensor in response.outputs)
        if size <= MAX_ON_LOOP_BYTES or not self._pool.health().is_open:
            return _generate_bodies.write_response(identity, response)
        return memoryview(await self._call("write_generate", identity, response.pack()))

    async def _call(self, method: str, *args: object) -> Any:
        title = "the JSON codec"
        code, content = await call_stub(self._pool, "convert", method, *args, title=title, timeout_s=self._timeout_s)
        if code is not None:
            raise RequestError(content, ErrorCode(code))
        return content


class Worker:
    """Runs in a stub."""

    def convert(self, method: str, *args: object) -> tuple[int | None, object]:
        """Returns None and the method's result, or an error's code and message."""
        try:
            return None, getattr(self, method)(*args)
        except RequestError as error:
            return int(error.code), str(error)

    def read_request(self, body: Array, head_bytes: int) -> object:
        request, formats = _bodies.read_request(body.data, head_bytes)
        return request.pack(), astuple(formats)

    def write_head(self, identity: Mapping[str, str], response: list[Any], formats: tuple[Any, ...]) -> Array:
        head = _bodies.write_head(identity, InferResponse.unpack(response), OutputFormats(*formats))
        return np.frombuffer(head, np.uint8)

    def read_generate(self, body: Array, inputs: _generate_bodies.Inputs) -> object:
        return _generate_bodies.read_request(body.data, inputs).pack()

    def write_generate(self, identity: Mapping[str, str], response: list[Any]) -> Array:
        return np.frombuffer(_generate_bodies.write_response(identity, InferResponse.unpack(response)), np.uint8)
