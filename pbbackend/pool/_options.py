"""Checks a pool's options, and the process that it is to run in."""

import math
import sys
from collections.abc import Mapping, Sequence

from pbbackend._util import user_code
from pbbackend._util.green_threads import refuse_green_threads
from pbbackend.errors import BadType, BadValue, Error
from pbbackend.pool import _environment, messages
from pbbackend.pool._starter import StubSettings
from pbbackend.pool.outgoing import pack


def stub_settings(
    worker: str,
    *,
    args: object,
    threads: int | None,
    preload: Sequence[str] | None,
    env: Mapping[str, str] | None,
    start_timeout_s: float | None,
    concurrency: int,
    max_batch: int,
    max_wait_s: float,
) -> StubSettings:
    if start_timeout_s is not None and not (isinstance(start_timeout_s, int | float) and start_timeout_s > 0):
        raise BadValue(f"start_timeout_s is {start_timeout_s!r}, but must be a number of seconds above 0, or None")
    if not (isinstance(max_wait_s, int | float) and 0 <= max_wait_s < math.inf):
        raise BadValue(f"max_wait_s is {max_wait_s!r}, but must be a number of seconds from 0 up")
    if preload is None:
        preload = [name for name in ("numpy", "torch") if name in sys.modules]
    preload, env = [preload] if isinstance(preload, str) else list(preload), dict(env or {})
    for text in *preload, *env, *env.values():
        if not isinstance(text, str):
            raise BadType(f"preload and env take only strings, not {text!r}")
    _environment.check(env)
    threads = None if threads is None else checked_count("threads", threads, least=1)
    setup = messages.Setup(
        target=user_code.resolve(worker),
        torch_threads=_environment.torch_threads(env, threads),
        thread_variables=_environment.thread_variables(env, threads),
        concurrency=concurrency,
        args={} if args is None else args,
    )
    return StubSettings(
        setup=pack(messages.Setup, *setup),
        preload=preload,
        env=env,
        start_timeout_s=math.inf if start_timeout_s is None else start_timeout_s,
        concurrency=concurrency,
        max_batch=checked_count("max_batch", max_batch, least=1),
        max_wait_s=max_wait_s,
    )


def refuse_patched_modules() -> None:
    """The pool's threads need the real ones, even where threads themselves are not patched."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent is not None and any(map(gevent.is_module_patched, ("socket", "select", "subprocess", "queue"))):
        library = "gevent"
    elif eventlet is not None and any(map(eventlet.is_monkey_patched, ("socket", "select"))):
        library = "eventlet"
    else:
        refuse_green_threads("a StubPool", Error)
        return
    raise Error(f"a StubPool cannot run where {library} has patched the standard library: use another process")


def checked_count(name: str, value: object, *, least: int) -> int:
    if not isinstance(value, int) or value < least:
        raise BadValue(f"{name} is {value!r}, but must be a whole number from {least} up")
    return value
