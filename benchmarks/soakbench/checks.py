"""What must hold at the end. Each check gets plain data, and says what it found and what is wrong with it."""

import json
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from common import percentile
from soakbench.counters import pid_of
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
_WARNING_OR_WORSE = re.compile(r"\S+ (?:WARNING|ERROR|CRITICAL) ")
_STUB_KILLED = re.compile(r"stub-\d+ \(pid (\d+)\) was killed by SIGKILL")
_FORK_SERVER_KILLED = re.compile(r"stub-\d+ (?:\(pid \d+\) )?ended with its [a-z ]+, which was killed by SIGKILL")


@dataclass(frozen=True)
class Verdict:
    found: str
    faults: Sequence[str] = ()


def kills_were_made(kills: Iterable[Kill]) -> Verdict:
    counts = Counter(kill.kind for kill in kills)
    missing = [kind for kind in ("training", "serving", "writer") if not any(each.startswith(kind) for each in counts)]
    found = ", ".join(f"{count:,} {kind}s" for kind, count in sorted(counts.items()))
    return Verdict(found, [f"no {kind} process was killed" for kind in missing])


def same_weights(disturbed: str, undisturbed: str) -> Verdict:
    faults = [] if disturbed == undisturbed else [f"the hash is {disturbed}, but undisturbed it is {undisturbed}"]
    return Verdict(f"SHA-256 {disturbed[:16]}", faults)


def each_once_in_order(
    records: Iterable[tuple[str, int, bool]], returned: Mapping[str, int], killed: Collection[int]
) -> Verdict:
    """A killed process may have one record more than its calls that returned: that of the call under way."""
    due: Counter[str] = Counter()
    faults = []
    for name, number, is_whole in records:
        if not is_whole:
            faults.append(f"number {number} of {name} is damaged")
        if number < due[name]:
            faults.append(f"number {number} of {name} is doubled or late")
        elif number > due[name]:
            faults.append(f"numbers {due[name]} to {number - 1} of {name} are lost or late")
        due[name] = max(due[name], number + 1)
    under_way = 0
    for name in returned.keys() | due.keys():
        extra = due[name] - returned.get(name, 0)
        if extra == 1 and pid_of(name) in killed:
            under_way += 1
        elif extra:
            faults.append(f"{returned.get(name, 0)} calls of {name} returned, but there are {due[name]} records")
    if not due:
        faults.append("there are no records")
    return Verdict(f"{due.total():,} of {len(due):,} processes; {under_way:,} were in a call that was killed", faults)


def same_points(points: Iterable[tuple[Hashable, object]], expected: Mapping[Hashable, object]) -> Verdict:
    """A point is a place (site, tag and step) and the value there."""
    seen: set[Hashable] = set()
    faults = []
    for place, value in points:
        if place in seen:
            faults.append(f"{place} is doubled")
        elif place not in expected or value != expected[place]:
            faults.append(f"{place} is {value}, but undisturbed it is {expected.get(place)}")
        seen.add(place)
    faults += [f"{place} is lost" for place in expected if place not in seen]
    return Verdict(f"{len(seen):,}", faults if seen else ["there are no points"])


def every_task(tracked: int, planned: int) -> Verdict:
    return Verdict(f"{tracked:,}", [] if tracked == planned else [f"{planned} ran, but {tracked} have their point"])


def _is_explained(text: str, kills: Iterable[Kill]) -> bool:
    if found := _STUB_KILLED.search(text):
        return any(int(found[1]) in kill.pids for kill in kills)
    return _FORK_SERVER_KILLED.search(text) is not None and any("fork server" in kill.kind for kill in kills)


def right_answers(
    connections: Iterable[Sequence[Reply]], answers: Sequence[Sequence[str]], kills: Sequence[Kill]
) -> Verdict:
    """`answers` is by version and input_id. An error must name a kill that came since its connection's last reply."""
    right, refused, faults = 0, 0, []
    for replies in connections:
        version, since = 0, 0.0
        for reply in replies:
            if reply.status == 200:
                answer = json.loads(reply.body)
                if not version <= answer["version"] < len(answers):
                    faults.append(f"version {answer['version']} answered after version {version}")
                elif answer["digest"] != answers[answer["version"]][reply.input_id]:
                    faults.append(f"version {answer['version']} gave a wrong answer for input {reply.input_id}")
                right, version = right + 1, answer["version"]
            elif reply.status == 503 and _is_explained(reply.body, _between(since, reply.at, kills)):
                refused += 1
            else:
                faults.append(f"no kill explains status {reply.status}: {reply.body}")
            since = reply.at
    found = f"{right:,} answers, and {refused:,} errors that name a kill"
    return Verdict(found, faults if right else [*faults, "no request was answered"])


def _between(since: float, until: float, kills: Iterable[Kill]) -> list[Kill]:
    """With a second to spare, since a kill is noted before its signal is sent."""
    return [kill for kill in kills if kill.kind.startswith("serving") and since - 1 <= kill.at <= until]


def kills_explain_every_warning(lines: Iterable[str], kills: Sequence[Kill]) -> Verdict:
    warnings = [line.rstrip() for line in lines if _WARNING_OR_WORSE.match(line)]
    retries = sum("trying client" in line for line in warnings)
    faults = [f"no kill explains: {line}" for line in warnings if not _is_explained(line, kills)]
    return Verdict(f"{len(warnings) - retries:,} deaths, and {retries:,} clients tried again", faults)


def no_growth(gauge: str, values: Sequence[float]) -> Verdict:
    if len(values) < _LEAST_SAMPLES:
        return Verdict(f"not judged: {len(values)} samples of the {_LEAST_SAMPLES} that it takes")
    warm = values[int(len(values) * _WARM_UP_SHARE) :]
    third = len(warm) // 3
    first, middle, last = (percentile(part, _PERCENTILE) for part in (warm[:third], warm[third:-third], warm[-third:]))
    allowed = ALLOWED_GROWTH[gauge]
    faults = [f"it grew by {last - first:.1f}, and {allowed} is allowed"] if last - first > allowed else []
    return Verdict(", ".join(f"{round(value, 1):g}" for value in (first, middle, last)), faults)


def nothing_left(things: Sequence[object]) -> Verdict:
    return Verdict(str(len(things)), [f"{thing} is left" for thing in things])
