"""Measures each promised reaction time, and compares it with its limit. Exits with 1 if any is past it.

Run it on a quiet machine: the tests check the same behaviours, but leave the upper bounds on time to this.
"""

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from reactionbench import limits, log, pool

from common import BenchmarkError, in_child, process_tree, show_progress
from common.command import Parser, invocation
from common.tables import print_targets, target


@dataclass(frozen=True)
class Row:
    label: str
    measure: Callable[[], float]
    limit: float
    unit: str = " s"


ROWS = {
    "dead-stub": Row("A call fails when its stub dies", pool.dead_stub, 1),
    "stub-child": Row("A killed stub's child ends", pool.child_of_killed_stub, 3),
    "killed-host": Row("A killed host's descendants end", partial(pool.signalled_host, signal.SIGKILL), 3),
    "ctrl-c": Row("After Ctrl-C, a host and its stubs end", partial(pool.signalled_host, signal.SIGINT), 6),
    "sigterm": Row("After SIGTERM, a host and its stubs end", partial(pool.signalled_host, signal.SIGTERM), 6),
    "waiting-call": Row("A queued call with timeout_s=0.1 fails", partial(pool.waiting_call, timeout_s=0.1), 2),
    "waiting-future": Row("A queued future with timeout_s=0.1 fails", partial(pool.waiting_future, timeout_s=0.1), 2),
    "sleeping-call": Row("A sleeping call with timeout_s=1 fails", partial(pool.running_call, "sleep", timeout_s=1), 2),
    "running-call": Row(
        "A call that blocks signals, with timeout_s=1, fails", partial(pool.running_call, "hang", timeout_s=1), 3.5
    ),
    "close-calls": Row("pool.close(1), with four hanging calls", partial(pool.close_in_calls, timeout_s=1), 3.5),
    "close-finalize": Row(
        "pool.close(0.3), with a hanging finalize", partial(pool.close_in_finalize, timeout_s=0.3), 5
    ),
    "close-initialize": Row("pool.close(), with a hanging initialize", pool.close_in_initialize, 10),
    "idle-pool": Row("Share of a core for an idle hub and eight stubs", pool.idle_percent, 1, "%"),
    "idle-hub": Row("Wake-ups of an idle hub", log.idle_wake_ups, 10, " a second"),
    "flush": Row("hub.flush(0.5), with a hanging sink", partial(log.hung_sink, "flush", timeout_s=0.5), 1),
    "close-hub": Row("hub.close(0.5), with a hanging sink", partial(log.hung_sink, "close", timeout_s=0.5), 1),
    "dead-hub": Row("A writer notices a dead hub", partial(log.dead_hub, ring_is_full=False), 0.4),
    "dead-hub-full": Row("A writer with a full ring notices a dead hub", partial(log.dead_hub, ring_is_full=True), 0.4),
    "point": Row("A tracked point is in the metrics file", log.point_in_file, 0.75),
    "outage": Row("A round while MLflow hangs, over one with no tracker", log.tracker_outage, 1.2, "x"),
    "full-queue": Row("A call past max_queue is refused", pool.full_queue, 0.1),
    "large-config": Row("A config of 1 GiB is refused", limits.large_config, 1),
    "nested-config": Row("A key of 100,000 parts is refused", limits.nested_config, 1),
    "large-array": Row("An IDX file of 31 GB is refused", limits.large_array, 1),
    "large-csv": Row("A CSV that unpacks to 5 GiB is refused", limits.large_csv, 5),
}


def _measure(row: Row, folder: Path) -> float:
    """Runs in a process of its own, and leaves no other behind."""
    folder.mkdir()
    os.chdir(folder)
    process_tree.adopt_orphans()
    try:
        return row.measure()
    except BenchmarkError as error:
        raise BenchmarkError(f"{row.label}: {error}") from None
    finally:
        process_tree.end_descendants()


def main() -> int:
    parser = Parser(__doc__)
    parser.add_names("--rows", ROWS)
    parser.add_json()
    options = parser.parse_args()
    with invocation("torch", "mlflow") as run:
        targets = []
        try:
            for key in options.rows:
                show_progress((row := ROWS[key]).label)
                measured = in_child(partial(_measure, row, run.folder / key))
                targets.append(target(row.label, "under", row.limit, measured, unit=row.unit))
        finally:
            print_targets(targets)  # Also those before a row that failed.
        run.finish("Every outcome was checked.", options.json, targets=targets)
    return 0 if all(each.met for each in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
