import contextlib
from typing import NamedTuple

import numpy as np
import pytest

from pbbackend.ipc import Arena
from pbbackend.pool import messages
from pbbackend.pool.channel import Channel
from pbbackend.pool.outgoing import pack
from pbbackend.pool.sockets import Closed
from support.pools import descriptors


@messages.kind(255)
class Part(NamedTuple):
    """A kind of message that the pool does not have."""

    position: int
    value: object


@pytest.fixture
def ends():
    parent, fds = Channel.create()
    with contextlib.closing(parent), contextlib.closing(Channel.attach(fds)) as stub:
        yield parent, stub


def send(end, call_id, *message):
    end.send(end.encode(pack(*message), call_id))


@pytest.mark.parametrize("size", [100, 100_000])
def test_new_kind_travels_both_ways_at_once_with_its_call_ids(ends, size):
    before = descriptors()
    for position in range(3):
        for side, end in enumerate(ends):
            send(end, 7 + position, Part, position, np.full(size, 10 * side + position))
    for side, end in enumerate(reversed(ends)):
        for position in range(3):
            frame = end.receive()
            part = end.decode(frame)
            assert (type(part), frame.call_id, part.position) == (Part, 7 + position, position)
            assert np.array_equal(part.value, np.full(size, 10 * side + position))
        assert end.receive_now() is None
    assert descriptors() == before


def test_messages_on_either_side_of_a_frames_limit_arrive_whole(ends):
    parent, stub = ends
    for size in range((32 << 10) - 100, (32 << 10) + 10):
        send(parent, 1, Part, 0, bytes(size))
        assert stub.decode(stub.receive()) == Part(0, bytes(size))


def test_arena_is_reused_once_it_has_been_read(ends):
    parent, stub = ends
    for position in range(3):
        send(parent, 1, Part, position, np.ones(10_000))
        frame = stub.receive()
        assert not frame.fds
        stub.decode(frame)


def test_message_with_the_most_arenas_can_follow_an_unread_one(ends):
    parent, stub = ends
    with Arena() as arena:
        arena.put("shared")
        for position in range(2):
            send(parent, 1, Part, position, [np.ones(10_000), *[arena] * 200])
        for _ in range(2):
            assert [each.get() for each in stub.decode(stub.receive()).value[1:]] == ["shared"] * 200


def test_parent_can_tell_which_calls_a_dead_stub_had_received(ends):
    parent, stub = ends
    for call_id in 1, 2:
        send(parent, call_id, messages.Call, "method", [], {}, {})
    stub.receive()
    stub.close()
    with pytest.raises(Closed):
        parent.receive()
    assert (parent.was_taken(1), parent.was_taken(2)) == (True, False)


def test_two_kinds_cannot_share_a_number():
    with pytest.raises(ValueError, match="255 is already Part"):
        messages.kind(255)(NamedTuple("Other", []))
