"""Fires the server's callbacks, and keeps the context that they see: a copy of the model, and a first batch."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from pbbackend._util import seeds
from pbbackend._util.samples import input_and_target
from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.federation._data_info import DataInfo
from pbbackend.federation._global_model import GlobalModel
from pbbackend.federation._history_writer import HistoryWriter
from pbbackend.tracking import TBWriter
from pbbackend.training import Context, Event
from pbbackend.training.callbacks import Callbacks
from pbbackend.training.components import Components


class ServerEvents:
    def __init__(
        self, config: Config, callbacks: Callbacks, *, components: Components, data: DataInfo, model: GlobalModel
    ) -> None:
        """Raises ConfigError if images are to be tracked, and there are none."""
        self._seed, self._tracks_images = config.seed, config.tracking.images
        self._callbacks, self._components, self._data, self._model = callbacks, components, data, model
        self._copy: nn.Module | None = None
        self.context = Context(self._model_copy)
        self.context.has_validation = data.val_rows > 0
        if self._tracks_images and not components.began_in_format_1 and _images_in(self._first_batch()) is None:
            raise ConfigError("tracking.images is true, but the inputs are not images: unset it")

    def open(self, folder: Path, history: HistoryWriter) -> None:
        self.context.out, self._history = folder, history

    def start_training(self, round: int, saved: dict[str, Any] | None) -> None:
        """`saved` is the callbacks' state in the checkpoint after that round, if the run resumes."""
        if self._callbacks or self._tracks_images:
            self.context.batch = self._first_batch()
        self.context.round = self.context.global_step = round
        if self._tracks_images and saved is None and (images := _images_in(self.context.batch)) is not None:
            framed = nn.functional.pad(images, (1, 1, 1, 1), value=float(images.min()))  # A border separates them.
            with self._history.scope(0):
                TBWriter().add_images("inputs", framed.unsqueeze(1) if images.ndim == 3 else framed, 0)
        self.fire(Event.ON_TRAIN_START)
        if saved is not None:  # After the start, so that nothing that it resets or counts differs from an unbroken run.
            self._callbacks.load_state_dict(saved)
        self._model.on_version = self._show_version
        self._show_version()

    def fire(self, event: Event) -> None:
        if self._callbacks:
            round = self.context.round
            with self._history.scope(round), seeds.seeded(self._seed, event.value, round):
                self._callbacks.fire(event, self.context)

    def _show_version(self) -> None:
        self._callbacks.new_version(self._model.version, self._model.tensors)

    def _first_batch(self) -> Any:
        with seeds.seeded(self._seed, "first batch"):
            return self._data.first_batch(self._components, self._data.takes_float64)

    def _model_copy(self) -> nn.Module:
        if self._copy is None:
            with seeds.preserved():  # So that a callback's draws do not depend on whether it is the first to look.
                self._copy = self._components.model(self._data.model_info.input_shape, self._data.model_info.outputs)
        self._copy.load_state_dict(self._model.tensors(), strict=False)  # Its state_dict may leave tensors out.
        return self._copy.eval()


def _images_in(batch: object) -> torch.Tensor | None:
    x = input_and_target(batch)[0]
    return x.float() if isinstance(x, torch.Tensor) and x.ndim in (3, 4) else None
