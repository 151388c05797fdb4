"""Compares pbbackend's log with the other ways to log from many processes."""

import argparse

from common import BenchmarkError
from common.command import Parser, count, existing_folder, invocation, output_file, positive_number
from logbench import chart, cost, delay, memory, targets, throughput
from logbench.messages import MESSAGES
from logbench.plan import CONTENDERS, Plan, Results

SECTIONS = {
    "throughput": throughput.run,
    "cost": cost.run_cost,
    "calls": cost.run_calls,
    "delay": delay.run,
    "memory": memory.run,
}


def _writer_counts(text: str) -> list[int]:
    return sorted(set(map(count(512), text.split(","))))


def _parse_options() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    for flag, known in ("--sections", SECTIONS), ("--contenders", CONTENDERS), ("--messages", MESSAGES):
        parser.add_names(flag, known)
    add("--writers", type=_writer_counts, default="1,4,16,64", metavar="N,M", help="numbers of writing processes")
    add("--seconds", type=positive_number, default=0.4, help="how long a trial should last")
    add("--repeats", type=count(), default=5, metavar="N", help="trials of each figure that a target depends on")
    add("--trickle-records", type=count(10_000), default=300, metavar="N", help="single records, for delay")
    add("--memory-records", type=count(100_000_000), metavar="N", help="memory is read after a tenth and after all")
    add("--dir", type=existing_folder, help="where the logs are written (default: the temporary folder)")
    add("--chart", type=output_file, metavar="FILE", help="also draw the throughput, as .svg or .png")
    parser.add_json()
    parser.set_defaults(memory_records=targets.FULL_MEMORY_RECORDS)
    parser.add_quick(
        messages=["args"], writers=[1, 4, 64], seconds=0.2, repeats=1, trickle_records=50, memory_records=2_000_000
    )
    options = parser.parse_args()
    if options.chart and (options.chart.suffix not in (".svg", ".png") or "throughput" not in options.sections):
        parser.error("--chart needs a file that ends in .svg or .png, and the throughput section")
    return options


def main() -> None:
    options = _parse_options()
    with invocation("loguru", "picologging", "pyzmq", "msgpack", under=options.dir) as run:
        contenders = [CONTENDERS[key] for key in options.contenders if CONTENDERS[key].is_installed()]
        if missing := [key for key in options.contenders if CONTENDERS[key] not in contenders]:
            print(f"left out, because not installed: {', '.join(missing)}", flush=True)
        if not contenders:
            raise BenchmarkError("no contender is installed: pip install -e '.[bench]'")
        plan = Plan(
            folder=run.folder,
            contenders=contenders,
            messages=[MESSAGES[key] for key in options.messages],
            writers=options.writers,
            seconds=options.seconds,
            repeats=options.repeats,
            trickle_records=options.trickle_records,
            memory_records=options.memory_records,
        )
        results = Results()
        for section in options.sections:
            SECTIONS[section](plan, results)
        targets.report(results)
        run.finish("Every line was checked.", options.json, **vars(results), targets=targets.judge(results))
        if options.chart:
            chart.draw(results, options.chart, caption=f"{run.machine['processor']}; {run.machine['system']}")


if __name__ == "__main__":
    main()
