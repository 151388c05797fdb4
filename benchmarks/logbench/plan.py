"""What a run covers, and what it found."""

from dataclasses import dataclass, field
from pathlib import Path

from logbench import native_peers, ours, peers
from logbench.contender import Contender
from logbench.messages import Message

TARGET_WRITERS = 4

CONTENDERS: dict[str, type[Contender]] = {
    kind.key: kind
    for kind in (
        ours.Installed,
        ours.Formatted,
        ours.Redacted,
        ours.BasicConfig,
        ours.Text,
        ours.Json,
        ours.ThroughHandler,
        peers.Queue,
        peers.Loguru,
        peers.BasicConfig,
        peers.Append,
        peers.Picologging,
        native_peers.Logxide,
        native_peers.Spdlog,
        native_peers.Bqlog,
        peers.Zmq,
        peers.BareWrite,
    )
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    folder: Path
    contenders: list[type[Contender]]
    messages: list[Message]  # The first is the main one.
    writers: list[int]  # For the main message.
    other_writers: list[int]  # For the others.
    seconds: float
    repeats: int
    trickle_records: int
    memory_records: int

    def able(self, message: Message) -> list[type[Contender]]:
        return [kind for kind in self.contenders if not kind.why_not(message)]


@dataclass(frozen=True)
class Rate:
    contender: str
    message: str
    writers: int
    lines_per_s: float  # The median of the trials.
    trials: list[float]
    damaged_share: float = 0  # Of the trials' records, those that were torn, missing or wrong.


@dataclass(frozen=True)
class Cost:
    contender: str
    message: str
    median_ns: float
    p99_ns: float
    timer_ns: float  # What the timer and the loop add to both.
    damaged_share: float


@dataclass(frozen=True)
class Delay:
    contender: str
    median_ms: float
    p99_ms: float
    max_ms: float
    damaged_share: float


@dataclass(frozen=True)
class Memory:
    message: str
    records: tuple[int, int]
    pss_bytes: tuple[int, int]


def damage_note(share: float) -> str:
    """What follows a figure in a table."""
    return f" ({share * 100:.3g}% damaged)" if share else ""


@dataclass
class Results:
    throughput: list[Rate] = field(default_factory=list)
    cost: list[Cost] = field(default_factory=list)
    calls_ns: dict[str, float] = field(default_factory=dict)
    delay: list[Delay] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)

    def cell(self, contender: str, writers: int, message: str) -> Rate | None:
        wanted = contender, writers, message
        return next((each for each in self.throughput if (each.contender, each.writers, each.message) == wanted), None)

    def rate(self, contender: str, writers: int = TARGET_WRITERS, message: str = "args") -> float | None:
        return found.lines_per_s if (found := self.cell(contender, writers, message)) else None
