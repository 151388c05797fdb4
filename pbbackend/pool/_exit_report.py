"""Builds the log record and the error message for a stub that died."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pbbackend._util.exits import describe_exit
from pbbackend._util.text import one_line
from pbbackend.log import Record
from pbbackend.log.routing import PoolHub
from pbbackend.pool._output import Output
from pbbackend.pool._slot import Slot
from pbbackend.pool.messages import CUDA_FAULT_STATUS

_LAST_RECORDS_WAIT_S = 0.5


@dataclass(frozen=True, kw_only=True)
class Death:
    """Of a stub, or of an attempt to start one."""

    name: str
    pid: int | None
    cause: str
    last_line_of: Output | None  # The output of a fork server that failed. Its last line completes the cause.
    outputs: Sequence[Output]
    fields: Mapping[str, object]  # Of the call that it was running, if it was running just one.
    method: str | None  # Of the call that it died in by itself.
    level: int | None  # None if it is not worth a record.
    is_clean: bool  # It was told to stop, and did.
    restart_in_s: float | None  # None for never.
    plan: str  # The same in words. Empty while the pool closes.

    def summary(self) -> str:
        who = f"{self.name} (pid {self.pid})" if self.pid else self.name
        tail = self.last_line_of.tail if self.last_line_of is not None else None
        return f"{who} {self.cause}" + (f" after printing: {tail[-1]}" if tail else "")

    def record(self) -> Record:
        """With the Python stack that it printed as it died, in place of an exception's."""
        assert self.level is not None
        message = self.summary() + (f" during {self.method}()" if self.method else "")
        return Record(
            __file__,
            Death.record.__code__.co_firstlineno,
            self.level,
            f"{message}; {self.plan}" if self.plan else message,
            time=time.time(),
            pid=os.getpid(),
            logger="pbbackend.pool",
            fields={**self.fields, "stub": self.name},
            exception="\n".join(self.outputs[-1].stack if self.outputs else ()) or None,
        )

    def last_output(self, hub: PoolHub) -> str:
        """Its last records and standard error. Waits a moment for the hub to read them."""
        if self.is_clean or not self.outputs:
            return ""
        errors = self.outputs[-1]
        recent = hub.recent_lines(self.pid, timeout_s=_LAST_RECORDS_WAIT_S) if self.pid else ""
        sections = {
            "Its last records": [line for line in recent.splitlines() if f" {errors.file}:0 " not in line],
            "Its last output on standard error": [one_line(hub.route.redacted(line)) for line in errors.tail],
        }
        texts = {title: "".join(f"\n  {line}" for line in lines) for title, lines in sections.items()}
        return "".join(f"\n{title}:{text}" for title, text in texts.items() if text)


def describe_status(code: int) -> str:
    return "ended because its CUDA context had faulted" if code == CUDA_FAULT_STATUS else describe_exit(code)


def describe_death(
    slot: Slot, cause: str, last_line_of: Output | None, *, was_stopping: bool, is_closing: bool, is_shortage: bool
) -> Death:
    """Also counts it against the slot's restarts."""
    stub = slot.stub
    calls = [] if stub is None else [call for call in list(stub.calls.values()) if call.is_unanswered]
    call = calls[0] if calls else None
    is_clean = was_stopping and cause == describe_exit(0)
    if stub is not None and stub.kill_reason is not None:
        cause, last_line_of = f"was killed because {stub.kill_reason}", None
    elif stub is not None and stub.start_error is not None:
        cause, last_line_of = f"could not start: {stub.start_error}", None
    if is_closing:
        level = logging.WARNING if (was_stopping or call is not None) and not is_clean else None
        restart_in_s, plan = None, ""
    elif slot.is_retiring:
        level, restart_in_s, plan = None if is_clean else logging.ERROR, None, ""
    elif is_shortage and slot.has_been_ready:
        level = None if slot.shortages_in_a_row else logging.ERROR
        restart_in_s, plan = slot.count_shortage(), "trying again until the shortage has passed"
    else:
        level, restart_in_s = logging.ERROR, slot.count_death()
        plan = _describe_restart(slot, restart_in_s)
    return Death(
        name=slot.name,
        pid=None if stub is None else stub.pid,
        cause=cause,
        last_line_of=last_line_of,
        outputs=() if stub is None else stub.outputs,
        method=None if call is None or stub is None or stub.kill_reason is not None else call.method,
        fields=calls[0].fields if len(calls) == 1 else {},
        level=level,
        is_clean=is_clean,
        restart_in_s=restart_in_s,
        plan=plan,
    )


def _describe_restart(slot: Slot, restart_in_s: float | None) -> str:
    if restart_in_s is not None:
        return f"restarting it in {restart_in_s:g} s" if restart_in_s else "restarting it"
    return f"giving it up after {slot.deaths_in_a_row} deaths in a row" if slot.has_been_ready else "giving it up"
