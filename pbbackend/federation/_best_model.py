"""Keeps the model that scores best on the validation part, and says when the run has waited long enough for another."""

import math
from collections.abc import Mapping
from typing import Any

from pbbackend._runfolder.checkpoints import BestState
from pbbackend._runfolder.tables import VALIDATION_PREFIX
from pbbackend._util.wording import counted
from pbbackend.config import Config
from pbbackend.federation._client_store import ClientStore
from pbbackend.federation._global_model import GlobalModel
from pbbackend.training.exchange import Weights


class BestModel:
    """Without a validation part it keeps none, and the run's result is its last model.

    Nor does it in a private run, whose model no score may choose.
    """

    def __init__(self, config: Config, model: GlobalModel, clients: ClientStore, *, has_validation: bool) -> None:
        self._train = config.train
        self._model = model
        self._clients = clients
        self._has_validation = has_validation and not config.privacy.is_on
        self.state: BestState | None = None
        self.waited = 0  # Evaluations since the best, or since the start.

    def reason_to_end(self, metrics: Mapping[str, float]) -> str | None:
        """Whether these scores reach `train.target_accuracy`."""
        target, prefix = self._train.target_accuracy, VALIDATION_PREFIX if self._has_validation else ""
        if target is None or not metrics.get(f"{prefix}accuracy", -1) >= target:
            return None
        return f"reached the target accuracy of {target:g}"

    def consider(self, round: int, metrics: Mapping[str, float]) -> str | None:
        """Call it after each evaluation, while the model is still the one that was scored. Returns a reason to end."""
        if not self._has_validation:
            return None
        name = VALIDATION_PREFIX + self._train.select_by
        sign = -1 if self._train.select_by == "accuracy" else 1
        best = math.inf if self.state is None else sign * self.state["metrics"].get(name, math.nan)
        # The model that reaches the target is the one that was asked for, even if an earlier one had a lower loss.
        if sign * metrics.get(name, math.nan) < best or self.reason_to_end(metrics):
            parameters, buffers = (vector.clone() for vector in self._model.weights)
            self.state = BestState(round=round, metrics=dict(metrics), parameters=parameters, buffers=buffers)
            self.waited = 0
            if self._model.exchange.local_names:
                self._clients.keep_as_best()
            return None
        self.waited += 1
        if self._train.patience is None or self.waited < self._train.patience:
            return None
        return f"{name} has not improved for {counted(self.waited, 'evaluation')}"

    def tensors(self) -> dict[str, Any]:
        """The state_dict of the run's result."""
        if self.state is None:
            return self._model.tensors()
        weights = Weights(self.state["parameters"], self.state["buffers"])
        return self._model.exchange.state_dict(weights, self._model.fixed)
