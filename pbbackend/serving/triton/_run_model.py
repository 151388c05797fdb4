"""A run folder's model, in the shape of a Triton-style one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pbbackend.config import Config
from pbbackend.errors import ConfigError
from pbbackend.serving._source import StoredRun
from pbbackend.serving.triton._requests import InferenceRequest, InferenceResponse
from pbbackend.serving.triton._tensor import Tensor
from pbbackend.training.components import Components


class RunModel:
    """Takes samples, and gives targets, as the data's files hold them: it scales both as training did."""

    def __init__(self, folder: Path, run: StoredRun) -> None:
        self._run = run.info
        self._model = Components(Config.from_dict({"model": run.model_section}), {}).model(
            run.info["input_shape"], run.info["outputs"]
        )
        try:
            self._model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        except (RuntimeError, safetensors.SafetensorError) as error:
            cause = " ".join(str(error).split())
            raise ConfigError(f"model.safetensors does not load into {run.model_section['name']}: {cause}") from None
        self._model.eval()

    def describe_output(self) -> dict[str, Any]:
        sample = torch.zeros(1, *self._run["input_shape"], dtype=getattr(torch, self._run["input_dtype"]))
        return {"name": "output", "data_type": "TYPE_FP32", "dims": [-1, *self._predict(sample).shape[1:]]}

    def _predict(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.uint8:
            x = x.float().div_(self._run["scale"])
        if "x_scaling" in self._run:
            mean, deviation = map(torch.tensor, self._run["x_scaling"])
            x = (x - mean) / deviation
        with torch.no_grad():
            output: torch.Tensor = self._model(x).float()
        if "y_scaling" in self._run:
            mean, deviation = self._run["y_scaling"]
            output = output * deviation + mean
        return output

    def execute(self, requests: Sequence[InferenceRequest]) -> list[InferenceResponse]:
        outputs = [self._predict(torch.from_numpy(request.inputs()[0].as_numpy())) for request in requests]
        return [InferenceResponse([Tensor("output", output.numpy())]) for output in outputs]
