"""What a hub's `flush`, `close` and `stats` return."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Flushed:
    """How a flush or a close went. It is true if every sink has every record that reached the hub.

    `unwritten` counts, for each sink that is short, the records that it has missed since the hub started or is still
    to get. `timed_out` means that the hub or a sink was still behind when the wait ended.
    """

    unwritten: dict[str, int] = field(default_factory=dict)
    timed_out: bool = False

    def __bool__(self) -> bool:
        return not self.unwritten and not self.timed_out


@dataclass(frozen=True)
class Stats:
    """Counts since the hub started. The hub's own notices are not among them."""

    delivered: int = 0  # Taken from the rings and given to the sinks.
    dropped: int = 0  # Found their ring full.
    cut: int = 0  # Delivered, but shortened.
    damaged: int = 0  # Places in the rings that were overwritten.
    unwritten: dict[str, int] = field(default_factory=dict)  # Missed by a sink that failed or stalled.
