"""Calling a stub on behalf of a client, and what each failure of the pool means to that client."""

from typing import Any

from pbbackend.errors import IpcError, PoolClosed, PoolFull, StubDied, StubError, StubTimeout
from pbbackend.pool import StubPool
from pbbackend.serving._errors import ErrorCode, RequestError


async def call_stub(pool: StubPool, method: str, *args: object, title: str, timeout_s: float) -> Any:
    """Raises RequestError, whose message starts with `title`."""
    try:
        return await pool.acall(method, *args, timeout_s=timeout_s)
    except StubTimeout as error:
        if error.stub:
            code, what = ErrorCode.DEADLINE_EXCEEDED, f"did not answer in {timeout_s:g} s"
        else:
            code, what = ErrorCode.UNAVAILABLE, f"is busy: no stub became free in {timeout_s:g} s"
    except StubDied as error:
        code, what = ErrorCode.UNAVAILABLE, f"lost a stub, which is being replaced: {cause_of(error)}"
    except StubError as error:
        code, what = ErrorCode.INTERNAL, f"failed: {cause_of(error)}"
    except (PoolFull, PoolClosed, IpcError) as error:
        code, what = ErrorCode.UNAVAILABLE, f"cannot take the request: {error}"
    raise RequestError(f"{title} {what}", code)


def cause_of(error: StubError) -> str:
    """Leaves out the stub's last log records, which may be about other clients' requests."""
    if not error.type_name:
        return str(error).partition("\n")[0]
    if error.type_name == "ConfigError":
        return error.text
    return f"{error.type_name}: {error.text} ({error.file}:{error.line})"
