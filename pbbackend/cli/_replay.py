"""pbbackend replay"""

from pathlib import Path
from typing import Annotated, Any

import typer

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import parsing
from pbbackend._runfolder.logs import DEFAULT_EXPERIMENT, receivers_for
from pbbackend._runfolder.settings import read_config
from pbbackend._runfolder.status import State, read_status
from pbbackend._util.console import warn
from pbbackend.errors import ConfigError, DataError
from pbbackend.log.recovery import recover_files
from pbbackend.tracking import runs


def replay(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or a metrics file.")],
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Write DIR/tensorboard.")] = False,
    mlflow: Annotated[str | None, typer.Option(metavar="URI", help="An MLflow tracking URI.")] = None,
    experiment: Annotated[
        str | None, typer.Option("--experiment", metavar="NAME", help="The MLflow experiment, in place of the run's.")
    ] = None,
    wandb: Annotated[str | None, typer.Option(metavar="PROJECT", help="A W&B project.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The name of a new run in the tracker.")
    ] = None,
) -> None:
    """Send a finished or interrupted run to trackers. Each gets only the points that it does not have yet.

    With no tracker named, they are those of the run's own config.
    """
    path = (run / names.METRICS if run.is_dir() else run).resolve()
    if not path.is_file():
        raise DataError(f"{path} does not exist: give a run's folder, or the file of a MetricsSink")
    folder = path.parent
    if not tensorboard and mlflow is None and wandb is None:
        chosen = _tracking_section(folder)
        tensorboard, mlflow, wandb = bool(chosen.get("tensorboard")), chosen.get("mlflow"), chosen.get("wandb")
    if mlflow is None and experiment is not None:
        raise ConfigError("--experiment is for MLflow: add --mlflow URI")
    if mlflow is not None and experiment is None:
        experiment = _tracking_section(folder).get("mlflow_experiment")
    receivers = receivers_for(
        folder,
        tensorboard=tensorboard,
        mlflow=mlflow,
        experiment=DEFAULT_EXPERIMENT if experiment is None else experiment,
        wandb=wandb,
        name=name or folder.name,
    )
    if not receivers:
        raise ConfigError("name a tracker: --tensorboard, --mlflow URI or --wandb PROJECT")
    recover_files({str(path)})
    outcomes = runs.replay(path, receivers, warn, state=_state_of_run(path))
    for receiver, sent in zip(receivers, outcomes, strict=True):
        if sent is not None:
            warn(f"{receiver!r}: sent {sent:,} points")
    if None in outcomes:
        raise typer.Exit(1)


def _state_of_run(metrics: Path) -> runs.RunState | None:
    """None if the file is not a federation's."""
    folder = metrics.parent
    if metrics.name != names.METRICS or not names.is_run(folder):
        return None
    state = read_status(folder, []).state
    return runs.RunState.KILLED if state is State.INTERRUPTED else runs.RunState(state)


def _tracking_section(folder: Path) -> dict[str, Any]:
    try:
        with parsing(folder / names.CONFIG):
            return dict(read_config(folder).get("tracking", {}))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ConfigError(f"cannot read {folder / names.CONFIG}: {error.strerror}") from None
