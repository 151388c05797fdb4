"""The worker in a sweep's stubs. It forks a process for each run, so that no run finds anything that another left."""

import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pbbackend._runfolder import names
from pbbackend._runfolder.settings import read_identity
from pbbackend._runfolder.status import State, read_status
from pbbackend._runfolder.tables import RoundRow
from pbbackend._util import gpus, portable
from pbbackend._util.exits import describe_exit
from pbbackend._util.kernel import signal_on_death_of
from pbbackend._util.raised import Raised
from pbbackend.config import Config
from pbbackend.errors import Error
from pbbackend.federation._federation import Federation
from pbbackend.federation._result import Result
from pbbackend.federation.observer import Observer
from pbbackend.ipc import Arena
from pbbackend.log import ConsoleSink
from pbbackend.log.recovery import recover_files

_MOST_WARNINGS = 20


class Worker:
    def initialize(self, args: Mapping[str, Any]) -> None:
        self._board = args["board"]

    def run(self, number: int, sections: dict[str, Any], out: Path, data: Arena | None) -> dict[str, Any]:
        """Returns the fields of an Outcome. `data` describes the loaded Dataset, and `number` is the run's place."""
        board, config = self._board.view(), Config.from_checked_dict(sections)

        def attempt(config: Config) -> dict[str, Any] | int:
            return _in_a_new_process(lambda: _SweptRun(config, out, data, board, number).outcome())

        outcome = attempt(config)
        if isinstance(outcome, int) and config.runtime.executor == "inline":
            # A client may have crashed. On a stub it is retried or left out, as it would be in a run of its own.
            runtime = config.runtime.model_copy(update={"executor": "stubs", "stubs": 1})
            outcome = attempt(config.model_copy(update={"runtime": runtime}))
        if isinstance(outcome, dict):
            return outcome
        recover_files({os.path.realpath(out / names.JSON_LOG)})
        return {"error": f"its process {describe_exit(outcome)}"}


def finished_result(out: Path, config: Config) -> Result | None:
    """That of the folder's run, if it has finished and is to get no more rounds. Other settings are not compared."""
    with contextlib.suppress(OSError, Error):
        if read_identity(out)["train.rounds"] == config.train.rounds and read_status(out, []).state is State.FINISHED:
            return Result.open(out)
    return None


def _in_a_new_process(function: Callable[[], dict[str, Any]]) -> dict[str, Any] | int:
    """What it returns, or else the process's exit code. This stub has imported torch, but never computes with it."""
    stub = os.getpid()
    with Arena() as reply:
        reply.put(None)
        if (child := os.fork()) == 0:
            try:
                signal_on_death_of(stub, signal.SIGKILL)
                reply.put(function())
                sys.stdout.flush()
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return reply.get() or code


class _Progress(Observer):
    def __init__(self, rounds: Any, number: int) -> None:
        self._rounds, self._number = rounds, number
        self.logged = io.StringIO()
        self.sinks = [ConsoleSink(self.logged, level="WARNING", style="json")]

    def on_round(self, row: RoundRow) -> None:
        self._rounds[self._number] = row.round


class _SweptRun(Federation):
    _takes_over_logging = True

    def __init__(self, config: Config, out: Path, data: Arena | None, board: Mapping[str, Any], number: int) -> None:
        super().__init__(config, out=out, resume=True)
        self._loaded = None if data is None else portable.restore(data.view())
        self._board = board
        self._progress = _Progress(board["rounds"], number)

    def _should_stop(self) -> bool:
        return bool(self._board["stop"][0])

    def _earlier_result(self) -> Result | None:
        return finished_result(self.out, self.config)

    def outcome(self) -> dict[str, Any]:
        try:
            result = self.run(observer=self._progress)
        except (Exception, SystemExit) as error:
            if self._should_stop():
                return {"is_finished": False}
            if gpus.fault():  # As good as a crash.
                raise
            return {"error": str(error if isinstance(error, Error) else Raised.of(error))}
        messages = (json.loads(line)["message"] for line in self._progress.logged.getvalue().split("\n") if line)
        warnings = list(dict.fromkeys(messages))[:_MOST_WARNINGS]
        return {"is_finished": result.finished, "accuracy": result.accuracy, "loss": result.loss, "warnings": warnings}
