"""A stub's end of its link: it routes what arrives to the calls that the stub answers and to those that it makes."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import cast

from pbbackend._util.raised import Raised
from pbbackend.errors import BadValue, Error, PoolClosed, StubError, StubTimeout
from pbbackend.log import get_logger
from pbbackend.log.fields import current_fields
from pbbackend.pool import answers, messages
from pbbackend.pool._streams import Inbox, weight_of
from pbbackend.pool.answers import Answer, pack_failure
from pbbackend.pool.channel import Channel, Frame
from pbbackend.pool.link import Link
from pbbackend.pool.outgoing import pack_likely_plain, pack_request

log = get_logger("pbbackend.stub")

_TELLS_PER_SYNC = 128  # By weight. A stub is at most twice that far ahead of the parent's loop.
_SYNC_WAIT_S = 5.0  # After this the loop is taken to be blocked, perhaps in a call to this very stub.

this_stub: "StubEnd | None" = None


def _forget() -> None:
    global this_stub
    this_stub = None


os.register_at_fork(after_in_child=_forget)


class StubEnd:
    on_call: Callable[[Answer, int, messages.Request], object]  # Set only in a stub that runs calls concurrently.
    on_tell: Callable[[messages.Request], object]

    def __init__(self, channel: Channel, link_channel: Channel, *, is_concurrent: bool) -> None:
        global this_stub
        self.link = Link(link_channel, self._on_frame, self._on_closed)
        self.answers: dict[int, Answer] = {}
        self.loop_thread = 0  # The thread that runs the calls, if they are concurrent.
        self._channel = channel
        self._is_concurrent = is_concurrent
        self._last_cancelled = 0
        self._inboxes: dict[int, Inbox] = {}
        self._ids = itertools.count(-1, -1)
        self._has_parent = True
        self._told = 0  # The weight since the last Sync.
        self._sync: Inbox | None = None
        self._late_sync: Inbox | None = None
        this_stub = self

    def is_last_call_cancelled(self) -> bool:
        """For a stub that runs one call at a time."""
        self.link.catch_up_and_listen()
        return 0 < self._last_cancelled == self._channel.last_taken

    def begin_answer(self, call_id: int, kind: type[messages.Message], batch_size: int = 0) -> Answer:
        """The caller removes it from `answers` once it has sent its last message."""
        answer = self.answers[call_id] = Answer(self.link, call_id, kind, batch_size)
        if self._last_cancelled == call_id:  # The Cancel came by the link, and was quicker than its call.
            answer.cancel()
        return answer

    def ask(
        self,
        kind: type[messages.Request],
        method: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        timeout_s: float | None,
    ) -> Inbox:
        """The result of a Call arrives as its only part."""
        if timeout_s is not None and (not isinstance(timeout_s, int | float) or math.isnan(timeout_s)):
            raise BadValue(f"timeout_s is {timeout_s!r}, but must be a number of seconds or None")
        request = pack_request(kind, method, args, kwargs, current_fields())
        self.link.listen()
        inbox = _ParentInbox(self, next(self._ids), method, timeout_s, is_stream=kind is messages.Stream)
        self._inboxes[inbox.id] = inbox
        try:
            if not self._has_parent:
                raise _parent_gone()
            self.link.send(request, inbox.id)
            if (answer := answers.current.get()) is not None:
                self.link.send(pack_likely_plain(messages.MadeFor, answer.id), inbox.id)
        except BaseException:
            inbox.close()
            raise
        return inbox

    def tell(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Waits if the parent is far behind, or messages would pile up in its memory."""
        self.link.send(request := pack_request(messages.Tell, method, args, kwargs, current_fields()), 0)
        self._told += weight_of(request.fits_frame)
        if self._told < _TELLS_PER_SYNC or not self._has_parent:
            return
        sync = self._sync
        if sync is None or sync.wakeup.wait(sync.is_ready, 0 if sync is self._late_sync else _SYNC_WAIT_S):
            self._told = 0
            with contextlib.suppress(PoolClosed):
                self._sync = self.ask(messages.Sync, "", (), {}, None)
        else:
            self._late_sync = sync

    def _on_frame(self, frame: Frame) -> None:
        call_id, kind = frame.call_id, frame.kind
        try:
            message = self.link.channel.decode(frame)
            if call_id < 0:
                self._on_reply(frame, message)
            elif kind is messages.Tell:
                self.on_tell(messages.Request(*message))
            elif isinstance(message, messages.Request):
                batch_size = len(cast(Sized, message.args[0])) if kind is messages.Batch else 0
                self.on_call(self.begin_answer(call_id, kind, batch_size), call_id, message)
            elif kind is messages.Cancel:
                self._on_cancel(call_id)
            elif (answer := self.answers.get(call_id)) is not None:
                answer.add_room(*message)
        except Exception as error:
            if call_id > 0:
                self.link.send(pack_failure(error), call_id)
            elif call_id == 0:
                log.exception("a message from the parent could not be handled")
            elif (inbox := self._inboxes.get(call_id)) is not None:
                inbox.end(error)
                inbox.cancel(in_finalizer=False)

    def _on_cancel(self, call_id: int) -> None:
        self._last_cancelled = max(call_id, self._last_cancelled)
        if (answer := self.answers.get(call_id)) is not None:
            answer.cancel()
            if self._is_concurrent and not answer.has_begun:
                self.link.post(pack_likely_plain(messages.Skipped), call_id)
        elif self._is_concurrent:  # Ctrl-C in the parent may have kept the call itself from being sent.
            self.link.post(pack_likely_plain(messages.Result, None), call_id)

    def _on_reply(self, frame: Frame, message: messages.Message) -> None:
        inbox = self._inboxes.get(frame.call_id)
        if not isinstance(inbox, _ParentInbox):
            return
        if isinstance(message, messages.Part):
            inbox.put(message.value, weight_of(frame.fits_frame))
            return
        self._inboxes.pop(frame.call_id, None)
        if isinstance(message, messages.Failure):
            inbox.end(Raised(*message.raised).as_failed_call(inbox.method, "the parent"))
            return
        if not inbox.is_stream:
            inbox.put(message[0], 0)
        inbox.end(None)

    def _on_closed(self) -> None:
        self._has_parent = False
        for inbox in list(self._inboxes.values()):
            inbox.end(_parent_gone())
        for answer in list(self.answers.values()):
            answer.cancel()


def _parent_gone() -> Error:
    return PoolClosed("the stub has lost its connection to the parent")


class _ParentInbox(Inbox):
    def __init__(self, end: StubEnd, call_id: int, method: str, timeout_s: float | None, *, is_stream: bool) -> None:
        super().__init__(timeout_s)
        self.id, self.method, self.is_stream = call_id, method, is_stream
        self._end = end

    def report_taken(self, weight: int) -> None:
        self._end.link.send(pack_likely_plain(messages.Taken, weight), self.id)

    def cancel(self, *, in_finalizer: bool) -> None:
        if this_stub is self._end and self._end._inboxes.pop(self.id, None) is not None:
            self._end.link.send(pack_likely_plain(messages.Cancel), self.id)

    def timeout_error(self) -> StubError:
        return StubTimeout(f"{self.method}() in the parent passed its deadline of {self.wait_s:g} s")
