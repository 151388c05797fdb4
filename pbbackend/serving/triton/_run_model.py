"""A run folder's model, with the interface of a Triton-style one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pbbackend._runfolder import names
from pbbackend._runfolder.formats import Damaged
from pbbackend._runfolder.model_file import ModelInfo, read_weights
from pbbackend.config import Config
from pbbackend.data.columns import Columns
from pbbackend.errors import BadValue, ConfigError
from pbbackend.serving._source import StoredRun
from pbbackend.serving.triton._requests import InferenceRequest
from pbbackend.serving.triton._responses import InferenceResponse, TritonError
from pbbackend.serving.triton._tensor import Tensor
from pbbackend.training.batch import type_for_bytes, type_for_floats
from pbbackend.training.components import Components


class RunModel:
    """Its input and output are in the units of the data's files: it scales both as training did."""

    def __init__(self, folder: Path, run: StoredRun) -> None:
        self._info = info = ModelInfo(**run.info)
        self._columns = None if info.columns is None else Columns.from_json(info.columns)
        components = Components(Config.from_dict({"model": run.model_section}), {})
        self._model = components.model(info.input_shape, info.outputs)
        try:
            self._model.load_state_dict(read_weights(folder))
        except (RuntimeError, Damaged) as error:
            cause = " ".join(str(error).split())
            raise ConfigError(f"{names.MODEL} does not load into {run.model_section['name']}: {cause}") from None
        self._model.eval()

        def output_for(dtype: torch.dtype) -> object:
            return self._model(torch.zeros(1, *info.input_shape, dtype=dtype))

        self._bytes_as = self._floats_as = type_for_floats(self._model, output_for)
        if info.input_dtype == "uint8" and info.scale == 1 and self._floats_as == torch.float32:
            self._bytes_as = type_for_bytes(output_for)

    def describe_output(self) -> dict[str, Any]:
        sample = torch.zeros(1, *self._info.input_shape, dtype=getattr(torch, self._info.input_dtype))
        return {"name": "output", "data_type": "TYPE_FP32", "dims": [-1, *self._predict(sample).shape[1:]]}

    def _predict(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.uint8:
            x = x.to(self._bytes_as) if self._info.scale == 1 else x.to(self._floats_as).div_(self._info.scale)
        if self._info.x_scaling is not None:
            x_mean, x_deviation = map(torch.tensor, self._info.x_scaling)
            x = (x - x_mean) / x_deviation
        with torch.no_grad():
            output: torch.Tensor = self._model(x.to(self._floats_as) if x.is_floating_point() else x).float()
        if self._info.y_scaling is not None:
            y_mean, y_deviation = self._info.y_scaling
            output = output * y_deviation + y_mean
        return output

    def _as_pixels(self, rows: NDArray[Any]) -> NDArray[np.uint8]:
        if not np.array_equal(rows, np.clip(np.rint(rows), 0, 255)):
            raise BadValue("the features must be pixels, which are whole numbers from 0 to 255")
        return rows.astype(np.uint8).reshape(len(rows), *self._info.input_shape)

    def execute(self, requests: Sequence[InferenceRequest]) -> list[InferenceResponse]:
        return list(map(self._answer, requests))

    def _answer(self, request: InferenceRequest) -> InferenceResponse:
        x = request.inputs()[0].as_numpy()
        try:
            if self._columns is not None and x.dtype != np.uint8:
                x = self._columns.encode_request(x)
                x = self._as_pixels(x) if self._info.input_dtype == "uint8" else x
        except BadValue as error:
            return InferenceResponse(error=TritonError(str(error), TritonError.INVALID_ARG))
        return InferenceResponse([Tensor("output", self._predict(torch.from_numpy(x)).numpy())])
