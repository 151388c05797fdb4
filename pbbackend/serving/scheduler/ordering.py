"""`preserve_ordering`: requests are answered in the order in which they were given to instances."""

import asyncio
import itertools
from collections import deque
from collections.abc import Iterable

from pbbackend.serving._messages import InferResult
from pbbackend.serving.scheduler.job import Job


class InOrder:
    """Holds a job's responses back until every job before it has ended."""

    def __init__(self) -> None:
        self._held: dict[Job, deque[tuple[InferResult | None, bool]]] = {}

    def expect(self, batch: Iterable[Job]) -> None:
        for job in batch:
            self._held.setdefault(job, deque())

    def answer(self, job: Job, result: InferResult | None, is_final: bool) -> None:
        if job in self._held:
            self._held[job].append((result, is_final))
            self._release()

    def before(self, job: Job) -> list[Job]:
        """For a job that is still waiting, that is all of them."""
        return list(itertools.takewhile(lambda other: other is not job, self._held))

    def drop(self, job: Job) -> None:
        if self._held.pop(job, None) is not None:
            asyncio.get_running_loop().call_soon(self._release)

    def _release(self) -> None:
        while self._held:
            job, results = next(iter(self._held.items()))
            if not results:
                return
            result, is_final = results.popleft()
            if is_final:
                del self._held[job]
            job.answer(result, is_final)
