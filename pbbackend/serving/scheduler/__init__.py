"""Schedulers, which decide which waiting requests go to an instance of their model, and when."""

from collections.abc import AsyncIterator
from typing import Protocol

from pbbackend.serving._messages import InferRequest, InferResponse


class Scheduler(Protocol):
    """Each model has one. It runs on the host's event loop, and has requests executed by the model's `Instances`."""

    def submit(self, request: InferRequest) -> AsyncIterator[InferResponse]:
        """Yields the responses to a request that fits the model's signature, or raises RequestError.

        If the caller is cancelled, a request that is still waiting must not run.
        """
