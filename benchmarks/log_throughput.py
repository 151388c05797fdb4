"""Compares pbbackend's log with the other ways to log from many processes."""

import argparse
import itertools

from common import BenchmarkError
from common.command import Parser, count, existing_folder, invocation, output_file, positive_number
from logbench import calls, chart, cost, delay, memory, own_message, targets, throughput
from logbench.contender import Contender
from logbench.messages import ARGS, MESSAGES
from logbench.plan import CONTENDERS, TARGET_WRITERS, Plan, Results

_PACKAGES = "loguru", "picologging", "logxide", "spydlog", "bqlog", "pyzmq", "msgpack"

SECTIONS = {
    "throughput": throughput.run,
    "cost": cost.run,
    "calls": calls.run,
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
    add("--writers", type=_writer_counts, metavar="N,M", help="default: 1,4,64 for the main message, and 4 for others")
    add("--seconds", type=positive_number, default=0.4, help="how long a trial should last")
    add("--repeats", type=count(), default=5, metavar="N", help="trials of each figure that a target depends on")
    add("--trickle-records", type=count(10_000), default=300, metavar="N", help="single records, for delay")
    add("--memory-records", type=count(100_000_000), metavar="N", help="memory is read after a tenth and after all")
    add("--dir", type=existing_folder, help="where the logs are written (default: the temporary folder)")
    add("--chart", type=output_file, metavar="FILE", help="also draw the throughput, as .svg or .png")
    parser.add_json()
    own_message.add_flags(parser)
    parser.set_defaults(memory_records=targets.FULL_MEMORY_RECORDS, sections=None, messages=None)
    parser.add_quick(seconds=0.2, repeats=1, trickle_records=50, memory_records=2_000_000)
    options, strays = parser.parse_known_args()
    if strays:
        hint = ". A --message or JSON with spaces needs quotes around it" if options.message is not None else ""
        parser.error(f"unrecognized arguments: {' '.join(strays)}{hint}")
    try:
        own = own_message.from_options(options)
    except ValueError as error:
        parser.error(str(error))
    keys = options.messages or ([] if own else [ARGS.key] if options.quick else MESSAGES)
    options.messages = ([own] if own else []) + [message for key, message in MESSAGES.items() if key in keys]
    options.sections = options.sections or (["throughput", "cost"] if own else list(SECTIONS))
    if options.chart and (options.chart.suffix not in (".svg", ".png") or "throughput" not in options.sections):
        parser.error("--chart needs a file that ends in .svg or .png, and the throughput section")
    return options


def _contenders(options: argparse.Namespace) -> list[type[Contender]]:
    """Those that can take part. Prints why any other cannot."""
    contenders = [CONTENDERS[key] for key in options.contenders if CONTENDERS[key].is_installed()]
    if missing := [key for key in options.contenders if CONTENDERS[key] not in contenders]:
        print(f"left out, because not installed: {', '.join(missing)}", flush=True)
    if not contenders:
        raise BenchmarkError("no contender is installed: `make bench` makes an environment that has them")
    for kind, message in itertools.product(contenders, options.messages):
        if reason := kind.why_not(message):
            print(f"left out for {message.label}: {kind.key}, because {reason}", flush=True)
    if all(kind.why_not(options.messages[0]) for kind in contenders):
        raise BenchmarkError(f"none of these contenders can be measured with {options.messages[0].label}")
    return contenders


def main() -> None:
    options = _parse_options()
    with invocation(*_PACKAGES, under=options.dir) as run:
        plan = Plan(
            folder=run.folder,
            contenders=_contenders(options),
            messages=options.messages,
            writers=options.writers or [1, TARGET_WRITERS, 64],
            other_writers=options.writers or [TARGET_WRITERS],
            seconds=options.seconds,
            repeats=options.repeats,
            trickle_records=options.trickle_records,
            memory_records=options.memory_records,
        )
        results = Results()
        for section in options.sections:
            SECTIONS[section](plan, results)
        targets.report(results, plan.messages[0].key)
        run.finish("Every line was checked.", options.json, **vars(results), targets=targets.judge(results))
        if options.chart:
            caption = f"{run.machine['processor']}; {run.machine['system']}"
            chart.draw(results, plan.messages[0], options.chart, caption=caption)


if __name__ == "__main__":
    main()
