"""`dynamic_batching`: waiting requests share a call of `execute`, by priority and within their queue's policy."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pbbackend._util.deadline import running_time
from pbbackend.errors import ConfigError
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferResult
from pbbackend.serving._signature import Signature
from pbbackend.serving.scheduler.alarm import Alarm
from pbbackend.serving.scheduler.base import InstanceScheduler, queue_is_full
from pbbackend.serving.scheduler.batching import batch_key, make_batcher
from pbbackend.serving.scheduler.instance import Instance
from pbbackend.serving.scheduler.instances import Instances
from pbbackend.serving.scheduler.job import Job
from pbbackend.serving.scheduler.ordering import InOrder


class _Policy(NamedTuple):
    timeout_us: int
    allows_override: bool
    on_timeout: Literal["reject", "delay"]
    max_length: int

    @classmethod
    def read(cls, section: Mapping[str, Any]) -> "_Policy":
        return cls(
            section.get("default_timeout_microseconds", 0),
            section.get("allow_timeout_override", False),
            "delay" if section.get("timeout_action") == "DELAY" else "reject",
            section.get("max_queue_size", 0),
        )

    def timeout_s(self, asked_us: int) -> float | None:
        """A request can only shorten its timeout."""
        limits = [limit for limit in (self.timeout_us, asked_us * self.allows_override) if limit]
        return min(limits) / 1e6 if limits else None


class DynamicScheduler(InstanceScheduler):
    """A batch is formed at the moment that an instance can take it."""

    def __init__(
        self, section: Mapping[str, Any], signature: Signature, instances: Instances, *, max_queue: int
    ) -> None:
        self._batcher = make_batcher(section, signature)
        self._key_of = batch_key(signature)
        self._max_batch = max(signature.max_batch_size, 1)
        self._instances = instances
        self._max_queue = max_queue
        self.capacity = max_queue + len(instances.slots) * self._max_batch
        self._waits_for_more = self._max_batch > 1 and section.get("max_queue_delay_microseconds", 0) > 0
        self._levels: int = section.get("priority_levels", 0)
        self._default_level: int = section.get("default_priority_level", 0) if self._levels else 0
        self._default_policy = _Policy.read(section.get("default_queue_policy", {}))
        policies = section.get("priority_queue_policy", {})
        self._policies = {int(level): _Policy.read(policy) for level, policy in policies.items()}
        for level in *self._policies, *([self._default_level] if self._levels else []):
            if not 1 <= level <= self._levels:
                key = "priority_queue_policy has level" if level in self._policies else "default_priority_level is"
                raise ConfigError(f"{key} {level}, but it must be from 1 to priority_levels, {self._levels}")
        self._in_order = InOrder() if section.get("preserve_ordering") else None
        self._unstarted: deque[Sequence[Job]] = deque()  # Batches whose stub died before it began them.
        self._alarm = Alarm(self._on_alarm)

    @property
    def queued(self) -> int:
        return len(self._batcher)

    def submit(self, job: Job) -> None:
        batcher, instance = self._batcher, self._instances.free_instance()
        if instance is not None and not self._waits_for_more and not batcher:
            self._execute(instance, [job])
            return
        level = job.priority if 1 <= job.priority <= self._levels else self._default_level
        policy = self._policies.get(level, self._default_policy)
        if 0 < policy.max_length <= batcher.length(level):
            raise queue_is_full(job.table.title, f"max_queue_size: {policy.max_length}")
        if len(batcher) >= self._max_queue + (instance is not None) * self._max_batch:
            raise queue_is_full(job.table.title, f"max_queue={self._max_queue}")
        timeout_s = policy.timeout_s(job.timeout_us) if policy.timeout_us or job.timeout_us else None
        job.place = batcher.add(
            job,
            job.queued_at,
            size=job.rows,
            key=self._key_of(job.request),
            priority=level,
            timeout_s=timeout_s,
            on_timeout=policy.on_timeout,
        )
        if timeout_s is not None:
            self._alarm.set(job.queued_at + timeout_s)
        if instance is not None:
            self._dispatch(job.queued_at)

    def withdraw(self, job: Job) -> None:
        if job.place is not None:
            self._batcher.remove(job.place)
        if self._in_order is not None:
            self._in_order.drop(job)

    def answered_before(self, job: Job) -> Sequence[Job]:
        return () if self._in_order is None else self._in_order.before(job)

    def candidates_for(self, job: Job) -> Sequence[Instance | None]:
        return self._instances.slots

    def on_free(self, instance: Instance) -> None:
        if self._batcher or self._unstarted:
            self._on_alarm(running_time())

    def on_lost(self, instance: Instance, unstarted: Sequence[Job], error: RequestError) -> None:
        self._unstarted.append(unstarted)
        self._on_alarm(running_time())

    def on_result(self, job: Job, result: InferResult | None, is_final: bool) -> None:
        if self._in_order is None:
            job.answer(result, is_final)
        else:
            self._in_order.answer(job, result, is_final)

    def _on_alarm(self, now: float) -> None:
        expired = self._batcher.expire(now)
        self._dispatch(now)
        self._alarm.set(self._batcher.expires_at)
        for job in expired:
            job.fail(
                RequestError(f"{job.table.title}: the request's timeout expired in the queue", ErrorCode.UNAVAILABLE)
            )

    def _dispatch(self, now: float) -> None:
        while (instance := self._instances.free_instance()) is not None:
            if self._unstarted:
                if batch := [job for job in self._unstarted.popleft() if job.reply is not None]:
                    self._execute(instance, batch)
            elif batch := self._batcher.take(now):
                self._execute(instance, batch)
            else:
                self._alarm.set(self._batcher.due_at)
                return

    def _execute(self, instance: Instance, batch: Sequence[Job]) -> None:
        if self._in_order is not None:
            self._in_order.expect(batch)
        instance.execute(batch)
