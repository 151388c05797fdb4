"""The two strategies of `sequence_batching`: how the sequences of one instance make a batch."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pbbackend.errors import ConfigError
from pbbackend.pool.batcher import Ticket
from pbbackend.serving._signature import Signature
from pbbackend.serving.scheduler.batching import batch_key, make_batcher
from pbbackend.serving.scheduler.controls import filler_like
from pbbackend.serving.scheduler.job import Job


@dataclass(eq=False)
class Sequence:
    id: int | str
    idle_since: float
    jobs: deque[Job] = field(default_factory=deque)  # Those that wait.
    running: Job | None = None
    slots: "Slots | None" = None  # None while it waits for one.
    has_state: bool = False  # Whether its instance has begun one of its requests.
    ticket: Ticket[Job] | None = None  # Of its first job, with the strategy `oldest`.


class Slots:
    """The strategy `direct`: a sequence keeps its place in every batch, and empty places before it are filled."""

    def __init__(self, section: Mapping[str, Any], signature: Signature) -> None:
        self.sequences: list[Sequence | None] = [None] * max(signature.max_batch_size, 1)
        self.due_at = math.inf  # After a `take` that gave nothing: when to try again.
        self._key_of = batch_key(signature)
        self._max_wait_s: float = section.get("max_queue_delay_microseconds", 0) / 1e6
        self._least_share: float = section.get("minimum_slot_utilization", 0.0)
        if not 0 <= self._least_share <= 1:
            raise ConfigError(f"minimum_slot_utilization is {self._least_share:g}, but must be from 0 to 1")

    def take(self, now: float) -> list[Job]:
        """The next batch, which has the first waiting job of some sequences. The instance must be free."""
        firsts = [sequence.jobs[0] if sequence and sequence.jobs else None for sequence in self.sequences]
        waiting = [job for job in firsts if job is not None]
        self.due_at = math.inf
        if not waiting:
            return []
        oldest = min(waiting, key=lambda job: job.queued_at)
        share = len(waiting) / len(firsts) + 1e-6  # The config holds a 32-bit float.
        if share < self._least_share and now < oldest.queued_at + self._max_wait_s:
            self.due_at = oldest.queued_at + self._max_wait_s
            return []
        key = self._key_of(oldest.request)
        batch = [job if job is not None and self._key_of(job.request) == key else None for job in firsts]
        while batch[-1] is None:
            batch.pop()
        return [job or filler_like(oldest) for job in batch]

    def forget_first(self, sequence: Sequence) -> None:
        """The sequence's first waiting job is about to change."""


class OldestSlots(Slots):
    """The strategy `oldest`: the sequences' next requests are batched dynamically."""

    def __init__(self, section: Mapping[str, Any], signature: Signature) -> None:
        super().__init__({}, signature)
        self.sequences = [None] * (section["max_candidate_sequences"] or max(signature.max_batch_size, 1))
        self._batcher = make_batcher(section, signature)

    def take(self, now: float) -> list[Job]:
        new = [sequence for sequence in self.sequences if sequence and sequence.jobs and sequence.ticket is None]
        for sequence in sorted(new, key=lambda sequence: sequence.jobs[0].queued_at):
            job = sequence.jobs[0]
            sequence.ticket = self._batcher.add(job, job.queued_at, key=self._key_of(job.request))
        batch = self._batcher.take(now)
        self.due_at = math.inf if batch else self._batcher.due_at
        return batch

    def forget_first(self, sequence: Sequence) -> None:
        if sequence.ticket is not None:
            self._batcher.remove(sequence.ticket)
            sequence.ticket = None
