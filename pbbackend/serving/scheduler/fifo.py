"""The default scheduler."""

from collections.abc import AsyncIterator

from pbbackend.serving._errors import RequestError
from pbbackend.serving._messages import InferRequest, InferResponse
from pbbackend.serving.scheduler.instances import Instances


class FifoScheduler:
    """Each request runs alone, on the first instance that is free, in the order of arrival."""

    def __init__(self, instances: Instances) -> None:
        self._instances = instances

    async def submit(self, request: InferRequest) -> AsyncIterator[InferResponse]:
        [result] = await self._instances.execute([request])
        if isinstance(result, RequestError):
            raise RequestError(str(result), result.code)  # A new one: `result` would be in a cycle with this frame.
        yield result
