"""The project's targets for the log, each beside what this run measured."""

from collections.abc import Iterator

from common.tables import Target, print_targets, ratio, target
from logbench.messages import MESSAGES
from logbench.plan import CONTENDERS, Results

FULL_MEMORY_RECORDS = 10_000_000


def _writers(count: int) -> str:
    return "1 writer" if count == 1 else f"{count} writers"


def _throughput(results: Results) -> Iterator[Target]:
    peers = [kind for kind in CONTENDERS.values() if kind.role == "peer"]
    for count in (1, 4):
        text, queue, who = results.rate("pb-text", count), results.rate("queue", count), _writers(count)
        rates = {kind.key: rate for kind in peers if (rate := results.rate(kind.key, count))}
        fastest = max(rates, key=rates.__getitem__, default="none run")
        yield target(f"Text over QueueHandler, {who}", "at least", 150, ratio(text, queue))
        yield target(
            f"Text over the fastest peer ({fastest}), {who}",
            "at least",
            15,
            ratio(text, rates.get(fastest)),
            is_complete=len(rates) == len(peers),
        )
        yield target(f"JSON over text, {who}", "at least", 0.5, ratio(results.rate("pb-json", count), text))
        handler = results.rate("pb-handler", count)
        yield target(f"pb.Handler over QueueHandler, {who}", "at least", 4, ratio(handler, queue))
    yield target("64 writers over 4", "at least", 0.5, ratio(results.rate("pb-text", 64), results.rate("pb-text", 4)))


def _calls(results: Results) -> Iterator[Target]:
    for name, ours, other, relation, bound in (
        ("One call over Python's % alone", "pb", "percent", "under", 0.5),
        ("A disabled call over stdlib's", "pb-disabled", "stdlib-disabled", "at most", 1),
        ("A call into pb.Handler over one into NullHandler", "pb-handler", "null-handler", "at most", 1.3),
    ):
        yield target(name, relation, bound, ratio(results.calls_ns.get(ours), results.calls_ns.get(other)))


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


def report(results: Results) -> None:
    print_targets(judge(results))
    text, queue = results.rate("pb-text", 4), results.rate("queue", 4)
    if text and queue:
        print(f"\nFour writers: {text:,.0f} lines a second, {text / queue:,.0f} times QueueHandler's {queue:,.0f}.")
