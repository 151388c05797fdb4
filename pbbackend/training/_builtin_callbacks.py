"""Callbacks for the common jobs. Each works in clients and on the server, given an event that happens there."""

import math
import os
import re
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from pbbackend._runfolder import names, state_files
from pbbackend._runfolder.tables import VALIDATION_PREFIX
from pbbackend._util.samples import input_and_target
from pbbackend._util.wording import counted
from pbbackend.errors import BadValue
from pbbackend.tracking import TBWriter
from pbbackend.training.callbacks import Callback, Context, CounterCallback, Event

_MORE_IS_BETTER = re.compile(
    r"accuracy|f1|fbeta|auroc|precision|recall|jaccard|dice|(?<![a-z])(acc|auc|m?iou|r2)(?![a-z])", re.IGNORECASE
)


class LogScalars(CounterCallback):
    """Sends each of the context's metrics to the trackers, as `<prefix><metric>` at the global step."""

    def __init__(
        self, event: Event = Event.ON_BATCH_END, *, event_freq: int = 1, prefix: str = "batch/", name: str = "scalars"
    ) -> None:
        super().__init__(event, None, name, event_freq)
        self._prefix = prefix

    def _act(self, context: Context) -> None:
        writer = TBWriter()
        for metric, value in context.metrics.items():
            writer.add_scalar(self._prefix + metric, value, context.global_step)


class LogImages(CounterCallback):
    """Sends a grid of the batch's first inputs to the trackers. The server's batch is the start of the test set."""

    def __init__(
        self,
        event: Event = Event.ON_EPOCH_END,
        *,
        event_freq: int = 1,
        tag: str = "inputs",
        max_images: int = 32,
        name: str = "images",
    ) -> None:
        super().__init__(event, None, name, event_freq)
        self._tag = tag
        self._max_images = max_images

    def _act(self, context: Context) -> None:
        if context.batch is not None:
            inputs = input_and_target(context.batch)[0]
            if not isinstance(inputs, Tensor):
                raise BadValue(f"{self.name} needs a batch whose input is one tensor of images")
            images = inputs[: self._max_images]
            TBWriter().add_images(self._tag, images.unsqueeze(1) if images.ndim == 3 else images, context.global_step)


class SaveModel(CounterCallback):
    """Saves the model as `round-<n>.safetensors`, or `client-<id>-step-<n>.safetensors`, in a folder of the run's."""

    def __init__(
        self,
        event: Event = Event.ON_ROUND_END,
        *,
        event_freq: int = 1,
        folder: str | os.PathLike[str] = names.SAVED_MODELS,
        name: str = "save_model",
    ) -> None:
        super().__init__(event, None, name, event_freq)
        self._folder = os.fspath(folder)

    def _act(self, context: Context) -> None:
        owner = "round" if context.client_id is None else f"client-{context.client_id}-step"
        path = Path(context.out, self._folder, f"{owner}-{context.global_step}.safetensors")
        path.parent.mkdir(parents=True, exist_ok=True)
        state_files.save_weights(path, context.model.state_dict())


class EarlyStopping(Callback):
    """Stops once a metric has gone `patience` evaluations, or in a client epochs, without improving by `min_delta`.

    `mode` says whether less or more is better; by default more is, for a name like "accuracy", "f1" or "auc".
    On the server, a metric is taken from the validation part if the run has one.
    """

    def __init__(
        self,
        metric: str = "loss",
        *,
        patience: int = 5,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
        name: str = "early_stopping",
    ) -> None:
        super().__init__(name)
        if patience < 1 or mode not in ("min", "max", None):
            raise BadValue(f'patience is {patience!r} and mode {mode!r}, but must be at least 1, and "min" or "max"')
        self._metric = metric
        self._patience = patience
        self._min_delta = min_delta
        is_score = _MORE_IS_BETTER.search(metric) and not metric.endswith(("_std", "loss"))
        self._sign = -1 if mode == "max" or (mode is None and is_score) else 1
        self._best = math.inf
        self._waited = 0

    def on_train_start(self, context: Context) -> None:
        if context.client_id is not None:  # Each task starts from another global model.
            self._best, self._waited = math.inf, 0

    def on_event(self, event: Event, context: Context) -> None:
        if event not in (Event.ON_ROUND_END, Event.ON_EPOCH_END):
            return
        if self._metric not in context.metrics:
            if "loss" not in context.metrics:  # A round without an evaluation.
                return
            raise BadValue(f"{self.name} watches {self._metric!r}, but the metrics are {', '.join(context.metrics)}")
        on_validation = VALIDATION_PREFIX + self._metric
        name = on_validation if context.has_validation and on_validation in context.metrics else self._metric
        value = self._sign * context.metrics[name]
        self._best, self._waited = (
            (value, 0) if value < self._best - self._min_delta else (self._best, self._waited + 1)
        )
        if self._waited >= self._patience:
            context.stop(f"{name} has not improved for {counted(self._waited, 'evaluation')}")

    def state_dict(self) -> dict[str, Any]:
        return {"_best": self._best, "_waited": self._waited}
