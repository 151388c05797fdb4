"""The worker that runs one instance of a Triton-style model in a stub: a batch of requests in, their results out."""

import asyncio
import contextvars
import importlib.machinery
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pbbackend as pb
from pbbackend._util.raised import Raised
from pbbackend.ipc import Arena
from pbbackend.serving import _tensors
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import InferRequest, InferResponse, InferResult, pack_result
from pbbackend.serving._metric_table import MetricTable
from pbbackend.serving._signature import Signature
from pbbackend.serving._source import Config, Source, StoredRun
from pbbackend.serving.triton import _logger, pb_utils
from pbbackend.serving.triton._requests import Unsupported
from pbbackend.serving.triton.unsupported import refuse_unsupported

_THIS_FOLDER = (f"{Path(__file__).parent}/",)
_MAX_ID_CHARACTERS = 200  # Of a request's id, in each of its log records.

log = pb.get_logger("pbbackend.serving")


def _import_model(file: Path) -> Any:
    """As in Triton, the version's folder is imported as a package, so that relative imports work too."""
    sys.path += [str(file.parent), str(file.parents[1])]
    package = importlib.machinery.ModuleSpec(file.parent.name, None, is_package=True)
    package.submodule_search_locations = [str(file.parent)]
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    module = importlib.import_module(f"{package.name}.{file.stem}")
    if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
        raise pb.ConfigError(f"{file} must define a class TritonPythonModel with a method execute")
    return module.TritonPythonModel


def _auto_complete(model_class: Any, config: Config) -> Config:
    if not hasattr(model_class, "auto_complete_config"):
        return config
    completed = model_class.auto_complete_config(pb_utils.ModelConfig(json.dumps(config)))
    if not isinstance(completed, pb_utils.ModelConfig):
        raise pb.ConfigError(f"auto_complete_config must return the config that it is given, not {completed!r}")
    refuse_unsupported(completed.as_dict())
    return completed.as_dict()


class Worker:
    def initialize(self, args: tuple[tuple[Any, ...], Arena, Mapping[str, Any]]) -> None:
        fields, metrics, log_settings = args
        source = Source(*fields)
        self._name = source.name
        self._loop = asyncio.Runner()
        _logger.bind_model_name(source.name)
        _logger.apply_settings(log_settings)
        pb_utils.MetricFamily._table = MetricTable(metrics)
        pb_utils._model_dir = str(source.folder / source.version)
        sys.modules["triton_python_backend_utils"] = pb_utils
        with pb.context(model=source.name):
            self._load(source)

    def _load(self, source: Source) -> None:
        if source.run is None:
            model_class = _import_model(source.folder / source.version / source.config["default_model_filename"])
            self._config = _auto_complete(model_class, source.config)
            self._model = model_class()
        else:
            from pbbackend.serving.triton._run_model import RunModel  # It imports torch.

            self._model = RunModel(source.folder, StoredRun(*source.run))
            self._config = source.config | {"output": [self._model.describe_output()]}
        self._signature = Signature(self._config)
        stub_index = int(os.environ["PBBACKEND_STUB"].rpartition("-")[2])
        model_args = {
            "model_config": json.dumps(self._config),
            "model_name": source.name,
            "model_version": source.version,
            "model_repository": str(source.folder),
        }
        if hasattr(self._model, "initialize"):
            self._call("initialize", model_args | source.instance_args[stub_index])

    def _call(self, method: str, *args: object) -> Any:
        """Only an async method runs under an event loop, so that the others can start one of their own."""
        result = getattr(self._model, method)(*args)
        return self._loop.run(result, context=contextvars.copy_context()) if inspect.iscoroutine(result) else result

    def describe(self) -> tuple[Config, bool]:
        """The completed config, and whether the model has an `is_ready`."""
        return self._config, hasattr(self._model, "is_ready")

    def is_ready(self) -> bool:
        return bool(self._call("is_ready"))

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            with pb.context(model=self._name):
                self._call("finalize")

    def execute(self, packed: Sequence[list[Any]], log_settings: Mapping[str, Any]) -> list[list[Any]]:
        """Returns a packed result for each packed request. One whose inputs are malformed does not reach the model."""
        _logger.apply_settings(log_settings)
        results: dict[int, InferResult] = {}
        batch: dict[int, pb_utils.InferenceRequest] = {}
        for index, request in enumerate(packed):
            try:
                batch[index] = self._to_triton(InferRequest.unpack(request))
            except RequestError as error:
                results[index] = RequestError(str(error), error.code)  # A copy has no traceback to keep arrays alive.
        if batch:
            results.update(zip(batch, self._run(list(batch.values())), strict=True))
        return [pack_result(results[index]) for index in range(len(packed))]

    def _to_triton(self, request: InferRequest) -> pb_utils.InferenceRequest:
        inputs = []
        for tensor in request.inputs:
            try:
                array = self._signature.inputs[tensor.name].to_model_shape(_tensors.to_array(tensor))
            except ValueError as error:
                raise RequestError(f"input {tensor.name!r} {error}") from None
            inputs.append(pb_utils.Tensor(tensor.name, array))
        return pb_utils.InferenceRequest(
            request_id=request.id,
            correlation_id=request.parameters.get("sequence_id", 0),
            inputs=inputs,
            requested_output_names=request.output_names or self._signature.outputs,
            timeout=request.parameters.get("timeout", 0),
            parameters=request.parameters,
        )

    def _run(self, batch: Sequence[pb_utils.InferenceRequest]) -> Sequence[InferResult]:
        """Log records carry a request's id only if the batch has no other request."""
        request_id = batch[0].request_id()[:_MAX_ID_CHARACTERS] if len(batch) == 1 else ""
        with pb.context(**{"request_id": request_id} if request_id else {}):
            try:
                responses = self._call("execute", list(batch))
            except (Exception, SystemExit) as error:
                log.exception("execute() raised")
                raised = Raised.of(error, ours=_THIS_FOLDER)
                raised = raised._replace(file=Path(raised.file).name)  # Clients must not learn the server's paths.
                code = ErrorCode.UNSUPPORTED if isinstance(error, Unsupported) else ErrorCode.INTERNAL
                return [RequestError(f"model {self._name!r} raised {raised}", code)] * len(batch)
            if (
                isinstance(responses, Sequence)
                and len(responses) == len(batch)
                and all(isinstance(response, pb_utils.InferenceResponse) for response in responses)
            ):
                return list(map(self._from_triton, batch, responses))
            found = f"a list of {len(responses)}" if isinstance(responses, list) else type(responses).__name__
            message = f"execute() of model {self._name!r} returned {found}, not one InferenceResponse for each request"
            log.error("%s", message)
            return [RequestError(message, ErrorCode.INTERNAL)] * len(batch)

    def _from_triton(self, request: pb_utils.InferenceRequest, response: pb_utils.InferenceResponse) -> InferResult:
        """As in Triton, an output has the type and shape that the model gave it, and is left out if it gave none."""
        if (failure := response.error()) is not None:
            return RequestError(failure.message(), ErrorCode(failure.code()))
        arrays = {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}
        outputs = []
        for name in request.requested_output_names():
            if name in arrays:
                try:
                    outputs.append(_tensors.from_array(name, self._signature.outputs[name].to_wire_shape(arrays[name])))
                except ValueError as error:
                    return RequestError(f"output {name!r} {error}")
        return InferResponse(outputs=outputs, parameters=response._parameters)
