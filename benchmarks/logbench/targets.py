"""The project's targets for the log, each beside what this run measured."""

from collections.abc import Iterator

from common.tables import Target, print_targets, ratio, target
from logbench.messages import MESSAGES
from logbench.plan import CONTENDERS, TARGET_WRITERS, Results, damage_note

FULL_MEMORY_RECORDS = 10_000_000

_PEERS = [key for key, kind in CONTENDERS.items() if kind.role == "peer"]

Cell = tuple[str, int, str]  # A contender, a number of writers and a message.


def _cell(contender: str, writers: int = TARGET_WRITERS, message: str = "args") -> Cell:
    return contender, writers, message


_INSTALL, _NATIVE = _cell("pb-install"), _cell("pb-text")
# The first cell's rate must be at least that many times the second's.
_RATIOS: list[tuple[str, Cell, Cell, float]] = [
    ("Plain logging over QueueHandler", _INSTALL, _cell("queue"), 80),
    ("Plain logging over picologging", _INSTALL, _cell("picologging"), 10),
    ("Plain logging: format= over the text style", _cell("pb-format"), _INSTALL, 0.7),
    ("Plain logging: extra= over % arguments", _cell("pb-install", message="extra"), _INSTALL, 0.5),
    ("Plain logging: an f-string over % arguments", _cell("pb-install", message="fstring"), _INSTALL, 0.5),
    ("pb.get_logger over QueueHandler", _NATIVE, _cell("queue"), 250),
    ("pb.get_logger: extra= over % arguments", _cell("pb-text", message="extra"), _NATIVE, 0.5),
    ("pb.get_logger: an f-string over % arguments", _cell("pb-text", message="fstring"), _NATIVE, 0.5),
    ("pb.get_logger: JSON over text", _cell("pb-json"), _NATIVE, 0.5),
    ("pb.get_logger: 64 writers over 4", _cell("pb-text", writers=64), _NATIVE, 0.5),
    ("pb.Handler over QueueHandler", _cell("pb-handler"), _cell("queue"), 4),
]
DECIDING_CELLS = {*map(_cell, _PEERS), *(cell for _, first, second, _ in _RATIOS for cell in (first, second))}


def _fastest_peer(results: Results, message: str = "args") -> str | None:
    rates = {key: rate for key in _PEERS if (rate := results.rate(key, message=message))}
    return max(rates, key=rates.__getitem__, default=None)


def _throughput(results: Results) -> Iterator[Target]:
    fastest = _fastest_peer(results) or "none run"
    yield target(
        f"Plain logging over the fastest peer ({fastest})",
        "over",
        1,
        ratio(results.rate(*_INSTALL), results.rate(fastest)),
        is_complete=all(map(results.rate, _PEERS)),
    )
    for name, first, second, bound in _RATIOS:
        yield target(name, "at least", bound, ratio(results.rate(*first), results.rate(*second)))


def _calls(results: Results) -> Iterator[Target]:
    for name, ours, other, bound in (
        ("A call with a filter over its cost without pbbackend", "pb-install-filter", "stdlib-filter", 1.1),
        ("A call with another handler over its cost without pbbackend", "pb-install-handler", "stdlib-handler", 1.1),
        ("A call of pb.get_logger over Python's % alone", "pb", "percent", 0.3),
        ("A disabled call after pb.install() over stdlib's", "pb-install-disabled", "stdlib-disabled", 1),
        ("A disabled call of pb.get_logger over stdlib's", "pb-disabled", "stdlib-disabled", 1),
        ("A call into pb.Handler over one into NullHandler", "pb-handler", "null-handler", 1.3),
    ):
        yield target(name, "at most", bound, ratio(results.calls_ns.get(ours), results.calls_ns.get(other)))


def _memory(results: Results) -> Iterator[Target]:
    for key in ("args", "fstring"):
        found = next((each for each in results.memory if each.message == key), None)
        first, last = found.records if found else (FULL_MEMORY_RECORDS // 10, FULL_MEMORY_RECORDS)
        yield target(
            f"Memory growth from {first:,} to {last:,} records, {MESSAGES[key].label}",
            "under",
            1,
            (found.pss_bytes[1] - found.pss_bytes[0]) / (1 << 20) if found else None,
            unit=" MiB",
            is_complete=last >= FULL_MEMORY_RECORDS,
        )


def judge(results: Results) -> list[Target]:
    p99_ms = next((delay.p99_ms for delay in results.delay if delay.contender == "pb-text"), None)
    delivery = target("Delivery at a trickle, p99", "under", 5, p99_ms, unit=" ms")
    return [*_throughput(results), *_calls(results), delivery, *_memory(results)]


def report(results: Results, message: str) -> None:
    """Prints the targets, then the main figures for that message."""
    print_targets(judge(results))
    others = {"queue": "QueueHandler's"}
    if (fastest := _fastest_peer(results, message)) and fastest not in others:
        others[fastest] = f"the fastest peer ({fastest}) at"
    lines = []
    for key, name in ("pb-install", "Plain logging after pb.install()"), ("pb-text", "pb.get_logger"):
        if rate := results.rate(key, message=message):
            parts = [f"{name}, {TARGET_WRITERS} writers: {rate:,.0f} lines a second"]
            for other, whose in others.items():
                if cell := results.cell(other, TARGET_WRITERS, message):
                    figure = f"{cell.lines_per_s:,.0f}{damage_note(cell.damaged_share)}"
                    parts.append(f"{rate / cell.lines_per_s:,.1f} times {whose} {figure}")
            lines.append(f"{'; '.join(parts)}.")
    if lines:
        print("", *lines, sep="\n")
