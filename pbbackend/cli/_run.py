"""pbbackend run"""

import contextlib
import gc
import os
import shlex
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pbbackend._runfolder import names
from pbbackend._runfolder.tables import VALIDATION_PREFIX
from pbbackend._util import console
from pbbackend._util.wording import counted
from pbbackend.cli import _restart
from pbbackend.cli._stdout import say
from pbbackend.errors import Error

if TYPE_CHECKING:
    from pbbackend.federation import Config, Result


def run(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML or JSON config.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the run's logs and results.")],
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a key. May be repeated.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Carry on from the folder's newest checkpoint.")] = False,
) -> None:
    """Run a federation."""
    from pbbackend.config import Config

    with warnings.catch_warnings(record=True) as caught:
        loaded = Config.load(config, overrides or ())
    execute(loaded, out, resume=resume, config_warnings=[str(warning.message) for warning in caught])


def execute(config: "Config", out: Path, *, resume: bool = False, config_warnings: Sequence[str] = ()) -> None:
    """`config_warnings` become the first records of the run's log."""
    from pbbackend.cli._progress import showing_progress
    from pbbackend.federation import Federation
    from pbbackend.federation.early_start import can_share, sharing_imports

    federation = Federation(config, out=out, resume=resume)
    will_be_refused = not resume and os.path.lexists(federation.out / names.CHECKPOINTS)  # That needs no torch.
    shares = _restart.is_like_a_stub and can_share(config) and not will_be_refused
    with (
        stopping_on_signals(federation.stop) as received,
        sharing_imports(config) if shares else contextlib.nullcontext(),
        showing_progress(config.train.rounds) as progress,
    ):
        gc.set_threshold(20_000)  # At the default, a sixth of importing torch is spent in the collector.
        progress.warnings = config_warnings
        try:
            result = federation.run(observer=progress)
        except Error as error:
            log = federation.out / names.TEXT_LOG
            console.warn(f"{error}. See {log}" if progress.has_begun else str(error))
            raise typer.Exit(128 + received[0] if received else 1) from None
    say(*_summary(result, config))
    if not result.finished:
        raise typer.Exit(128 + received[0])


@contextlib.contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """The first signal stops the run, which writes its results. A second exits at once."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        stop()
        if len(received) > 1:
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _best_round(result: "Result", config: "Config") -> list[str]:
    if result.best_round is None:
        return []
    measure = config.train.select_by
    score = result.metrics[VALIDATION_PREFIX + measure]
    return [f"The model and those scores are of round {result.best_round}, chosen by validation {measure} {score:.4f}"]


def _summary(result: "Result", config: "Config") -> list[str]:
    measured = [f"accuracy {result.accuracy:.2%}"] if result.accuracy is not None else []
    measured += [f"loss {result.loss:.4f}"] if result.loss is not None else []
    measured += [f"epsilon {result.epsilon:.4g}"] if result.epsilon is not None else []
    verb = "Finished" if result.finished else "Stopped after"
    lines = [
        f"{verb} {counted(result.rounds, 'round')} in {result.wall_s:.1f} s"
        + (f": {', '.join(measured)}" if measured else "")
        + (f" ({result.reason})" if result.finished and result.rounds < config.train.rounds else ""),
        *_best_round(result, config),
        f"Results are in {result.out}",
        f"  {names.TEXT_LOG:18} every process's log; filter it with `pbbackend logs`",
        f"  {names.HISTORY:18} a row a round",
        f"  {names.MODEL:18} sha256 {result.weights_sha256}",
    ]
    if config.tracking.tensorboard:
        lines.append(f"  {names.TENSORBOARD + '/':18} curves and images, for `tensorboard --logdir`")
    lines.append(f"For a page of charts: {shlex.join(['pbbackend', 'report', str(result.out)])}")
    if not result.finished:
        command = ["pbbackend", "run", str(result.out / names.CONFIG), "--out", str(result.out), "--resume"]
        lines.append(f"To carry on: {shlex.join(command)}")
    return lines
