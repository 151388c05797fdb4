"""Which warnings and errors each kill and each other fault may cause."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from soakbench.faults import Fault
from soakbench.killer import Kill

_NOTICED_WITHIN_S = 10.0
_STUB_KILLED = re.compile(r"stub-\d+ \(pid (\d+)\) was killed by SIGKILL")
_FORK_SERVER_KILLED = re.compile(r"stub-\d+ (?:\(pid \d+\) )?ended with its [a-z ]+, which was killed by SIGKILL")
_FALLBACK_NOTICES = {
    "names": re.compile(r"pbbackend: process \d+ cannot use the hub, .*: pbbackend-hub-\w+ does not exist"),
    "descriptors": re.compile(r"pbbackend: process \d+ cannot use the hub, .* maximum number of files open"),
}
_FALLBACK_RECORD = re.compile(r"(?:^|<stderr>:0 )(\S+Z) (INFO|WARNING|ERROR) ")
# By kind of fault. A pid must be one that the fault may have ended. A stop and a suspension may cause nothing.
_EFFECTS = {
    "move": re.compile(r"host\.log was moved, and has been opened anew"),
    "delete": re.compile(r"host\.log was deleted, and has been opened anew"),
    "names": re.compile(r"the hub's shared memory was removed from /dev/shm, and has been made again"),
    "descriptors": re.compile(r"Too many open files|maximum number of files open"),
    "console": re.compile(r"ConsoleSink\(\) has not answered"),
    "interrupt": re.compile(r"stub-\d+ \(pid (\d+)\) was killed because its caller stopped waiting"),
    "progress": re.compile(r" progress \w+ \d+/\d+$"),
    "crash": re.compile(r"stub-\d+ \(pid (\d+)\) was killed by SIGSEGV"),
    "resume": re.compile(r"round-\d+\.safetensors is (?:damaged, and is )?set aside|may have trained longer"),
}


def _names_a_kill(text: str, kills: Sequence[Kill]) -> bool:
    if found := _STUB_KILLED.search(text):
        return any(int(found[1]) in kill.pids for kill in kills)
    return _FORK_SERVER_KILLED.search(text) is not None and any("fork server" in kill.kind for kill in kills)


@dataclass(frozen=True)
class Causes:
    kills: Sequence[Kill]
    faults: Sequence[Fault] = ()

    def ended_pids(self) -> set[int]:
        return {pid for kill in self.kills for pid in kill.pids} | {pid for each in self.faults for pid in each.pids}

    def has_fault(self, kind: str, *, since: float, until: float) -> bool:
        return any(fault.kind == kind for fault in self._faults_between(since, until))

    def explain_record(self, line: str, at: float) -> bool:
        if " <stderr>:0 " in line and self.explain_fallback(line):
            return True
        return _names_a_kill(line, self.kills) or self._names_a_fault(line, at - _NOTICED_WITHIN_S, at)

    def explain_fallback(self, line: str) -> bool:
        """A process that cannot connect, for want of a name or a descriptor, says so and logs to standard error."""
        if found := _FALLBACK_RECORD.search(line):
            at = datetime.fromisoformat(found[1]).timestamp()
            since = at - _NOTICED_WITHIN_S
            if found[2] != "INFO" and not (_names_a_kill(line, self.kills) or self._names_a_fault(line, since, at)):
                return False
            return any(self.has_fault(kind, since=since, until=at) for kind in _FALLBACK_NOTICES)
        kinds = [kind for kind, notice in _FALLBACK_NOTICES.items() if notice.search(line)]
        return any(self.has_fault(kind, since=0, until=math.inf) for kind in kinds)

    def explain_refusal(self, error: str, *, since: float, until: float) -> bool:
        """With a second to spare, since a process dies a moment after its signal is noted."""
        kills = [kill for kill in self.kills if kill.kind.startswith("serving") and since - 1 <= kill.at <= until]
        return _names_a_kill(error, kills) or self._names_a_fault(error, since - 1, until)

    def _faults_between(self, since: float, until: float) -> list[Fault]:
        return [fault for fault in self.faults if fault.at <= until and since <= fault.until]

    def _names_a_fault(self, text: str, since: float, until: float) -> bool:
        for fault in self._faults_between(since, until):
            found = _EFFECTS[fault.kind].search(text) if fault.kind in _EFFECTS else None
            if found and all(int(pid) in fault.pids for pid in found.groups()):
                return True
        return False
