import math
import signal
import time

import pytest

from pbbackend.ipc import Condition, Segment
from support import ipc
from support.logs import until


def waiting(child, condition):
    """The child sends its message with the lock held, so once the lock is free it is inside its wait."""
    child.receive()
    with condition:
        return child


def test_notify_wakes_every_waiter(start):
    condition = Condition()
    waiters = [start(ipc.wait, condition) for _ in range(2)]
    for waiter in waiters:
        waiting(waiter, condition)
    condition.notify()
    assert [waiter.result() for waiter in waiters] == [(True, False)] * 2


def test_no_notification_is_lost(fork):
    condition, segment = Condition(), Segment(8)
    for player in [fork(ipc.take_turns, condition, segment, parity, 300) for parity in (0, 1)]:
        player.result()
    assert segment.buffer.cast("q")[0] == 600


def test_earlier_notification_does_not_end_a_wait():
    with Condition() as condition:
        assert not condition.wait(timeout_s=0)
        condition.notify()
        began = time.monotonic()
        assert not condition.wait(timeout_s=0.07)
        assert time.monotonic() - began >= 0.07


def test_wait_for_returns_the_last_value():
    values = iter([0, "", "ready"])
    with Condition() as condition:
        assert condition.wait_for(lambda: next(values)) == "ready"
        assert condition.wait_for(list, timeout_s=0.01) == []


def test_wait_needs_the_lock():
    with pytest.raises(RuntimeError, match="does not hold"):
        Condition().wait(timeout_s=0)


def test_timeout_that_is_not_a_number_is_refused():
    with Condition() as condition, pytest.raises(ValueError, match="NaN"):
        condition.wait(timeout_s=math.nan)


def test_notify_returns_and_a_new_waiter_wakes_after_waiters_were_killed(start):
    condition = Condition()
    for _ in range(2):
        killed = waiting(start(ipc.wait, condition), condition)
        killed.wait_until_asleep()
        killed.kill()
        with condition:
            condition.notify()
    waiter = waiting(start(ipc.wait, condition), condition)
    condition.notify_all()
    assert waiter.result() == (True, False)


def test_waiter_is_told_that_the_holder_died(fork):
    condition = Condition()
    waiter = waiting(fork(ipc.wait, condition), condition)
    holder = fork(ipc.hold, condition)
    holder.receive()
    condition.notify()
    holder.kill()
    assert waiter.result() == (True, True)


def test_wait_for_sees_the_change_of_a_process_killed_before_it_notified(fork):
    condition, segment = Condition(), Segment(1)
    waiter = waiting(fork(ipc.wait_for_flag, condition, segment), condition)
    changer = fork(ipc.set_flag_and_hold, condition, segment)
    changer.receive()
    changer.kill()
    assert waiter.result() == (1, True)


def test_signal_interrupts_the_wait_and_the_lock_is_released(fork):
    condition = Condition()
    waiter = waiting(fork(ipc.interrupted, KeyboardInterrupt, condition, "wait"), condition)
    waiter.wait_until_asleep()
    waiter.signal(signal.SIGUSR1)
    assert waiter.result() is KeyboardInterrupt
    with condition:
        assert not condition.owner_died


def test_signal_while_taking_the_lock_back_keeps_its_own_exception(fork):
    condition = Condition()
    waiter = fork(ipc.interrupted_while_reacquiring, condition)
    waiter.receive()
    # The first signal may end the wait itself, which then goes on to wait for the lock.
    until(lambda: waiter.signal(signal.SIGUSR1) or waiter.has_spoken(0.2))
    assert waiter.receive() is KeyboardInterrupt
