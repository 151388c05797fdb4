"""run.log, log.jsonl and metrics.jsonl, and the trackers that follow the metrics.

The lines have the formats of any hub's files, so `log.reader` and `tracking.reader` read them.
"""

from pathlib import Path

from pbbackend._runfolder import names
from pbbackend.log import FileSink, JsonSink
from pbbackend.tracking import MetricsSink, MLflowReceiver, TensorBoardReceiver, WandBReceiver
from pbbackend.tracking.runs import Receiver

DEFAULT_EXPERIMENT = "pbbackend"


def sinks_for(folder: Path, receivers: list[Receiver]) -> list[FileSink]:
    return [
        FileSink(folder / names.TEXT_LOG),
        JsonSink(folder / names.JSON_LOG),
        MetricsSink(folder / names.METRICS, receivers=receivers),
    ]


def receivers_for(
    folder: Path,
    *,
    tensorboard: bool,
    mlflow: str | None,
    wandb: str | None,
    name: str,
    experiment: str = DEFAULT_EXPERIMENT,
) -> list[Receiver]:
    """Creates nothing. Raises ConfigError for a missing extra.

    `mlflow` is a tracking URI with its password, `experiment` is MLflow's, and `wandb` is a project.
    """
    receivers: list[Receiver] = []
    if tensorboard:
        receivers.append(TensorBoardReceiver(folder / names.TENSORBOARD))
    if mlflow is not None:
        receivers.append(MLflowReceiver(mlflow, experiment=experiment, name=name))
    if wandb is not None:
        receivers.append(WandBReceiver(wandb, name=name))
    return receivers
