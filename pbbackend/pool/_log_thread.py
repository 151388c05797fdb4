"""The thread that does all of a pool's logging, so that a stalled hub holds up no reply and no deadline."""

import math
import threading
from collections.abc import Callable
from functools import partial

from pbbackend._util.deadline import POLL_S, Deadline
from pbbackend.log.routing import Forward, PoolHub
from pbbackend.pool._event_loop import EventLoop
from pbbackend.pool._exit_report import Death
from pbbackend.pool._output import Output


class LogThread:
    """Its methods return at once, but for `flush` and `close`, and take effect in the order called."""

    def __init__(self, hub: PoolHub) -> None:
        self.is_muted = False  # Deaths leave no record.
        self.sink = Forward(hub.route)
        self.log = hub.get_logger("pbbackend.pool")
        self._hub = hub
        self._followed: dict[Output, None] = {}
        self._holding_stacks: set[Output] = set()
        self._closing = threading.RLock()  # Nothing may be posted while the loop closes.
        self._loop = EventLoop()
        self._thread = threading.Thread(target=self._run, name="pbbackend-output", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._loop.close()
            raise

    def follow(self, output: Output) -> None:
        self._loop.post(partial(self._follow, output))

    def close_output(self, output: Output) -> None:
        """Logs all that is left in it."""
        self._loop.post(partial(self._close_output, output))
        self._loop.post(output.log_stack)

    def report(self, death: Death, on_logged: Callable[[str], None]) -> None:
        """Logs the death after all that the stub logged or printed. Then `on_logged` gets the message for its error."""
        for output in death.outputs:
            self._loop.post(partial(self._close_output, output))
        self._loop.post(partial(self._report, death, on_logged))

    def flush(self, deadline: Deadline) -> bool:
        """Blocks until all that the pipes hold now is in the hub's rings. False if time ran out."""
        done = threading.Event()
        with self._closing:
            self._loop.post(self._flush)
            self._loop.post(done.set)
        while not Deadline(min(POLL_S, deadline.left_s)).wait(done.wait) and self._thread.is_alive():
            if deadline.passed:
                return False
        return True

    def close(self) -> None:
        """Blocks until all is logged."""
        self._loop.post(self._loop.stop)
        self._thread.join()
        with self._closing:
            self._loop.close()

    def _run(self) -> None:
        while True:
            try:
                self._loop.run(self._log_due_stacks)
                return
            except Exception:  # It must go on, because restarts and `close` wait for its reports.
                self.log.exception("the pool could not log a stub's output or death")
                self._loop.check_at(0)

    def _follow(self, output: Output) -> None:
        self._loop.watch(output.fd, partial(self._read, output))
        self._followed[output] = None

    def _flush(self) -> None:
        for output in self._followed:
            output.flush()

    def _read(self, output: Output) -> None:
        if not output.read():
            self._loop.unwatch(output.fd)
        if output.stack_due_at < math.inf:
            self._holding_stacks.add(output)
            self._loop.check_at(output.stack_due_at)

    def _log_due_stacks(self, now: float) -> None:
        holding, self._holding_stacks = self._holding_stacks, set()
        for output in holding:
            if output.stack_due_at <= now:
                output.log_stack()
            elif output.stack_due_at < math.inf:
                self._holding_stacks.add(output)
                self._loop.check_at(output.stack_due_at)

    def _close_output(self, output: Output) -> None:
        self._followed.pop(output, None)
        self._holding_stacks.discard(output)
        self._loop.unwatch(output.fd)
        output.close()

    def _report(self, death: Death, on_logged: Callable[[str], None]) -> None:
        summary, last_output = death.summary(), ""
        try:
            last_output = death.last_output(self._hub)
            if death.level is not None and not self.is_muted:
                self.sink.emit([death.record()])
            elif death.outputs:
                death.outputs[-1].log_stack()
        finally:
            on_logged(summary + last_output)
