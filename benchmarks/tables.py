"""What reading a table costs against pyarrow alone, and how time and memory grow at ten times the rows.

Each trial is a new process, and its time leaves out the imports. `load` also holds out rows, fits and encodes.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from common import BenchmarkError, show_progress
from common.command import Parser, count, invocation
from common.tables import Target, print_table, print_targets, target

_BLOCK_ROWS = 100_000
_NUMBERS = 8
_TRIAL = """
import json, re, sys, time
{imports}

def memory(field):
    with open("/proc/self/status") as status:
        return int(re.search(field + r":\\s*(\\d+)", status.read())[1]) << 10

path, before, start = sys.argv[1], memory("VmRSS"), time.perf_counter()
result = {call}
seconds, peak = time.perf_counter() - start, memory("VmHWM") - before
print(json.dumps([seconds, peak, {rows}, float({total})]))
"""
# The imports, the call, and then its number of rows and the sum of its first column.
CONTENDERS = {
    "pyarrow": (
        "import pyarrow.compute, pyarrow.csv, pyarrow.parquet as pq",
        "pyarrow.csv.read_csv(path) if path.endswith('.csv') else pq.ParquetFile(path).read()",
        "len(result)",
        "pyarrow.compute.sum(result['x0']).as_py()",
    ),
    "pandas": (
        "import pandas",
        "(pandas.read_csv if path.endswith('.csv') else pandas.read_parquet)(path)",
        "len(result)",
        "result['x0'].sum()",
    ),
    "pbbackend": (
        "import pyarrow.parquet; from pbbackend.data import load, tables",
        "load(path)",
        "len(result.train_y) + len(result.test_y)",
        "sum((x[:, 0].astype(float) * result.x_scaling[1][0] + result.x_scaling[0][0]).sum() "
        "for x in (result.train_x, result.test_x))",
    ),
}


class Trial(NamedTuple):
    seconds: float
    peak_bytes: float


def write_table(path: Path, rows: int, *, is_mixed: bool) -> float:
    """Returns the sum of its first column. A mixed table also has an id, gaps, and two columns of categories."""
    rng, total = np.random.default_rng(0), 0.0
    with path.open("wb") as file:
        for start in range(0, rows, _BLOCK_ROWS):
            size = min(_BLOCK_ROWS, rows - start)
            numbers = rng.normal(50, 10, (_NUMBERS, size)).round(4)
            columns = {f"x{at}": pa.array(values) for at, values in enumerate(numbers)}
            if is_mixed:
                columns = {"id": pa.array(np.arange(start, start + size))} | columns
                columns["x1"] = pa.array(numbers[1], mask=rng.random(size) < 0.05)
                columns["sector"] = pa.array(["private", "state", "self-employed", "other"]).take(rng.choice(4, size))
                columns["region"] = pa.array(["north", "south", "east"]).take(rng.choice(3, size))
            columns["label"] = pa.array(["healthy", "worn", "broken"]).take(rng.choice(3, size))
            options = pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(columns), file, options)
            total += numbers[0].sum()
    return total


def run_trial(name: str, path: Path, rows: int, total: float) -> Trial:
    imports, call, counted, summed = CONTENDERS[name]
    code = _TRIAL.format(imports=imports, call=call, rows=counted, total=summed)
    ended = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, cwd=path.parent)
    if ended.returncode:
        raise BenchmarkError(f"{name} failed: {ended.stderr.strip()}")
    seconds, peak_bytes, found_rows, found_total = json.loads(ended.stdout)
    if found_rows != rows or abs(found_total - total) > 1e-6 * total:
        raise BenchmarkError(f"{name} read {found_rows:,} rows that sum to {found_total}, not {rows:,} and {total}")
    return Trial(seconds, peak_bytes)


def measure(path: Path, rows: int, kind: str, contenders: list[str], repeats: int) -> dict[str, Trial]:
    """The medians, of trials that take turns."""
    total = write_table(path, rows, is_mixed=kind == "mixed")
    if kind == "parquet":
        text, path = path, path.with_suffix(".parquet")
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(text), path)
        text.unlink()
    trials: dict[str, list[Trial]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name in contenders:
            show_progress(f"{kind}, {rows:,} rows: {name}")
            trials[name].append(run_trial(name, path, rows, total))
    path.unlink()
    return {name: Trial(*map(statistics.median, zip(*found, strict=True))) for name, found in trials.items()}


def targets_of(kind: str, small: dict[str, Trial], large: dict[str, Trial] | None, *, is_full: bool) -> list[Target]:
    ours, found = small.get("pbbackend"), []
    if ours and "pyarrow" in small:
        against = ours.seconds / small["pyarrow"].seconds
        found.append(target(f"{kind}: time against pyarrow alone", "at most", 1.5, against, is_complete=is_full))
    if ours and large:
        for what, first, second in zip(("time", "memory"), ours, large["pbbackend"], strict=True):
            name = f"{kind}: {what} at ten times the rows"
            found.append(target(name, "at most", 10, second / max(first, 1e-9), is_complete=is_full))
    return found


def main() -> None:
    parser = Parser(__doc__)
    parser.add_names("--tables", ["numbers", "mixed", "parquet"])
    parser.add_names("--contenders", CONTENDERS)
    parser.add_argument("--rows", type=count(5_000_000, least=100), default=1_000_000, metavar="N", help="of a table")
    parser.add_argument("--repeats", type=count(), default=5, metavar="N", help="trials of each contender")
    parser.add_argument("--no-growth", action="store_true", help="leave out the tables of ten times the rows")
    parser.add_json()
    options = parser.parse_args()
    with invocation("pyarrow", "pandas", "numpy") as run:
        figures, lines, targets = {}, [], []
        for kind in options.tables:
            path, large = run.folder / "table.csv", None
            small = measure(path, options.rows, kind, options.contenders, options.repeats)
            if not options.no_growth:
                others = [name for name in options.contenders if name != "pandas"]
                large = measure(path, 10 * options.rows, kind, others, min(options.repeats, 3))
            for rows, found in (options.rows, small), (10 * options.rows, large or {}):
                figures[f"{kind}, {rows}"] = {name: trial._asdict() for name, trial in found.items()}
                for name, trial in found.items():
                    lines.append([kind, name, f"{rows:,}", f"{trial.seconds:.3f}", f"{trial.peak_bytes / 1e6:,.0f}"])
            targets += targets_of(kind, small, large, is_full=options.rows >= 1_000_000)
        print_table("Reading a table", ["table", "reader", "rows", "seconds", "peak MB"], lines, text_columns=2)
        print_targets(targets)
        run.finish("Every reader's rows were counted, and a column summed.", options.json, tables=figures)


if __name__ == "__main__":
    main()
