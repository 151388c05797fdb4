"""What `StubPool.metrics` returns, and the counting behind it."""

import copy
import itertools
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Literal, get_args

from pbbackend.errors import BadValue, PoolClosed, PoolFull, StubDied, StubTimeout

Outcome = Literal["ok", "error", "died", "timeout", "refused", "cancelled"]

MAX_METHODS = 256  # A name may come from a request, so later ones share one entry.
OTHER_METHODS = "(other)"

_BOUNDS_S = (0.0, *(float(f"{step}e{power}") for power in range(-5, 4) for step in (1, 1.5, 2, 3, 5, 7)), math.inf)
_OUTCOMES: list[tuple[tuple[type[BaseException], ...], Outcome]] = [
    ((StubDied,), "died"),
    ((StubTimeout,), "timeout"),
    ((PoolFull, PoolClosed), "refused"),
    ((CancelledError, InterruptedError), "cancelled"),
]


@dataclass(frozen=True, repr=False)
class Histogram:
    """Times, in the form that Prometheus takes: each bucket is a bound in seconds and the count up to it."""

    buckets: tuple[tuple[float, int], ...]
    sum_s: float

    @property
    def count(self) -> int:
        return self.buckets[-1][1]

    def quantile(self, share: float) -> float:
        """An estimate of the seconds that this share of the times do not pass. NaN if there are no times."""
        if not 0 <= share <= 1:
            raise BadValue(f"the share is {share!r}, but must be from 0 to 1, as 0.99 is")
        rank = share * self.count
        for (low_s, below), (high_s, count) in itertools.pairwise(((0.0, 0), *self.buckets)):
            if count >= rank and count > below:
                return low_s if high_s == math.inf else low_s + (high_s - low_s) * (rank - below) / (count - below)
        return math.nan

    def __repr__(self) -> str:
        return f"<Histogram of {self.count:,}: median {self.quantile(0.5):.3g} s, 99% {self.quantile(0.99):.3g} s>"


@dataclass(frozen=True, kw_only=True)
class CallMetrics:
    """Of calls whose caller has the outcome."""

    outcomes: Mapping[Outcome, int]  # Each is there, with 0 if it has not happened.
    wait: Histogram  # In the queue. Calls that were refused at once are left out.
    duration: Histogram  # From getting a stub to the outcome. Calls that got none are left out.

    @property
    def count(self) -> int:
        return sum(self.outcomes.values())


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """A pool's calls since its last start, all read at one instant."""

    name: str | None
    methods: Mapping[str, CallMetrics]
    total: CallMetrics
    in_flight: int  # Calls that have a stub.
    queued: int
    restarts: int


class MethodCounts:
    """The StubTable's lock guards it. The usual call, which does not wait and succeeds, only adds to `unsorted`."""

    def __init__(self) -> None:
        self.unsorted: list[float] = []  # Durations that are in no bucket yet.
        self.durations, self.duration_s = [0] * len(_BOUNDS_S), 0.0
        self.waits, self.wait_s = [0] * len(_BOUNDS_S), 0.0
        self.waits_before_start = 0
        self.unstarted = 0
        self.failures: Counter[Outcome] = Counter()

    def sort(self) -> None:
        if not self.unsorted:
            return
        times_s = sorted(self.unsorted)
        ends = itertools.pairwise([0, *(bisect_right(times_s, bound_s) for bound_s in _BOUNDS_S)])
        durations = [count + end - start for count, (start, end) in zip(self.durations, ends, strict=True)]
        # In one step, which Ctrl-C cannot interrupt.
        self.durations, self.duration_s, self.unsorted = durations, self.duration_s + sum(times_s), []

    def copy(self) -> "MethodCounts":
        self.sort()
        other = copy.copy(self)
        other.durations, other.waits, other.failures = self.durations.copy(), self.waits.copy(), self.failures.copy()
        return other

    def add(self, error: BaseException | None, queued_at: float, started_at: float, now: float) -> None:
        """A time is 0 if the call never got that far."""
        if started_at:
            self.durations[bisect_left(_BOUNDS_S, duration_s := now - started_at)] += 1
            self.duration_s += duration_s
        else:
            self.unstarted += 1
        if queued_at:
            self.waits[bisect_left(_BOUNDS_S, wait_s := (started_at or now) - queued_at)] += 1
            self.wait_s += wait_s
            self.waits_before_start += started_at > 0
        if error is not None:
            self.failures[_outcome(error)] += 1


def _outcome(error: BaseException) -> Outcome:
    for kinds, outcome in _OUTCOMES:
        if isinstance(error, kinds):
            return outcome
    return "error"


def _histogram(rows: Sequence[Sequence[int]], sum_s: float, *, zeros: int = 0) -> Histogram:
    counts = [sum(column) for column in zip([zeros] + [0] * (len(_BOUNDS_S) - 1), *rows, strict=True)]
    return Histogram(tuple(zip(_BOUNDS_S, itertools.accumulate(counts), strict=True)), sum_s)


def summed(counts: Sequence[MethodCounts]) -> CallMetrics:
    duration = _histogram([each.durations for each in counts], math.fsum(each.duration_s for each in counts))
    unqueued = duration.count - sum(each.waits_before_start for each in counts)
    wait = _histogram([each.waits for each in counts], math.fsum(each.wait_s for each in counts), zeros=unqueued)
    outcomes = {outcome: sum(each.failures[outcome] for each in counts) for outcome in get_args(Outcome)}
    outcomes["ok"] = duration.count + sum(each.unstarted for each in counts) - sum(outcomes.values())
    return CallMetrics(outcomes=outcomes, wait=wait, duration=duration)


def counts_for(methods: dict[str, MethodCounts], method: object) -> MethodCounts:
    """Makes the entry if there is none."""
    name = method if isinstance(method, str) and (method in methods or len(methods) < MAX_METHODS) else OTHER_METHODS
    if name not in methods:
        methods[name] = MethodCounts()
    return methods[name]


def snapshot(
    name: str | None, methods: Mapping[str, MethodCounts], *, in_flight: int = 0, queued: int = 0, restarts: int = 0
) -> Metrics:
    return Metrics(
        name=name,
        methods={method: summed([counts]) for method, counts in methods.items()},
        total=summed(list(methods.values())),
        in_flight=in_flight,
        queued=queued,
        restarts=restarts,
    )
