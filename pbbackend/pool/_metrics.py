"""What `StubPool.metrics` returns, and the counting behind it."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from pbbackend._core import native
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


class Reading(NamedTuple):
    durations: tuple[Sequence[int], float]
    waits: tuple[Sequence[int], float]
    waits_before_start: int
    unstarted: int
    failures: Counter[Outcome]


class MethodCounts:
    """The StubTable's lock guards it. The usual call, which does not wait and succeeds, only adds to `durations`."""

    def __init__(self) -> None:
        self.durations = native.Timings(_BOUNDS_S)
        self._waits = native.Timings(_BOUNDS_S)
        self._waits_before_start = 0
        self._unstarted = 0
        self._failures: Counter[Outcome] = Counter()

    def add(self, error: BaseException | None, queued_at: float, started_at: float) -> None:
        """For a call that ends now. A time is 0 if it never got that far."""
        if started_at:
            self.durations.add_since(started_at)
            if queued_at:
                self._waits.add(started_at - queued_at)
                self._waits_before_start += 1
        else:
            self._unstarted += 1
            if queued_at:
                self._waits.add_since(queued_at)
        if error is not None:
            self._failures[_outcome(error)] += 1

    def read(self) -> Reading:
        durations, waits = self.durations.read(), self._waits.read()
        return Reading(durations, waits, self._waits_before_start, self._unstarted, self._failures.copy())


def _outcome(error: BaseException) -> Outcome:
    for kinds, outcome in _OUTCOMES:
        if isinstance(error, kinds):
            return outcome
    return "error"


def _histogram(timings: Sequence[tuple[Sequence[int], float]], *, zeros: int = 0) -> Histogram:
    rows = [[zeros] + [0] * (len(_BOUNDS_S) - 1), *(counts for counts, _ in timings)]
    counts = itertools.accumulate(map(sum, zip(*rows, strict=True)))
    return Histogram(tuple(zip(_BOUNDS_S, counts, strict=True)), math.fsum(sum_s for _, sum_s in timings))


def summed(counts: Sequence[Reading]) -> CallMetrics:
    duration = _histogram([each.durations for each in counts])
    unqueued = duration.count - sum(each.waits_before_start for each in counts)
    wait = _histogram([each.waits for each in counts], zeros=unqueued)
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
    name: str | None, methods: Mapping[str, Reading], *, in_flight: int = 0, queued: int = 0, restarts: int = 0
) -> Metrics:
    return Metrics(
        name=name,
        methods={method: summed([counts]) for method, counts in methods.items()},
        total=summed(list(methods.values())),
        in_flight=in_flight,
        queued=queued,
        restarts=restarts,
    )
