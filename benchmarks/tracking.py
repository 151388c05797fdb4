"""What `add_scalar` costs its caller, against torch's SummaryWriter, and what it adds to a federation's round."""

import csv
import importlib
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.tensorboard import SummaryWriter

import pbbackend as pb
from common import BenchmarkError
from common.command import Parser, count, invocation
from common.tables import print_table
from pbbackend.federation import Config, Federation
from pbbackend.tracking import MetricsSink, TBWriter, TensorBoardReceiver, read_metrics
from pbbackend.training import Callback

if TYPE_CHECKING:
    from pbbackend.training import Context

EXAMPLE = Path(__file__).parents[1] / "examples" / "fashion_mnist.toml"

Trial = Callable[[Path, int], float]  # Takes a folder and a number of calls, and returns seconds a call.


def time_calls(writer: Any, calls: int) -> float:
    writer.add_scalar("warm-up", 0.0, 0)
    start = time.perf_counter()
    for step in range(calls):
        writer.add_scalar("loss", step * 0.5, step)
    return (time.perf_counter() - start) / calls


def check(found: list[tuple[int | None, float]], calls: int) -> None:
    if found != [(step, step * 0.5) for step in range(calls)]:
        raise BenchmarkError(f"wrote {calls:,} points, and read back {len(found):,} that differ from them")


def check_events(folder: Path, calls: int) -> None:
    reader = importlib.import_module("tensorboard.backend.event_processing.event_accumulator")
    scalars = reader.EventAccumulator(str(folder), {"scalars": 0}).Reload().Scalars("loss")
    check([(each.step, each.value) for each in scalars], calls)


def with_metrics_sink(folder: Path, calls: int) -> float:
    with pb.LogHub([MetricsSink(folder / "metrics.jsonl")]):
        seconds = time_calls(TBWriter(), calls)
    check([(each.step, each.value) for each in read_metrics(folder / "metrics.jsonl") if each.tag == "loss"], calls)
    return seconds


def with_receiver(folder: Path, calls: int) -> float:
    with pb.LogHub([MetricsSink(folder / "metrics.jsonl", [TensorBoardReceiver(folder)])]):
        seconds = time_calls(TBWriter(), calls)
    check_events(folder / "server", calls)
    return seconds


def with_torch(max_queue: int) -> Trial:
    def trial(folder: Path, calls: int) -> float:
        with SummaryWriter(str(folder), max_queue=max_queue) as writer:
            seconds = time_calls(writer, calls)
        check_events(folder, calls)
        return seconds

    return trial


CONTENDERS: dict[str, tuple[str, Trial]] = {
    "pb": ("TBWriter, MetricsSink", with_metrics_sink),
    "pb-receiver": ("TBWriter, MetricsSink and TensorBoardReceiver", with_receiver),
    "torch": ("torch SummaryWriter", with_torch(10)),
    "torch-queue": ("torch SummaryWriter, a queue that never fills", with_torch(1 << 30)),
}


def compare_calls(keys: list[str], calls: int, repeats: int) -> dict[str, float]:
    """Returns the median seconds a call of each contender. The table's ratios are to the first."""
    seconds: dict[str, list[float]] = {key: [] for key in keys}
    for key in keys * repeats:
        with tempfile.TemporaryDirectory() as folder:
            seconds[key].append(CONTENDERS[key][1](Path(folder), calls))
    medians = {key: statistics.median(each) for key, each in seconds.items()}
    rows = [
        [CONTENDERS[key][0], f"{each * 1e6:.2f}", f"{each / medians[keys[0]]:.1f}"] for key, each in medians.items()
    ]
    print_table(f"add_scalar: the median of {repeats} runs of {calls:,} calls", ["writer", "µs a call", "ratio"], rows)
    return medians


def is_tracked(round: int) -> bool:
    return round % 4 in (1, 2)


class ScalarOnEveryBatch(Callback):
    def on_train_start(self, context: "Context") -> None:
        self.writer = TBWriter() if is_tracked(context.round) else None

    def on_batch_end(self, context: "Context") -> None:
        if self.writer is not None:
            self.writer.add_scalar("batch", context.metrics["loss"], context.global_step)


def compare_rounds(overrides: list[str], rounds: int) -> dict[str, float]:
    """Rounds with and without scalars alternate in one run, so that a change in the machine's speed meets both."""
    config = Config.load(EXAMPLE, [f"train.rounds={rounds}", f"train.eval_every={rounds}", *overrides])
    with tempfile.TemporaryDirectory() as folder:
        Federation(config, out=folder, client_callbacks=[ScalarOnEveryBatch()]).run()
        with Path(folder, "history.csv").open() as history:
            ends = [float(row["wall_s"]) for row in csv.DictReader(history)]
        points = Counter(point.round for point in read_metrics(Path(folder, "metrics.jsonl")) if point.tag == "batch")
    if set(points) != set(filter(is_tracked, range(1, rounds + 1))):
        raise BenchmarkError("the metrics file misses points")
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for round in range(3, rounds):  # Without the warm-up, and the last round's evaluation.
        seconds[is_tracked(round)].append(ends[round - 1] - ends[round - 2])
    plain, tracked = (statistics.median(each) for each in seconds.values())
    row = [f"{plain * 1e3:.1f}", f"{tracked * 1e3:.1f}", f"{tracked / plain - 1:+.1%}"]
    title = f"A round of {EXAMPLE.name}, with {min(points.values())} scalars: the medians of {rounds} rounds"
    print_table(title, ["ms without", "ms with a scalar on every batch", "change"], [row], text_columns=0)
    return {"plain": plain, "tracked": tracked}


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    parser.add_names("--sections", ["calls", "rounds"])
    parser.add_names("--contenders", CONTENDERS)
    add("--calls", type=count(1_000_000), default=20_000, metavar="N", help="calls in a trial")
    add("--repeats", type=count(), default=5, metavar="N", help="trials of each contender")
    add("--rounds", type=count(100_000, least=6), default=400, metavar="N", help="rounds of the federation")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="such as data.source=FOLDER")
    parser.add_json()
    options = parser.parse_args()
    with invocation("torch", "tensorboard") as run:
        figures = {}
        if "calls" in options.sections:
            figures["call_s"] = compare_calls(options.contenders, options.calls, options.repeats)
        if "rounds" in options.sections:
            figures["round_s"] = compare_rounds(options.set, options.rounds)
        run.finish("Every point was read back.", options.json, **figures)


if __name__ == "__main__":
    main()
