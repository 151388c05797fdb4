"""`sequence_batching`: the requests of a sequence run in order, on the one instance that holds its state."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Items
from typing import Any

from pbbackend._util.deadline import running_time
from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._messages import SEQUENCE_END, SEQUENCE_START, InferRequest
from pbbackend.serving._signature import Signature
from pbbackend.serving._tensors import input_array
from pbbackend.serving.scheduler.alarm import Alarm
from pbbackend.serving.scheduler.base import InstanceScheduler, queue_is_full
from pbbackend.serving.scheduler.controls import Controls
from pbbackend.serving.scheduler.instance import Instance
from pbbackend.serving.scheduler.instances import Instances
from pbbackend.serving.scheduler.job import Job
from pbbackend.serving.scheduler.slots import OldestSlots, Sequence, Slots

_MAX_BROKEN = 4096  # Of the sequences whose reason for ending is remembered.


class SequenceScheduler(InstanceScheduler):
    """A sequence that breaks off, whatever the cause, is forgotten. So its next request fails unless it has START."""

    def __init__(
        self,
        section: Mapping[str, Any],
        signature: Signature,
        instances: Instances,
        *,
        max_queue: int,
        changed: asyncio.Event,
    ) -> None:
        kind, options = (OldestSlots, section["oldest"]) if "oldest" in section else (Slots, section.get("direct", {}))
        self._slots = [kind(options, signature) for _ in instances.slots]
        self._controls = Controls(section["control_input"], signature)
        self._idle_s = section["max_sequence_idle_microseconds"] / 1e6
        self._is_iterative = section["iterative_sequence"]
        self._instances = instances
        self._max_queue = max_queue
        self._changed = changed
        self.capacity = max_queue + sum(len(slots.sequences) for slots in self._slots)
        self._open: dict[int | str, Sequence] = {}  # Those that take more requests.
        self._backlog: OrderedDict[Sequence, None] = OrderedDict()
        self._placed: set[int | str] = set()  # The ids of those that have a slot.
        self._broken: OrderedDict[int | str, RequestError] = OrderedDict()
        self._queued = 0
        self._made_ids = itertools.count(1)
        self._alarm = Alarm(self._on_alarm)

    @property
    def queued(self) -> int:
        return self._queued

    def continues(self, request: InferRequest) -> bool:
        sequence_id = request.parameters.get("sequence_id")
        is_open = isinstance(sequence_id, int | str) and sequence_id in self._open
        return is_open and not request.parameters.get("sequence_start")

    def give_up(self, request: InferRequest) -> None:
        sequence_id = request.parameters.get("sequence_id")
        sequence = self._open.pop(sequence_id, None) if isinstance(sequence_id, int | str) else None
        if sequence is not None and not sequence.jobs and sequence.running is None:
            self._release(sequence)
            self._dispatch()

    def holds_state(self) -> bool:
        return bool(self._open)

    def is_waiting(self, job: Job) -> bool:
        return job in job.place.jobs

    def candidates_for(self, job: Job) -> Items[Instance | None]:
        slots = job.place.slots
        return self._instances.slots if slots is None else [self._instances.slots[self._slots.index(slots)]]

    def submit(self, job: Job) -> None:
        if self._is_iterative and not job.sequence_id:
            job.sequence_id, job.flags = self._new_id(), SEQUENCE_START
        self._check(job)
        sequence = self._open.get(job.sequence_id)
        if sequence is None:
            is_next = not self._backlog and self._emptiest() is not None
        else:
            is_next = bool(sequence.slots and not sequence.jobs)
        if not is_next and self._queued >= self._max_queue:
            raise queue_is_full(job.table.title, f"max_queue={self._max_queue}")
        if sequence is None:
            sequence = self._open[job.sequence_id] = Sequence(job.sequence_id, job.queued_at)
            self._broken.pop(job.sequence_id, None)
            self._backlog[sequence] = None
        if job.flags & SEQUENCE_END:
            del self._open[job.sequence_id]
        job.place = sequence
        sequence.jobs.append(job)
        self._queued += 1
        self._dispatch()
        if job.timeout_us and sequence.slots is None:
            self._alarm.set(job.queued_at + job.timeout_us / 1e6)

    def _new_id(self) -> int | str:
        made = (str(number) if self._controls.takes_text() else number for number in self._made_ids)
        return next(sequence_id for sequence_id in made if sequence_id not in self._open)

    def _check(self, job: Job) -> None:
        title = job.table.title
        if job.rows > 1:
            raise RequestError(f"{title} takes sequences, so a request must have a batch of 1, not {job.rows}")
        if not job.sequence_id:
            raise RequestError(f"{title} takes sequences, so a request needs a sequence_id that is not 0 or empty")
        self._controls.check(job.sequence_id)
        for tensor in job.request.inputs:  # The stub would leave it out, and so move other sequences off their slots.
            if tensor.datatype == "BYTES":
                input_array(tensor)
        if not job.flags & SEQUENCE_START and job.sequence_id not in self._open:
            if (error := self._broken.get(job.sequence_id)) is not None:
                raise RequestError(str(error), error.code)
            raise RequestError(f"sequence {brief(job.sequence_id)} is not open: its first request needs the START flag")

    def withdraw(self, job: Job) -> None:
        """The requests after a waiting one must not run without it."""
        if job in (sequence := job.place).jobs:
            self._break_off(sequence, "a request of it was cancelled, or waited too long", ErrorCode.CANCELLED)
            self._dispatch()

    def on_rescheduled(self, job: Job) -> None:
        if not self._is_iterative:
            super().on_rescheduled(job)
        elif job.reply is None:
            job.leave_instance()
        else:
            job.flags, job.queued_at, job.place.has_state = 0, running_time(), True
            self._put_back(job)

    def _put_back(self, job: Job) -> None:
        sequence = job.place
        sequence.running = None
        if sequence.slots is None:
            job.fail(RequestError(f"sequence {brief(sequence.id)} has ended", ErrorCode.CANCELLED))
            job.leave_instance()
            return
        sequence.slots.forget_first(sequence)
        sequence.jobs.appendleft(job)
        self._queued += 1

    def on_free(self, instance: Instance) -> None:
        now = running_time()
        for sequence in filter(None, self._slots[instance.index].sequences):
            if sequence.running is not None:
                sequence.running, sequence.has_state, sequence.idle_since = None, True, now
                if not sequence.jobs and (self._is_iterative or self._open.get(sequence.id) is not sequence):
                    self._release(sequence)
                self._alarm.set(now + self._idle_s)
        self._dispatch()

    def on_lost(self, instance: Instance, unstarted: Items[Job], error: RequestError) -> None:
        for job in unstarted:
            self._put_back(job)
        for sequence in filter(None, self._slots[instance.index].sequences):
            if sequence.has_state or sequence.running is not None:
                self._break_off(sequence, f"its state is lost, since {error}", ErrorCode.UNAVAILABLE)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._backlog and (slots := self._emptiest()) is not None:
            # One that reuses an id waits for the earlier to end, or a model that keeps state by id would mix them.
            if (sequence := next((each for each in self._backlog if each.id not in self._placed), None)) is None:
                break
            del self._backlog[sequence]
            self._placed.add(sequence.id)
            slots.sequences[slots.sequences.index(None)], sequence.slots = sequence, slots
        now = running_time()
        for instance, slots in zip(self._instances.slots, self._slots, strict=True):
            if instance is None or not instance.is_free:
                continue
            if not (batch := slots.take(now)):
                self._alarm.set(slots.due_at)
                continue
            for job in batch:
                if job.rows:
                    slots.forget_first(job.place)
                    job.place.running = job.place.jobs.popleft()
                    self._queued -= 1
            instance.execute(batch, [self._controls.inputs_for(job) for job in batch])

    def _emptiest(self) -> Slots | None:
        """The instance whose first free slot is the lowest, if any has one."""
        with_room = (slots for slots in self._slots if None in slots.sequences)
        return min(with_room, key=lambda slots: slots.sequences.index(None), default=None)

    def _on_alarm(self, now: float) -> None:
        for sequence in list(self._open.values()):
            if not sequence.jobs and sequence.running is None:
                if sequence.idle_since + self._idle_s <= now:
                    self._break_off(sequence, f"it was idle for {self._idle_s:g} s", ErrorCode.INVALID_ARG)
                else:
                    self._alarm.set(sequence.idle_since + self._idle_s)
        for sequence in list(self._backlog):
            for ends_at in [job.queued_at + job.timeout_us / 1e6 for job in sequence.jobs if job.timeout_us]:
                if ends_at <= now:
                    self._break_off(sequence, "its timeout expired before it got a slot", ErrorCode.UNAVAILABLE)
                    break
                self._alarm.set(ends_at)
        self._dispatch()

    def _break_off(self, sequence: Sequence, why: str, code: ErrorCode) -> None:
        """Its slot is free at once. A job that is running ends by itself."""
        error = RequestError(f"sequence {brief(sequence.id)} has ended: {why}. Begin again with the START flag", code)
        if self._open.get(sequence.id) is sequence:
            self._broken[sequence.id] = error
            if len(self._broken) > _MAX_BROKEN:
                self._broken.popitem(last=False)
        self._release(sequence)
        jobs = list(sequence.jobs)
        sequence.jobs.clear()
        self._queued -= len(jobs)
        for job in jobs:
            job.leave_instance()
        asyncio.get_running_loop().call_soon(_fail, jobs, error)

    def _release(self, sequence: Sequence) -> None:
        if self._open.get(sequence.id) is sequence:
            del self._open[sequence.id]
        self._backlog.pop(sequence, None)
        if (slots := sequence.slots) is not None:
            slots.forget_first(sequence)
            self._placed.remove(sequence.id)
            slots.sequences[slots.sequences.index(sequence)], sequence.slots = None, None
        self._changed.set()


def _fail(jobs: Iterable[Job], error: RequestError) -> None:
    for job in jobs:
        job.fail(error)
