"""What must hold at the end. Each check gets plain data, and says what it found and what is wrong with it."""

import json
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from common import percentile
from soakbench.causes import Causes
from soakbench.counters import pid_of
from soakbench.faults import Fault
from soakbench.killer import Kill
from soakbench.load import Reply

_WARM_UP_SHARE = 0.25
_LEAST_SAMPLES = 240
_PERCENTILE = 90  # The median follows how many of the processes are still starting.
# How far the last third may lie above the first. Stubs and writers come and go in the tree.
ALLOWED_GROWTH = {
    "host's PSS, MiB": 3,
    "host's descriptors": 2,
    "host's threads": 0,
    "tree's PSS, MiB": 12,
    "tree's descriptors": 8,
    "tree's threads": 1,
}
_WARNING_OR_WORSE = re.compile(r"(\S+) (?:WARNING|ERROR|CRITICAL) ")
_PROGRESS = re.compile(r"progress (\w+) (\d+)/(\d+)$")
_RECORDS_A_BAR = 5


@dataclass(frozen=True)
class Verdict:
    found: str
    problems: Sequence[str] = ()


def kills_were_made(kills: Iterable[Kill]) -> Verdict:
    counts = Counter(kill.kind for kill in kills)
    missing = [kind for kind in ("training", "serving", "writer") if not any(each.startswith(kind) for each in counts)]
    found = ", ".join(f"{count:,} {kind}s" for kind, count in sorted(counts.items()))
    return Verdict(found, [f"no {kind} process was killed" for kind in missing])


def faults_were_made(faults: Iterable[Fault], kinds: Iterable[str]) -> Verdict:
    counts = Counter(fault.kind for fault in faults)
    found = ", ".join(f"{counts[kind]:,} {kind}" for kind in kinds)
    return Verdict(found, [f"there was no {kind} fault" for kind in kinds if not counts[kind]])


def same_weights(disturbed: str, undisturbed: str) -> Verdict:
    problems = [] if disturbed == undisturbed else [f"the hash is {disturbed}, but undisturbed it is {undisturbed}"]
    return Verdict(f"SHA-256 {disturbed[:16]}", problems)


def each_once_in_order(
    records: Iterable[tuple[str, int, bool]], returned: Mapping[str, int], killed: Collection[int]
) -> Verdict:
    """A killed process may have one record more than its calls that returned: that of the call under way."""
    due: Counter[str] = Counter()
    problems = []
    for name, number, is_whole in records:
        if not is_whole:
            problems.append(f"number {number} of {name} is damaged")
        if number < due[name]:
            problems.append(f"number {number} of {name} is doubled or late")
        elif number > due[name]:
            problems.append(f"numbers {due[name]} to {number - 1} of {name} are lost or late")
        due[name] = max(due[name], number + 1)
    under_way = 0
    for name in returned.keys() | due.keys():
        extra = due[name] - returned.get(name, 0)
        if extra == 1 and pid_of(name) in killed:
            under_way += 1
        elif extra:
            problems.append(f"{returned.get(name, 0)} calls of {name} returned, but there are {due[name]} records")
    if not due:
        problems.append("there are no records")
    return Verdict(f"{due.total():,} of {len(due):,} processes; {under_way:,} were in a call that was killed", problems)


def same_points(points: Iterable[tuple[Hashable, object]], expected: Mapping[Hashable, object]) -> Verdict:
    """A point is a place (site, tag and step) and the value there."""
    seen: set[Hashable] = set()
    problems = []
    for place, value in points:
        if place in seen:
            problems.append(f"{place} is doubled")
        elif place not in expected or value != expected[place]:
            problems.append(f"{place} is {value}, but undisturbed it is {expected.get(place)}")
        seen.add(place)
    problems += [f"{place} is lost" for place in expected if place not in seen]
    return Verdict(f"{len(seen):,}", problems if seen else ["there are no points"])


def every_task(tracked: int, planned: int) -> Verdict:
    return Verdict(f"{tracked:,}", [] if tracked == planned else [f"{planned} ran, but {tracked} have their point"])


def right_answers(connections: Iterable[Sequence[Reply]], answers: Sequence[Sequence[str]], causes: Causes) -> Verdict:
    """`answers` is by version and input_id. An error must name a cause that came since its connection's last reply."""
    right, refused, problems = 0, 0, []
    for replies in connections:
        version, since = 0, 0.0
        for reply in replies:
            if reply.status == 200:
                answer = json.loads(reply.body)
                may_go_back = causes.has_fault("resume", since=since, until=reply.at)
                if not (0 if may_go_back else version) <= answer["version"] < len(answers):
                    problems.append(f"version {answer['version']} answered after version {version}")
                elif answer["digest"] != answers[answer["version"]][reply.input_id]:
                    problems.append(f"version {answer['version']} gave a wrong answer for input {reply.input_id}")
                right, version = right + 1, 0 if may_go_back else answer["version"]
            elif reply.status == 503 and causes.explain_refusal(reply.body, since=since, until=reply.at):
                refused += 1
            else:
                problems.append(f"no fault explains status {reply.status}: {reply.body}")
            since = reply.at
    found = f"{right:,} answers, and {refused:,} errors that name a fault"
    return Verdict(found, problems if right else [*problems, "no request was answered"])


def every_warning_is_explained(lines: Iterable[str], causes: Causes) -> Verdict:
    warnings = [
        (line.rstrip(), datetime.fromisoformat(found[1]).timestamp())
        for line in lines
        if (found := _WARNING_OR_WORSE.match(line))
    ]
    retries = sum("trying client" in line for line, _ in warnings)
    problems = [f"no fault explains: {line}" for line, at in warnings if not causes.explain_record(line, at)]
    return Verdict(f"{len(warnings):,}, of which {retries:,} for clients tried again", problems)


def few_records_a_bar(lines: Iterable[str], *, bars: int) -> Verdict:
    """A bar whose stub was killed is drawn again, with another token."""
    drawn = [found for line in lines if not line.startswith(" ") and (found := _PROGRESS.search(line))]
    records, finished = Counter(found[1] for found in drawn), {found[1] for found in drawn if found[2] == found[3]}
    problems = [f"bar {token} took {count} records" for token, count in records.items() if count > _RECORDS_A_BAR]
    if len(finished) < bars:
        problems.append(f"{bars} bars were finished, but the log has the end of {len(finished)}")
    return Verdict(f"{len(drawn):,} records for {len(records):,} bars", problems)


def only_fallbacks_are_printed(lines: Sequence[str], causes: Causes) -> Verdict:
    problems = [f"no fault explains: {line}" for line in lines if not causes.explain_fallback(line)]
    return Verdict(f"{len(lines):,} lines", problems)


def no_growth(gauge: str, values: Sequence[float]) -> Verdict:
    if len(values) < _LEAST_SAMPLES:
        return Verdict(f"not judged: {len(values)} samples of the {_LEAST_SAMPLES} that it takes")
    warm = values[int(len(values) * _WARM_UP_SHARE) :]
    third = len(warm) // 3
    first, middle, last = (percentile(part, _PERCENTILE) for part in (warm[:third], warm[third:-third], warm[-third:]))
    allowed = ALLOWED_GROWTH[gauge]
    problems = [f"it grew by {last - first:.1f}, and {allowed} is allowed"] if last - first > allowed else []
    return Verdict(", ".join(f"{round(value, 1):g}" for value in (first, middle, last)), problems)


def nothing_left(things: Sequence[object]) -> Verdict:
    return Verdict(str(len(things)), [f"{thing} is left" for thing in things])
