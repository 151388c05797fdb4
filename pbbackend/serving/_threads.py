"""Blocking work, awaited."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


async def in_thread(work: Callable[[], _Result]) -> _Result:
    """Not the loop's executor, which has few threads, and takes no work once Python is exiting."""
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="pbbackend-model", daemon=True).start()
    except RuntimeError:  # From 3.12 on, Python starts no thread once it is exiting.
        run()
    return await asyncio.wrap_future(future)
