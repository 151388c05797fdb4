"""A node's records and points, from its replies into the run's hub."""

import asyncio
from collections import defaultdict

import msgpack

from pbbackend.federation._ray.wire import Reply
from pbbackend.ipc import _native
from pbbackend.log import _text, _wire
from pbbackend.log._route import Route

_KEPT_FLAGS = _native.RECORD_POINT | _native.RECORD_CUT


class Inbox:
    """Each worker's name gets the node's before it, and paths of copies under `root` become the user's own."""

    def __init__(self, node: str, route: Route) -> None:
        self.root = b""
        self.complete_until_s = 0.0  # Every record from before then has been passed on.
        self._node = node
        self._route = route
        self._next = 0
        self._early: dict[int, Reply] = {}
        self._turns: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def receive(self, reply: Reply) -> None:
        """Returns once its records and all earlier ones are in the run's hub. Replies can overtake each other."""
        self._early[reply.number] = reply
        while (due := self._early.pop(self._next, None)) is not None:
            self._pass_on(due)
            self.complete_until_s = max(self.complete_until_s, due.until_s)
            if (turn := self._turns.pop(due.number, None)) is not None:
                turn.set()
            self._next += 1
        if reply.number >= self._next:
            await self._turns[reply.number].wait()

    def close(self) -> None:
        """Passes on what was waiting for a reply that will never come."""
        for number in sorted(self._early):
            self._pass_on(self._early.pop(number))

    def _pass_on(self, reply: Reply) -> None:
        if not reply.batches:
            return
        unpacker = msgpack.Unpacker(raw=True, max_buffer_size=0, read_size=1024, use_list=False)
        unpacker.feed(b"".join(reply.batches))
        for file, line, level, pid, worker, logger, function, time_ns, flags, message, fields, exception in unpacker:
            if self.root and not flags & _native.RECORD_POINT:
                file, message, exception = (text.replace(self.root, b"") for text in (file, message, exception))
            entry = _wire.Entry(
                time_ns=time_ns,
                level=level,
                logger=_text.decode(logger),
                file=_text.decode(file),
                line=line,
                function=_text.decode(function),
                message=message,
                fields=fields,
                exception=exception,
                flags=flags & _KEPT_FLAGS,
                pid=pid,
                worker=f"{self._node}/{_text.decode(worker)}",
            )
            self._route.send(entry, may_drop=False)
