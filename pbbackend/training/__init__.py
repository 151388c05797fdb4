"""What runs for one client, and the callbacks that clients and the server share."""

from pbbackend.training._builtin_callbacks import EarlyStopping, LogImages, LogScalars, SaveModel
from pbbackend.training._client import Client, Report
from pbbackend.training._samples import LazySamples, Samples
from pbbackend.training.callbacks import Callback, Context, CounterCallback, Event
from pbbackend.training.correction import ClientHalf, Correction
from pbbackend.training.task import Link

__all__ = [
    "Callback",
    "Client",
    "ClientHalf",
    "Context",
    "Correction",
    "CounterCallback",
    "EarlyStopping",
    "Event",
    "LazySamples",
    "Link",
    "LogImages",
    "LogScalars",
    "Report",
    "Samples",
    "SaveModel",
]
