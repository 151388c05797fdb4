"""Reads what a soak left on disk, and gives each check its part."""

import hashlib
import heapq
import json
import struct
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

from pbbackend.tracking import read_metrics
from soakbench import checks
from soakbench.causes import Causes
from soakbench.counters import read_counters, with_fallbacks
from soakbench.plan import CLIENTS_A_ROUND, Plan
from soakbench.run import Observations, undisturbed
from soakbench.writer import POINT_TAG

_EVENT_HEAD = struct.Struct("<QI")  # The length and its checksum. Another checksum follows the event.


def _lines(log: Path, removed: Iterable[Path] = ()) -> Iterator[str]:
    """Files that were moved or deleted take their places among the rotated ones by the time of their last write."""
    rotated = sorted(log.parent.glob(f"{log.name}.*"), key=lambda path: -int(path.suffix[1:]))
    for path in *heapq.merge(rotated, sorted(removed), key=lambda path: path.stat().st_mtime_ns), log:
        with path.open() as file:
            yield from file


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _as_float32(value: float) -> object:
    return struct.unpack("f", struct.pack("f", value))[0]


def _points(run: Path) -> Iterator[tuple[Hashable, object]]:
    """With the values as TensorBoard keeps them."""
    for point in read_metrics(run / "metrics.jsonl"):
        value = _sha256(point.value.read_bytes()) if point.type == "image" else _as_float32(point.value)
        yield (point.site, point.tag, point.step), value


def _events(run: Path) -> Iterator[tuple[Hashable, object]]:
    """TensorBoard's own reader hides a step that comes twice."""
    for path in run.glob("tensorboard/*/events.*"):
        with path.open("rb") as file:
            while head := file.read(_EVENT_HEAD.size):
                event = Event.FromString(file.read(_EVENT_HEAD.unpack(head)[0] + 4)[:-4])
                for each in event.summary.value:
                    value = _sha256(each.image.encoded_image_string) if each.HasField("image") else each.simple_value
                    yield (path.parent.name, each.tag, event.step), value


def judge(plan: Plan, kinds: Sequence[str], observed: Observations) -> dict[str, checks.Verdict]:
    folder, other, kills = plan.folder, undisturbed(plan).folder, observed.kills
    causes = Causes(kills, observed.faults)
    killed = causes.ended_pids()
    printed = [line for each in (plan, undisturbed(plan)) for line in each.errors.read_text().splitlines()]
    host_lines = partial(_lines, plan.host_log, list(plan.removed_logs.glob("*")))
    expected = dict(_points(other / "run"))
    # Both runs could lose the same points, so one series is also counted against the plan.
    visits = sum(point.tag == "visits" for point in read_metrics(folder / "run" / "metrics.jsonl"))
    written = (point for point in read_metrics(folder / "metrics.jsonl") if point.tag == POINT_TAG)
    return {
        "kills": checks.kills_were_made(kills),
        "other faults": checks.faults_were_made(observed.faults, kinds),
        "weights": checks.same_weights(
            *(_sha256((each / "run/model.safetensors").read_bytes()) for each in (folder, other))
        ),
        "records in the host's log": checks.each_once_in_order(
            with_fallbacks(host_lines, printed),
            read_counters(folder, "writer", "client", "predictor", "host"),
            killed,
        ),
        "records in the run's log": checks.each_once_in_order(
            with_fallbacks(partial(_lines, folder / "run/run.log")), read_counters(folder, "client"), killed
        ),
        "writers' points": checks.each_once_in_order(
            ((point.worker, point.step or 0, point.value == point.step) for point in written),
            read_counters(folder, "points"),
            killed,
        ),
        "tasks": checks.every_task(visits, plan.rounds * CLIENTS_A_ROUND),
        "points in metrics.jsonl": checks.same_points(_points(folder / "run"), expected),
        "points in TensorBoard": checks.same_points(_events(folder / "run"), expected),
        "requests": checks.right_answers(
            observed.connections, json.loads((other / "answers.json").read_text()), causes
        ),
        "warnings and errors": checks.every_warning_is_explained(host_lines(), causes),
        "progress bars": checks.few_records_a_bar(
            host_lines(), bars=sum(fault.kind == "progress" for fault in observed.faults)
        ),
        "standard error": checks.only_fallbacks_are_printed(printed, causes),
        **{
            gauge: checks.no_growth(gauge, [sample[gauge] for sample in observed.samples])
            for gauge in checks.ALLOWED_GROWTH
        },
        "processes left": checks.nothing_left(observed.processes_left),
        "left in /dev/shm": checks.nothing_left(observed.segments_left),
    }
