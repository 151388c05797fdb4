"""The pairs of calls that targets compare. They take turns in one process, so that all meet the same load."""

import functools
import itertools
import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import pbbackend as pb
from common.tables import print_table
from logbench.messages import ARGS, LOGGER_NAME, MESSAGES, Message
from logbench.ours import Installed, Text, stdlib_logger, with_bound_fields
from logbench.plan import Plan, Results
from logbench.trial import Writer, WriterGroup, trial

_BLOCK_CALLS = 200  # A block takes far longer than reading the clock.
_BLOCKS_A_TURN = 5
_TURNS_A_SECOND = 50  # About: the loops that make LogRecords take nearly all of the time.
_BOUND = MESSAGES["bound"]


class _FormattingHandler(logging.Handler):
    """The least that a handler of the program's own does."""

    def emit(self, record: logging.LogRecord) -> None:
        self.format(record)


def _plain(name: str = LOGGER_NAME) -> logging.Logger:
    log = logging.getLogger(name)
    log.setLevel(logging.INFO)
    return log


def _filtered() -> logging.Logger:
    """It has no handler, so without pbbackend the record is written nowhere."""
    log = _plain("filtered")
    if not log.filters:
        log.addFilter(lambda record: True)
    return log


def _handled() -> logging.Logger:
    log = _plain("handled")
    if not log.handlers:
        log.addHandler(_FormattingHandler())
    return log


def _null() -> logging.Logger:
    return stdlib_logger(logging.NullHandler(), "null")


@dataclass(frozen=True)
class _Call:
    key: str
    label: str
    make_logger: Callable[[], object]
    statement: str = ARGS.call()
    message: Message = ARGS
    is_installed: bool = False  # Whether it is timed after pb.install().
    writes: bool = False  # A line, which is checked.


def _after_install(key: str, label: str, make_logger: Callable[[], object], message: Message = ARGS) -> _Call:
    return _Call(key, f"pb.install(): {label}", make_logger, message=message, is_installed=True, writes=True)


_DISABLED = ARGS.call(method="debug")
_CALLS = [
    _after_install("pb-install", "log.info", _plain),
    _Call("pb", "pb.get_logger: log.info", lambda: pb.get_logger("native"), writes=True),
    _Call("percent", "Python's % alone", object, ARGS.formatting()),
    _Call("pb-install-disabled", "pb.install(): a disabled level", _plain, _DISABLED, is_installed=True),
    _Call("pb-disabled", "pb.get_logger: a disabled level", lambda: pb.get_logger("native"), _DISABLED),
    _Call("stdlib-disabled", "stdlib: a disabled level", _plain, _DISABLED),
    _after_install("pb-install-adapter", "a LoggerAdapter", lambda: with_bound_fields(_plain(), _BOUND), _BOUND),
    _Call(
        "stdlib-adapter",
        "stdlib: a LoggerAdapter, into NullHandler",
        lambda: with_bound_fields(_null(), _BOUND),
        message=_BOUND,
    ),
    _after_install("pb-install-filter", "a filter", _filtered),
    _Call("stdlib-filter", "stdlib: a filter, and no output", _filtered),
    _after_install("pb-install-handler", "another handler", _handled),
    _Call("stdlib-handler", "stdlib: that handler alone", _handled),
    _Call("pb-handler", "logging into pb.Handler", lambda: stdlib_logger(pb.Handler(), "forwarded"), writes=True),
    _Call("null-handler", "logging into NullHandler", _null),
]
_EMPTY = _Call("loop", "the empty loop, already subtracted", object, "pass")


def _calls(message: Message | None = None) -> list[_Call]:
    """Those that this version of pbbackend has, with that message if one is given."""
    calls = [call for call in _CALLS if Installed.is_installed() or not call.is_installed]
    return [*(call for call in calls if message in (None, call.message)), _EMPTY]


def _time_blocks(writer: Writer) -> Callable[[], dict[str, float]]:
    message = writer.contender.message
    calls = _calls(message)
    # Each has a loop of its own, since the interpreter adapts a call to what it last called.
    loops = {call.key: functools.partial(message.compile(call.statement), call.make_logger()) for call in calls}
    blocks_ns: dict[str, list[int]] = {call.key: [] for call in calls}

    def take_turns(chosen: list[_Call], done: int) -> int:
        for call, _ in itertools.product(chosen, range(_BLOCKS_A_TURN)):
            loop, values = loops[call.key], list(message.values(done, _BLOCK_CALLS))
            started = time.perf_counter_ns()
            loop(values)
            blocks_ns[call.key].append(time.perf_counter_ns() - started)
            done += _BLOCK_CALLS if call.writes else 0
        return done

    def measure() -> dict[str, float]:
        done = writer.done
        while done < writer.done + writer.count:
            done = take_turns([call for call in calls if not call.is_installed], done)
            if installed := [call for call in calls if call.is_installed]:
                pb.install()
                done = take_turns(installed, done)
                pb.uninstall()
        calls_ns = {key: statistics.median(each) / _BLOCK_CALLS for key, each in blocks_ns.items()}
        return {key: each - (0 if key == _EMPTY.key else calls_ns[_EMPTY.key]) for key, each in calls_ns.items()}

    return measure


def run(plan: Plan, results: Results) -> None:
    def measure(group: WriterGroup, records: int) -> dict[str, float]:
        return dict(group.burst(records, _time_blocks).results[0])

    turns = max(round(plan.seconds * _TURNS_A_SECOND), 1)
    for message in _BOUND, ARGS:  # A trial's lines must all have the same fields.
        if records := turns * _BLOCKS_A_TURN * _BLOCK_CALLS * sum(call.writes for call in _calls(message)):
            job = functools.partial(measure, records=records)
            trials = [trial(plan.folder, Text, message, 1, job).result for _ in range(plan.repeats)]
            results.calls_ns |= {key: statistics.median(each[key] for each in trials) for key in trials[0]}
    rows = ([call.label, f"{results.calls_ns[call.key]:,.1f}"] for call in _calls() if call.key in results.calls_ns)
    print_table(f"Calls side by side, with {ARGS.label}, timed in blocks of {_BLOCK_CALLS}", ["", "ns a call"], rows)
