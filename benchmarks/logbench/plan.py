"""What a run covers, and what it found."""

from dataclasses import dataclass, field
from pathlib import Path

from logbench import ours, peers
from logbench.contender import Contender
from logbench.messages import Message

CONTENDERS: dict[str, type[Contender]] = {
    kind.key: kind
    for kind in (
        ours.Text,
        ours.Json,
        ours.ThroughHandler,
        peers.Queue,
        peers.Loguru,
        peers.Append,
        peers.Picologging,
        peers.Zmq,
        peers.BareWrite,
    )
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    folder: Path
    contenders: list[type[Contender]]
    messages: list[Message]
    writers: list[int]
    seconds: float
    repeats: int
    trickle_records: int
    memory_records: int


@dataclass(frozen=True)
class Rate:
    contender: str
    message: str
    writers: int
    lines_per_s: float  # The median of the trials.
    trials: list[float]


@dataclass(frozen=True)
class Cost:
    contender: str
    message: str
    median_ns: float
    p99_ns: float
    timer_ns: float  # What the timer and the loop add to both.


@dataclass(frozen=True)
class Delay:
    contender: str
    median_ms: float
    p99_ms: float
    max_ms: float


@dataclass(frozen=True)
class Memory:
    message: str
    records: tuple[int, int]
    pss_bytes: tuple[int, int]


@dataclass
class Results:
    throughput: list[Rate] = field(default_factory=list)
    cost: list[Cost] = field(default_factory=list)
    calls_ns: dict[str, float] = field(default_factory=dict)
    delay: list[Delay] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)

    def rate(self, contender: str, writers: int, message: str = "args") -> float | None:
        wanted = contender, writers, message
        return next((r.lines_per_s for r in self.throughput if (r.contender, r.writers, r.message) == wanted), None)
