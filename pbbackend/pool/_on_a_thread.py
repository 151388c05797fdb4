"""Waits that block, moved to a thread of their own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


async def await_on_a_thread(work: Callable[[], None], *, interrupt: Callable[[], None]) -> None:
    """If the task is cancelled, `interrupt` makes the work end, and the cancellation goes on once it has."""
    import asyncio

    working = on_a_thread(work)
    try:
        await asyncio.wrap_future(working)
    except asyncio.CancelledError:
        interrupting = on_a_thread(interrupt)
        await asyncio.gather(*map(asyncio.wrap_future, (interrupting, working)), return_exceptions=True)
        raise


def on_a_thread(work: Callable[[], None]) -> Future[None]:
    """Not the loop's executor, whose threads may all be blocked in calls to this very pool."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="pbbackend-await", daemon=True).start()
    return future
