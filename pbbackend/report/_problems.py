"""The warnings and errors of a log, with those that differ only in their numbers taken together."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pbbackend._util.wording import counted
from pbbackend.log.lines import Line
from pbbackend.log.reader import LogReader
from pbbackend.report._words import cut

_MAX_KINDS = 100  # Of warnings, and as many of errors.
_MAX_KINDS_PER_LINE = 20  # So that one line of code cannot crowd out the others.
_MAX_VARIANTS = 4
_MAX_CLIENTS = 8
_HEADLINE_CHARACTERS = 400
_BODY_CHARACTERS = 4000

_ROUTINE = re.compile(rb'\{"time":"[^"]*","level":"(?:INFO|DEBUG)".*\}')
_NUMBER = re.compile(r"\d+")


@dataclass(kw_only=True)
class Problem:
    """The first record of its kind, and what is known of the others."""

    is_error: bool
    level: str
    place: str
    time: str
    worker: str
    headline: str
    rest: str
    count: int = 0
    variants: list[str] = field(default_factory=list)
    rounds: tuple[int, int] | None = None
    clients: set[int] = field(default_factory=set)
    has_more_clients: bool = False

    def add(self, line: Line, headline: str) -> None:
        self.count += 1
        if len(self.variants) < _MAX_VARIANTS and headline != self.headline and headline not in self.variants:
            self.variants.append(headline)
        if type(round := line.fields.get("round")) is int:
            first, last = self.rounds or (round, round)
            self.rounds = min(first, round), max(last, round)
        if type(client := line.fields.get("client")) is int and client not in self.clients:
            if len(self.clients) < _MAX_CLIENTS:
                self.clients.add(client)
            else:
                self.has_more_clients = True


class Problems:
    def __init__(self) -> None:
        self.errors = self.warnings = 0
        self.left_out = 0
        self._kinds: dict[tuple[bool, str, str], Problem] = {}
        self._taken: Counter[tuple[bool, str | None]] = Counter()

    @property
    def kinds(self) -> list[Problem]:
        """Errors first, and then in the order of the log."""
        return sorted(self._kinds.values(), key=lambda problem: not problem.is_error)

    def add(self, line: Line, level: int) -> None:
        if level < logging.WARNING:
            return
        is_error = level >= logging.ERROR
        self.errors += is_error
        self.warnings += not is_error
        headline, _, rest = line.body.partition("\n")
        headline, place = cut(headline, _HEADLINE_CHARACTERS), cut(line.place, 200)
        # One `except` may log the same words for several exceptions, which a traceback's last line tells apart.
        key = is_error, place, _NUMBER.sub("0", headline + rest[-_HEADLINE_CHARACTERS:].rpartition("\n")[2])
        if key not in self._kinds:
            if self._taken[is_error, None] >= _MAX_KINDS or self._taken[is_error, place] >= _MAX_KINDS_PER_LINE:
                self.left_out += 1
                return
            self._taken.update([(is_error, None), (is_error, place)])
            self._kinds[key] = Problem(
                is_error=is_error,
                level=line.level_name,
                place=place,
                time=line.time[:19].replace("T", " "),
                worker=cut(line.worker, 100),
                headline=headline,
                rest=cut(rest, _BODY_CHARACTERS),
            )
        self._kinds[key].add(line, headline)


def read_problems(path: Path, notes: list[str]) -> Problems:
    problems = Problems()
    damaged = unranked = 0
    reader = LogReader(path)
    for batch in reader.batches(follow=False):
        for raw in batch:
            if not raw or _ROUTINE.fullmatch(raw):  # Skips most lines, at a tenth of the cost of parsing.
                continue
            if (line := Line.parse(raw)) is None:
                damaged += 1
            elif (level := line.level) is None:
                unranked += 1
            else:
                problems.add(line, level)
    notes += [f"Left out {what}." for what in reader.left_out]
    if damaged:
        notes.append(f"Left out {counted(damaged, 'unfinished or damaged line')} of {path.name}.")
    if unranked:
        notes.append(f"Left out {counted(unranked, 'record')} of a level that the program named itself.")
    return problems
