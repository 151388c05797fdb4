"""Curves, images and parameters from any process, into metrics.jsonl and on to TensorBoard, MLflow and W&B."""

from pbbackend.tracking._kinds import AnalyticsDataType, LogWriterName
from pbbackend.tracking._lines import Point
from pbbackend.tracking._mlflow import MLflowReceiver
from pbbackend.tracking._sink import MetricsSink
from pbbackend.tracking._summary import SummaryRecord
from pbbackend.tracking._tb_writer import TBWriter
from pbbackend.tracking._tensorboard import TensorBoardReceiver
from pbbackend.tracking._wandb import WandBReceiver
from pbbackend.tracking._writers import LogWriter, MLflowWriter, WandBWriter
from pbbackend.tracking.reader import read_metrics

__all__ = [
    "AnalyticsDataType",
    "LogWriter",
    "LogWriterName",
    "MLflowReceiver",
    "MLflowWriter",
    "MetricsSink",
    "Point",
    "SummaryRecord",
    "TBWriter",
    "TensorBoardReceiver",
    "WandBReceiver",
    "WandBWriter",
    "read_metrics",
]
