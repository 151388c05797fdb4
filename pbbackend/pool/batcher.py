"""Decides which waiting items form a batch, and when. It has no clock, lock or I/O: its user brings them."""

import heapq
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, Literal, TypeVar

Item = TypeVar("Item")
_Level = tuple[int, bool]  # The priority, and whether the item's timeout has passed. Lower goes first.


class Ticket(Generic[Item]):
    """An item's place in a batcher."""

    __slots__ = ("added_at", "is_waiting", "item", "key", "level", "number", "on_timeout", "size")

    item: Item
    size: int
    key: Hashable
    level: _Level
    number: int  # Rises in the order of arrival.
    added_at: float
    on_timeout: str
    is_waiting: bool


_Levels = dict[_Level, OrderedDict[Ticket[Item], None]]


class Batcher(Generic[Item]):
    """A batch holds items of one key, by priority and then by arrival, whose sizes add up to `max_size` at most.

    It is due when it can take no more, when it has a preferred size, or when one of its items has waited `max_wait_s`.
    """

    def __init__(
        self,
        *,
        max_size: int,
        preferred_sizes: Iterable[int] = (),
        max_wait_s: float = 0.0,
        max_length: int | None = None,
    ) -> None:
        self._max_size = max_size
        self._preferred_sizes = frozenset(preferred_sizes) or frozenset({max_size})
        self._largest_preferred = max(self._preferred_sizes)
        self._max_wait_s = max_wait_s
        self._max_length = math.inf if max_length is None else max_length
        self._by_key: dict[Hashable, _Levels[Item]] = {}
        self._timeouts: list[tuple[float, int, Ticket[Item]]] = []  # A heap. It may hold tickets that have left.
        self._numbers = itertools.count()
        self._lengths: Counter[int] = Counter()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def length(self, priority: int) -> int:
        return self._lengths[priority]

    def add(
        self,
        item: Item,
        now: float,
        *,
        size: int = 1,
        key: Hashable = None,
        priority: int = 0,
        timeout_s: float | None = None,
        on_timeout: Literal["reject", "delay"] = "reject",
    ) -> Ticket[Item] | None:
        """None if `max_length` items are waiting. An item that is larger than `max_size` makes a batch by itself.

        After `timeout_s`, `expire` removes the item, or with "delay" puts it behind the others of its priority.
        """
        if self._length >= self._max_length:
            return None
        ticket: Ticket[Item] = Ticket()
        ticket.item, ticket.size, ticket.key, ticket.level = item, size, key, (priority, False)
        ticket.number, ticket.added_at, ticket.on_timeout = next(self._numbers), now, on_timeout
        self._insert(ticket)
        if timeout_s is not None:
            if len(self._timeouts) > 2 * self._length + 64:
                self._timeouts = sorted(entry for entry in self._timeouts if entry[2].is_waiting)
            heapq.heappush(self._timeouts, (now + timeout_s, ticket.number, ticket))
        return ticket

    def remove(self, ticket: Ticket[Item]) -> bool:
        """False if it has left already."""
        if not ticket.is_waiting:
            return False
        self._pop(ticket)
        return True

    def clear(self) -> list[Item]:
        """Removes every item, and returns them in the order of arrival."""
        tickets = [ticket for levels in self._by_key.values() for queue in levels.values() for ticket in queue]
        return [self._pop(ticket) for ticket in sorted(tickets, key=lambda ticket: ticket.number)]

    @property
    def expires_at(self) -> float:
        """When `expire` next has something to do."""
        while self._timeouts and not self._timeouts[0][2].is_waiting:
            heapq.heappop(self._timeouts)
        return self._timeouts[0][0] if self._timeouts else math.inf

    def expire(self, now: float) -> list[Item]:
        """Acts on the timeouts that have passed, and returns the items that this removed."""
        rejected = []
        while self.expires_at <= now and self._timeouts:
            _, _, ticket = heapq.heappop(self._timeouts)
            item = self._pop(ticket)
            if ticket.on_timeout == "reject":
                rejected.append(item)
            else:
                ticket.item, ticket.level = item, (ticket.level[0], True)
                self._insert(ticket)
        return rejected

    @property
    def due_at(self) -> float:
        """When `take` gives a batch, if nothing is added meanwhile. It may be in the past."""
        return min((self._plan(levels, -math.inf)[1] for levels in self._by_key.values()), default=math.inf)

    def take(self, now: float, *, force: bool = False) -> list[Item]:
        """Removes the first batch that is due, or with `force` the first batch. Empty if there is none."""
        groups = self._by_key.values()
        for levels in groups if len(groups) < 2 else sorted(groups, key=_rank_of_first):
            tickets, due_at = self._plan(levels, now)
            if force or due_at <= now:
                return [self._pop(ticket) for ticket in tickets]
        return []

    def _plan(self, levels: _Levels[Item], now: float) -> tuple[list[Ticket[Item]], float]:
        """The batch that the items of one key would make now, and when it is due."""
        tickets: list[Ticket[Item]] = []
        size = preferred_count = 0
        oldest, is_full = math.inf, False
        for ticket in itertools.chain.from_iterable(levels[level] for level in sorted(levels)):
            if size + ticket.size > self._largest_preferred and not preferred_count:
                preferred_count = len(tickets)
            if tickets and size + ticket.size > self._max_size:
                is_full = True
                break
            tickets.append(ticket)
            size, oldest = size + ticket.size, min(oldest, ticket.added_at)
            if size in self._preferred_sizes:
                preferred_count = len(tickets)
        has_waited = self._max_wait_s > 0 and oldest + self._max_wait_s <= now
        if preferred_count and not has_waited:
            return tickets[:preferred_count], oldest
        return tickets, oldest if is_full or size >= self._largest_preferred else oldest + self._max_wait_s

    def _insert(self, ticket: Ticket[Item]) -> None:
        levels = self._by_key.setdefault(ticket.key, {})
        if ticket.level not in levels:
            levels[ticket.level] = OrderedDict()
        levels[ticket.level][ticket] = None
        ticket.is_waiting = True
        self._lengths[ticket.level[0]] += 1
        self._length += 1

    def _pop(self, ticket: Ticket[Item]) -> Item:
        levels, priority = self._by_key[ticket.key], ticket.level[0]
        del levels[ticket.level][ticket]
        if not levels[ticket.level]:
            del levels[ticket.level]
            if not levels:
                del self._by_key[ticket.key]
        self._lengths[priority] -= 1
        if not self._lengths[priority]:
            self._lengths.pop(priority)
        self._length -= 1
        item, ticket.is_waiting = ticket.item, False
        del ticket.item  # The heap of timeouts may keep the ticket.
        return item


def _rank_of_first(levels: _Levels[Item]) -> tuple[_Level, int]:
    level = min(levels)
    return level, next(iter(levels[level])).number
