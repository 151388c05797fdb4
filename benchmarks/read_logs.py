"""Measures the CPU time of `pbbackend logs` on a JSON log, beside a Python loop that only parses each line."""

import filecmp
import random
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pbbackend as pb
from common import BenchmarkError, show_progress
from common.command import Parser, count, invocation
from common.tables import print_table

_PARSE_ONLY = "import json, sys\nfor line in open(sys.argv[1], encoding='utf-8'): json.loads(line)"
_CLIENTS = 10


@dataclass(frozen=True)
class Row:
    flags: tuple[str, ...]
    passes: Callable[[int], bool]  # For a record's number.
    is_new: bool = False  # The first release lacks the flag.
    needs_fields: bool = False


def _rows(records: int) -> list[Row]:
    return [
        Row((), lambda _: True),
        Row(("--json",), lambda _: True),
        Row(("--level", "WARNING"), lambda number: number % 100 == 0),
        Row(("--grep", "slow"), lambda number: number % 100 == 0),
        Row(("--client", "3", "--json"), lambda number: number % _CLIENTS == 3, needs_fields=True),
        Row(("--field", "client=3"), lambda number: number % _CLIENTS == 3, is_new=True, needs_fields=True),
        Row(("--since", "1d"), lambda _: True, is_new=True),
        Row(("--tail", "10"), lambda number: number >= records - 10, is_new=True),
    ]


def _write_logs(folder: Path, records: int, *, with_fields: bool) -> None:
    """The same records as JSON and as text, which is what the command must print."""
    log, chance = pb.get_logger("app.train"), random.Random(1)
    with pb.LogHub([pb.JsonSink(folder / "log.jsonl"), pb.FileSink(folder / "run.log")]):
        for number in range(records):
            fields = {"client": number % _CLIENTS, "peer": "a b", "delay_s": chance.random()} if with_fields else None
            if number % 100:
                log.info("step %d loss %.4f", number, chance.random(), extra=fields)
            else:
                log.warning("step %d is slow", number, extra=fields)


def _cpu_s(command: list[str], folder: Path) -> float:
    """With the process's start. It runs in the folder, so that it imports its own Python's pbbackend."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with (folder / "printed").open("wb") as printed:
        done = subprocess.run(command, cwd=folder, stdout=printed, stderr=subprocess.PIPE, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode or done.stderr:
        raise BenchmarkError(f"{' '.join(command)} ended with {done.returncode}: {done.stderr}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _measure(row: Row, folder: Path, pythons: list[str], repeats: int) -> list[float]:
    """The median for each Python. They take turns."""
    source = folder / ("log.jsonl" if "--json" in row.flags else "run.log")
    with source.open("rb") as lines, (folder / "expected").open("wb") as expected:
        expected.writelines(line for number, line in enumerate(lines) if row.passes(number))
    times_s: list[list[float]] = [[] for _ in pythons]
    for _ in range(repeats):
        for python, times in zip(pythons, times_s, strict=True):
            times.append(_cpu_s([python, "-m", "pbbackend", "logs", ".", *row.flags], folder))
            filecmp.clear_cache()
            if not filecmp.cmp(folder / "printed", folder / "expected", shallow=False):
                raise BenchmarkError(f"{python} printed other lines for {' '.join(row.flags) or 'the whole log'}")
    return list(map(statistics.median, times_s))


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--records", type=count(100_000_000), default=1_000_000, metavar="N", help="in each log")
    parser.add_argument("--repeats", type=count(), default=3, metavar="N", help="trials of each figure")
    parser.add_argument("--against", type=Path, metavar="PYTHON", help="also measure the pbbackend of this Python")
    parser.add_names("--logs", ["plain", "fields"])
    parser.add_json()
    parser.add_quick(records=200_000, repeats=1)
    options = parser.parse_args()
    if options.against and not options.against.is_file():
        parser.error(f"{options.against} is not a file")
    pythons = [sys.executable, *([str(options.against.absolute())] if options.against else [])]
    with invocation() as run:
        figures: dict[str, dict[str, list[float]]] = {}
        for name in options.logs:
            (folder := run.folder / name).mkdir()
            _write_logs(folder, options.records, with_fields=name == "fields")
            parsing = [sys.executable, "-c", _PARSE_ONLY, "log.jsonl"]
            times_s = {"json.loads alone": [statistics.median(_cpu_s(parsing, folder) for _ in range(options.repeats))]}
            for row in _rows(options.records):
                if name == "fields" or not row.needs_fields:
                    show_progress(label := " ".join(["logs", *row.flags]))
                    times_s[label] = _measure(row, folder, pythons[:1] if row.is_new else pythons, options.repeats)
            size_mb = (folder / "log.jsonl").stat().st_size / 1e6
            header = ["", "CPU, s", *(["the other, s", "times as fast"] if options.against else [])]
            table = [
                [label, f"{own_s:.2f}", *([f"{other[0]:.2f}", f"{other[0] / own_s:.1f}"] if other else ["", ""])]
                for label, (own_s, *other) in times_s.items()
            ]
            title = f"{options.records:,} records ({name}), {size_mb:,.0f} MB"
            print_table(title, header, (cells[: len(header)] for cells in table))
            figures[name] = times_s
        run.finish("Every printed line was checked.", options.json, cpu_s=figures)


if __name__ == "__main__":
    main()
