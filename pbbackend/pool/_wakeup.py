"""Lets threads and asyncio tasks wait for something that another thread brings about."""

import contextlib
import queue
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from pbbackend._util.deadline import Deadline

if TYPE_CHECKING:
    import asyncio


class Wakeup:
    """Change the state, then call `notify`. It takes no lock, so Ctrl-C and `__del__` can leave none held."""

    def __init__(self) -> None:
        self._waiters: deque[Callable[[], object]] = deque()

    def notify(self) -> None:
        while self._waiters:
            with contextlib.suppress(IndexError, RuntimeError):  # Another thread came first, or a loop has closed.
                self._waiters.popleft()()

    def wait(self, is_ready: Callable[[], bool], timeout_s: float | None = None) -> bool:
        """False if the time ran out."""
        deadline = None if timeout_s is None else Deadline(timeout_s)
        while not is_ready():
            woken: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._waiters.append(partial(woken.put, None))
            if is_ready():
                break
            if deadline is None:
                woken.get()
            elif not deadline.wait(partial(_is_woken, woken)):
                return is_ready()
        return True

    async def wait_async(self, is_ready: Callable[[], bool], timeout_s: float | None = None) -> bool:
        import asyncio

        if timeout_s is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self.wait_async(is_ready)
            return is_ready()
        loop = asyncio.get_running_loop()
        while not is_ready():
            woken = loop.create_future()
            self._waiters.append(partial(loop.call_soon_threadsafe, set_outcome, woken, None, None))
            if not is_ready():
                await woken
        return True


def _is_woken(woken: "queue.SimpleQueue[None]", wait_s: float) -> bool:
    try:
        woken.get(timeout=wait_s)
    except queue.Empty:
        return False
    return True


def set_outcome(future: "asyncio.Future[object]", result: object, error: BaseException | None) -> None:
    """On the future's loop. Does nothing if it has been cancelled."""
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
