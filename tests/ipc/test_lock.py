import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pbbackend.ipc import Lock, Segment
from support import ipc
from support.logs import WAIT_S


def test_one_process_holds_it_at_a_time(start):
    lock, segment = Lock(), Segment(8)
    for child in [start(ipc.count_under, lock, segment, 200) for _ in range(3)]:
        child.result()
    assert segment.buffer.cast("q")[0] == 600


@pytest.mark.parametrize("timeout_s", [-1, 0, 0.01, 0.12])
def test_wait_ends_at_its_timeout(fork, timeout_s):
    lock = Lock()
    holder = fork(ipc.hold, lock)
    holder.receive()
    began = time.monotonic()
    assert not lock.acquire(timeout_s=timeout_s)
    assert time.monotonic() - began >= timeout_s
    holder.send()
    with lock:
        assert not lock.owner_died


def test_next_holder_is_told_once_that_the_owner_died(start):
    lock = Lock()
    holder = start(ipc.hold, lock)
    holder.receive()
    holder.kill()
    with lock:
        assert lock.owner_died
    with lock:
        assert not lock.owner_died


def test_one_of_those_already_waiting_is_told_that_the_owner_died(fork):
    lock = Lock()
    holder = fork(ipc.hold, lock)
    holder.receive()
    waiters = [fork(ipc.acquire, lock) for _ in range(3)]
    for waiter in waiters:
        waiter.receive()
        waiter.wait_until_asleep()
    holder.kill()
    assert sorted(waiter.result() for waiter in waiters) == [False, False, True]


def test_killed_waiter_harms_nobody(fork):
    lock = Lock()
    with lock:
        killed, spared = fork(ipc.acquire, lock), fork(ipc.acquire, lock)
        for waiter in killed, spared:
            waiter.receive()
            waiter.wait_until_asleep()
        killed.kill()
    assert spared.result() is False


def test_held_lock_stays_mapped_when_its_handle_is_dropped(start):
    lock = Lock()
    holder = start(ipc.hold_and_forget, lock.name)
    holder.receive()
    holder.kill()
    assert lock.acquire(timeout_s=WAIT_S)
    assert lock.owner_died
    lock.release()


def test_thread_that_ends_counts_as_a_dead_owner():
    lock = Lock()
    thread = threading.Thread(target=lock.acquire)
    thread.start()
    thread.join()
    with lock:
        assert lock.owner_died


def test_only_the_holding_thread_can_release(fork):
    lock = Lock()
    with pytest.raises(RuntimeError, match="does not hold"):
        lock.release()
    with lock, ThreadPoolExecutor() as threads:
        assert isinstance(threads.submit(lock.release).exception(), RuntimeError)
        assert fork(ipc.call, lock, "release").result() == "RuntimeError"
    with pytest.raises(RuntimeError, match="does not hold"), lock:
        lock.release()


def test_second_acquire_is_an_error_and_not_a_hang():
    with Lock() as lock, pytest.raises(RuntimeError, match="already holds"):
        lock.acquire()


def test_exception_releases_it():
    lock = Lock()
    with pytest.raises(KeyError), lock:
        raise KeyError
    assert lock.acquire(timeout_s=0)
    lock.release()


def test_signal_interrupts_the_wait(fork):
    with Lock() as lock:
        waiter = fork(ipc.interrupted, KeyboardInterrupt, lock, "acquire")
        waiter.receive()
        waiter.wait_until_asleep()
        waiter.signal(signal.SIGUSR1)
        assert waiter.result() is KeyboardInterrupt


def test_other_threads_run_during_the_wait(fork):
    lock = Lock()
    holder = fork(ipc.hold, lock)
    holder.receive()
    releaser = threading.Timer(0.05, holder.send)
    releaser.start()
    assert lock.acquire(timeout_s=WAIT_S)
    lock.release()
    releaser.join()


def test_closed_lock_still_works():
    lock = Lock()
    other = Lock.open(lock.name)
    lock.close()
    with lock, ThreadPoolExecutor() as threads:
        assert threads.submit(other.acquire, timeout_s=0).result() is False
