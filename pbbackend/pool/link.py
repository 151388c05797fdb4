"""A second channel between the parent and a stub, which any thread of either may use at any time.

It carries all but the plain calls of a stub that runs one at a time: the parts of streams, cancellations, concurrent
calls, and calls to the parent. Its threads start only once it is used.
"""

import contextlib
import threading
from collections.abc import Callable
from functools import partial

from pbbackend._util.deadline import Deadline
from pbbackend.pool._job_threads import JobThreads
from pbbackend.pool.channel import Channel, Frame
from pbbackend.pool.outgoing import Outgoing
from pbbackend.pool.sockets import Closed

OnSent = Callable[[Exception | None], object]


class Link:
    """One end. What is sent after the other end has gone is dropped."""

    def __init__(self, channel: Channel, on_frame: Callable[[Frame], object], on_closed: Callable[[], object]) -> None:
        """Both functions are called on the thread that reads. `on_frame` must decode the frame, and must not raise."""
        self.channel = channel
        self._on_frame = on_frame
        self._on_closed = on_closed
        self._reader: threading.Thread | None = None
        self._writer = JobThreads("pbbackend-link-writer", max_threads=1)
        self._listening = threading.RLock()
        self._sending = threading.RLock()  # Held while a send blocks.
        self._posting = threading.RLock()  # Never held for long.
        self._backlog = 0  # Messages that the writer has yet to send.
        self._is_closed = False

    def listen(self) -> None:
        """Starts the thread that reads, unless it runs. Raises RuntimeError if the system refuses."""
        if self._reader is None:
            with self._listening:
                if self._reader is None:
                    reader = threading.Thread(target=self._read_on_thread, name="pbbackend-link", daemon=True)
                    reader.start()
                    self._reader = reader

    def catch_up_and_listen(self) -> None:
        """Like `listen`. What has arrived before the thread starts is handled before this returns."""
        if self._reader is None:
            with self._listening, contextlib.suppress(Closed):
                while self._reader is None and (frame := self.channel.receive_now()) is not None:
                    self._on_frame(frame)
            self.listen()

    def _read_on_thread(self) -> None:
        with self._listening:  # Until `_reader` is set, after which no other thread reads.
            pass
        self._read_to_the_end()
        self._on_closed()

    def _read_to_the_end(self) -> None:
        with contextlib.suppress(Closed, OSError):  # The second, if a worker has closed every descriptor.
            while True:
                self._on_frame(self.channel.receive())

    def send(self, message: Outgoing, call_id: int) -> None:
        """Blocks until its arrays are copied and the socket has room."""
        with self._sending, contextlib.suppress(Closed):
            if not self._is_closed:
                self.channel.send(self.channel.encode(message, call_id))

    def post(self, message: Outgoing, call_id: int, on_sent: OnSent | None = None) -> bool:
        """Never blocks, and keeps the order of posts. True if it is sent already.

        Otherwise its arrays are read later, on a thread that then calls `on_sent` with any error.
        """
        with self._posting:
            if self._is_closed:
                return True
            if not self._backlog and message.fits_frame and not message.is_slow_to_copy:
                try:
                    self.channel.send_now(self.channel.encode(message, call_id))
                    return True
                except Exception:  # Usually the socket is full. The writer meets any other error again.
                    pass
            self._backlog += 1
            self._writer.run(partial(self._write, message, call_id, on_sent))
            return False

    def post_copy(self, message: Outgoing, call_id: int, on_sent: OnSent) -> bool:
        """Like `post`, but its arrays may change once this returns."""
        if message.plain or not message.packed.block_bytes:
            return self.post(message, call_id, on_sent)
        if not self._backlog and self._sending.acquire(blocking=False):
            try:
                with contextlib.suppress(Exception):  # As in `post`.
                    if not self._is_closed:
                        self.channel.send_now(self.channel.encode(message, call_id))
                    return True
            finally:
                self._sending.release()
        message.packed.copy_blocks()
        return self.post(message, call_id, on_sent)

    def _write(self, message: Outgoing, call_id: int, on_sent: OnSent | None) -> None:
        failure = None
        try:
            self.send(message, call_id)
        except Exception as error:
            failure = error
        with self._posting:
            self._backlog -= 1
        if on_sent is not None:
            on_sent(failure)

    def close(self) -> None:
        """Blocks until every frame that has arrived is handled."""
        self.channel.shut_down()
        if self._reader is None:
            self._read_to_the_end()
        else:
            self._reader.join()
        with self._sending, self._posting:
            self._is_closed = True
            self.channel.close()
        self._writer.close(Deadline(None))
