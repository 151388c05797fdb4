import array
import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pbbackend as pb
from pbbackend._core import native
from pbbackend.ipc import IpcError, IpcTimeout, PeerGone, Ring, Segment, _ring
from pbbackend.testing import RingEcho, kill_writer
from support import ipc
from support.logs import WAIT_S, until

HEADER_AT = native.HEADER_BYTES + _ring._ROLES_BYTES
DATA_AT = HEADER_AT + native.RING_HEADER_BYTES
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

texts = st.text(st.characters(exclude_categories=()), max_size=12)
integers = st.integers(-(1 << 63), (1 << 64) - 1)
plain = st.recursive(
    st.none() | st.booleans() | integers | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)
records = st.builds(
    pb.Record,
    file=texts,
    line=integers,
    level=integers,
    message=st.text(st.characters(exclude_categories=()), max_size=200),
    time=st.floats(allow_nan=False),
    pid=integers,
    worker=texts,
    logger=texts,
    function=texts,
    fields=st.dictionaries(texts, plain, max_size=2),
    exception=st.none() | texts,
)


def drained(ring):
    messages = []
    with contextlib.suppress(PeerGone, IpcTimeout):
        while True:
            messages.append(ring.get(timeout_s=0))
    return messages


def test_records_come_back_from_another_process_across_wrap_around():
    with RingEcho(4096) as echo:
        sizes = []

        @settings(SEEDED, max_examples=120)
        @given(records)
        def check(record):
            sizes.append(len(record.to_bytes()))
            assert echo(record) == record

        check()
        assert sum(sizes) > 2 * 4096


@settings(SEEDED, max_examples=60)
@given(st.lists(st.none() | st.binary(max_size=56), min_size=20, max_size=60))
def test_any_order_of_puts_and_gets_behaves_as_a_queue(steps):
    with Ring(128) as ring:
        queue = []
        for message in steps:
            try:
                if message is None:
                    assert ring.get(timeout_s=0) == queue.pop(0)
                else:
                    ring.put(message, timeout_s=0)
                    queue.append(message)
            except IpcTimeout:
                assert bool(queue) == (message is not None)
        assert drained(ring) == queue


def test_writer_waits_for_room_and_order_is_kept(start):
    with Ring(1024) as ring:
        start(ipc.put_numbered, ring, 3000)
        assert [ring.get(timeout_s=WAIT_S) for _ in range(3000)] == list(map(ipc.numbered, range(3000)))
        with pytest.raises(PeerGone, match="writer"):
            ring.get()


def test_threads_share_a_handle():
    with Ring(256) as ring, ThreadPoolExecutor(8) as threads:
        gets = [threads.submit(lambda: [ring.get(timeout_s=WAIT_S) for _ in range(500)]) for _ in range(4)]
        for first in range(4):
            threads.submit(lambda first: [ring.put(b"%d" % n) for n in range(first, 2000, 4)], first)
        assert sorted(int(message) for each in gets for message in each.result()) == list(range(2000))


@pytest.mark.parametrize("taken", [1, 20, 300, 1500])
def test_killed_writer_leaves_whole_messages_and_every_one_that_returned(fork, taken):
    with Ring(1 << 16) as ring, Segment(8) as progress:
        writer = fork(ipc.put_numbered, ring, None, progress)
        messages = [ring.get(timeout_s=WAIT_S) for _ in range(taken)]
        writer.kill()
        messages += drained(ring)
        assert messages == list(map(ipc.numbered, range(len(messages))))
        assert len(messages) - progress.buffer.cast("q")[0] in (0, 1)
        fork(ipc.call, ring, "put", b"next writer").result()
        assert ring.get() == b"next writer"


@pytest.mark.parametrize("count", [0, 1, 100])
def test_a_message_that_its_writer_died_in_is_never_read(count):
    with Ring(1 << 16) as ring:
        kill_writer(lambda number: ring.put(ipc.numbered(number)), after=count, mid_write=True)
        if count == 100:  # By now the ring is written past its first page, so the message itself was copied.
            assert ipc.numbered(count) in ipc.path_of(ring).read_bytes()
        ring.put(b"next writer")
        assert drained(ring) == [*map(ipc.numbered, range(count)), b"next writer"]


def test_waiting_reader_learns_that_the_writer_died_although_its_child_lives(fork):
    with Ring() as ring, ThreadPoolExecutor() as threads:
        writer = fork(ipc.put_one_fork_and_wait, ring)
        writer.receive()
        try:
            assert ring.get() == b"only"
            waiting = threads.submit(ring.get, timeout_s=WAIT_S)
            writer.kill()
            assert isinstance(waiting.exception(), PeerGone)
        finally:
            writer.send()


