import math
import random

import pytest

from pbbackend.pool.batcher import Batcher


def filled(sizes, **options):
    batcher = Batcher(**options)
    for index, size in enumerate(sizes):
        batcher.add(index, 0.0, size=size)
    return batcher


@pytest.mark.parametrize(
    ("sizes", "preferred", "at_once", "after_the_wait"),
    [
        ([1, 1], [], [], [0, 1]),
        ([4, 4, 1], [], [0, 1], [0, 1]),
        ([3, 3, 3], [], [0, 1], [0, 1]),
        ([1] * 5, [2, 4], [0, 1, 2, 3], [0, 1, 2, 3, 4]),
        ([1, 1, 1], [2, 4], [0, 1], [0, 1, 2]),
        ([3, 3], [4], [0], [0, 1]),
        ([6], [4], [0], [0]),
        ([9, 1], [], [0], [0]),
    ],
)
def test_batch_is_due_when_full_or_preferred_or_late(sizes, preferred, at_once, after_the_wait):
    early, late = (filled(sizes, max_size=8, preferred_sizes=preferred, max_wait_s=1) for _ in range(2))
    assert early.due_at == (0 if at_once else 1)
    assert (early.take(0.5), late.take(1)) == (at_once, after_the_wait)


def test_with_no_wait_a_preferred_size_still_wins():
    batcher = filled([1] * 3, max_size=8, preferred_sizes=[2])
    assert [batcher.take(5) for _ in range(3)] == [[0, 1], [2], []]


def test_keys_share_no_batch_and_one_that_waits_holds_up_no_other():
    batcher = Batcher(max_size=2, max_wait_s=1)
    for item in "a1", "b1", "c1", "b2":
        batcher.add(item, 0, key=item[0])
    assert [batcher.take(0), batcher.take(0)] == [["b1", "b2"], []]
    assert [batcher.take(0, force=True), batcher.take(1), batcher.due_at] == [["a1"], ["c1"], math.inf]


def test_priorities_timeouts_and_the_length():
    batcher = Batcher(max_size=8, max_length=5)
    batcher.add("low", 0, priority=2)
    batcher.add("delayed", 0, priority=1, timeout_s=1, on_timeout="delay")
    batcher.add("rejected", 0, priority=1, timeout_s=2)
    removed = batcher.add("removed", 0, timeout_s=0.5)
    batcher.add("high", 0, priority=1, timeout_s=9)
    assert (batcher.add("refused", 0), len(batcher), batcher.length(1)) == (None, 5, 3)
    assert (batcher.remove(removed), batcher.remove(removed), batcher.expires_at) == (True, False, 1)
    assert (batcher.expire(2), batcher.take(2)) == (["rejected"], ["high", "delayed", "low"])
    assert (len(batcher), batcher.expires_at) == (0, math.inf)


def test_every_item_leaves_once_and_due_at_foretells_take():
    chance, batcher = random.Random(3), Batcher(max_size=6, preferred_sizes=[3, 5], max_wait_s=7)
    tickets, left = [], []
    for now in range(3000):
        size, key = chance.randint(1, 4), chance.randrange(3)
        options = {"timeout_s": chance.choice([None, 5, 1000]), "on_timeout": chance.choice(["reject", "delay"])}
        tickets.append(batcher.add((now, size, key), now, size=size, key=key, priority=chance.randrange(2), **options))
        if chance.random() < 0.2 and batcher.remove(tickets[index := chance.randint(max(now - 9, 0), now)]):
            left.append(index)
        left += [item[0] for item in batcher.expire(now)]
        if chance.random() < 0.6:
            due_at, batch = batcher.due_at, batcher.take(now)
            assert bool(batch) == (due_at <= now)
            assert sum(item[1] for item in batch) <= 6
            assert len({item[2] for item in batch}) <= 1
            left += [item[0] for item in batch]
    assert sorted(left + [item[0] for item in batcher.clear()]) == list(range(3000))
