"""Refuses to run where gevent or eventlet has replaced threads with greenlets."""

import sys

from pbbackend.errors import Error


def refuse_green_threads(what: str, error: type[Error]) -> None:
    """Raises `error` if threads are greenlets: one that waits in native code would stop all the others for good.

    `what` is the thing that needs threads, such as "a LogHub".
    """
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent is not None and gevent.is_module_patched("threading"):
        library, remedy = "gevent", "gevent.monkey.patch_all(thread=False, queue=False)"
    elif eventlet is not None and eventlet.is_monkey_patched("thread"):
        library, remedy = "eventlet", "eventlet.monkey_patch(thread=False)"
    else:
        return
    raise error(
        f"{what} needs real threads, but {library} has replaced them: "
        f"patch with {remedy}, or start it in a process that is not patched"
    )