def test_writer_learns_that_the_reader_died_and_a_new_reader_carries_on(start):
    with Ring(64) as ring:
        ring.put(b"first")
        reader = start(ipc.get_one_and_wait, ring)
        assert reader.receive() == b"first"
        for number in range(4):
            ring.put(b"%d" % number)
        with pytest.raises(IpcTimeout, match="stayed full"):
            ring.put(b"4", timeout_s=0.01)
        reader.kill()
        with pytest.raises(PeerGone, match="reader"):
            ring.put(b"4")
        with Ring.open(ring.name) as successor:
            assert drained(successor) == [b"0", b"1", b"2", b"3"]


def test_second_writer_is_refused_until_the_first_closes(fork):
    with Ring() as ring:
        with Ring.open(ring.name) as first:
            first.put(b"a")
            with pytest.raises(IpcError, match="already has a writer"):
                ring.put(b"b")
            assert fork(ipc.call, first, "put", b"b").result() == "IpcError"
        ring.put(b"c")
        assert drained(ring) == [b"a", b"c"]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, ValueError])
@pytest.mark.parametrize("call", [("get",), ("put", bytes(24))], ids=["get", "put"])
def test_signal_interrupts_a_wait_with_its_own_exception(fork, kind, call):
    with Ring(64) as ring:
        with Ring.open(ring.name) as filler:
            for _ in range(2 if call[0] == "put" else 0):
                filler.put(bytes(24))
        waiter = fork(ipc.interrupted, kind, ring, *call)
        waiter.receive()
        waiter.wait_until_asleep()
        waiter.signal(signal.SIGUSR1)
        assert waiter.result() is kind


def test_close_ends_another_threads_wait():
    with ThreadPoolExecutor() as threads, Ring() as ring:
        waiting = threads.submit(ring.get, timeout_s=WAIT_S)
        until(lambda: ring._roles)
    assert "is closed" in str(waiting.exception())


@pytest.mark.parametrize("offset", range(24, 48))
def test_overwritten_byte_costs_only_its_message(offset):
    with Ring(256) as ring:
        for fill in b"abc":
            ring.put(bytes([fill]) * 16)
        ipc.overwrite(ring, DATA_AT + offset, bytes([ipc.path_of(ring).read_bytes()[DATA_AT + offset] ^ 0x41]))
        assert ring.get() == b"a" * 16
        with pytest.raises(IpcError, match="is damaged"):
            ring.get()
        ring.put(b"later")
        assert drained(ring) == [b"c" * 16, b"later"]


@pytest.mark.parametrize("field_at", [0, 128], ids=["write position", "read position"])
@pytest.mark.parametrize("value", [3, 1 << 20, 1 << 63, (1 << 64) - 8])
def test_overwritten_position_is_an_error_at_both_ends(field_at, value):
    with Ring(256) as ring:
        ring.put(b"one")
        ring.get()
        ipc.overwrite(ring, HEADER_AT + field_at, value.to_bytes(8, "little"))
        for attempt in lambda: ring.get(timeout_s=0), lambda: ring.put(b"two", timeout_s=0):
            with pytest.raises(IpcError, match="is damaged"):
                attempt()


def test_ring_of_another_size_is_refused():
    with Ring(256) as ring:
        os.truncate(ipc.path_of(ring), DATA_AT + 300)
        with pytest.raises(IpcError, match="is damaged"):
            Ring.open(ring.name)


def test_largest_message_fits_at_every_position_and_no_larger():
    with Ring(128) as ring:
        for size in [*range(57)] * 2:
            for message in bytes(size), b"x" * 56:
                ring.put(message, timeout_s=0)
                assert ring.get() == message
        with pytest.raises(ValueError, match="57 bytes, but this ring takes 56"):
            ring.put(bytes(57))


def test_any_bytes_like_message_is_taken_and_nothing_else():
    with Ring() as ring:
        for message in bytearray(b"abc"), memoryview(b"abcdef")[::2], memoryview(array.array("q", [1, 2])):
            ring.put(message)
            assert ring.get() == bytes(message)
        with pytest.raises(pb.Error, match="takes bytes, not str"):
            ring.put("text")


@pytest.mark.parametrize("capacity", [0, 32, 100, 1 << 31, 64.0, None])
def test_bad_capacity_is_refused(capacity):
    with pytest.raises(ValueError, match="power of two"):
        Ring(capacity)
