"""The worker that runs one instance of a Triton-style model: a request's body in, the response's body out."""

import asyncio
import contextvars
import importlib.machinery
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pbbackend as pb
from pbbackend._util.raised import Raised
from pbbackend.serving import _protocol
from pbbackend.serving._metric_table import MetricTable
from pbbackend.serving._refusal import Refusal
from pbbackend.serving._signature import Signature
from pbbackend.serving._tensors import Array
from pbbackend.serving._unsupported import refuse_unsupported
from pbbackend.serving.triton import _logger, pb_utils
from pbbackend.serving.triton._requests import Unsupported

_OURS = (f"{Path(__file__).parent}/",)
_MAX_ID_CHARACTERS = 200  # Of a request's id, in each of its records.

log = pb.get_logger("pbbackend.serving")


def _import_model(file: Path) -> Any:
    """As Triton does: a module of the package that the version's folder is, so relative imports work too."""
    sys.path += [str(file.parent), str(file.parents[1])]
    package = importlib.machinery.ModuleSpec(file.parent.name, None, is_package=True)
    package.submodule_search_locations = [str(file.parent)]
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    module = importlib.import_module(f"{package.name}.{file.stem}")
    if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
        raise pb.ConfigError(f"{file} must define a class TritonPythonModel with a method execute")
    return module.TritonPythonModel


def _completed(model_class: Any, config: dict[str, Any]) -> dict[str, Any]:
    if not hasattr(model_class, "auto_complete_config"):
        return config
    completed = model_class.auto_complete_config(pb_utils.ModelConfig(json.dumps(config)))
    if not isinstance(completed, pb_utils.ModelConfig):
        raise pb.ConfigError(f"auto_complete_config must return the config that it is given, not {completed!r}")
    refuse_unsupported(completed.as_dict())
    return completed.as_dict()


class Worker:
    def initialize(self, args: Mapping[str, Any]) -> None:
        self._name, self._version = args["name"], args["version"]
        self._max_body_bytes = args["max_body_bytes"]
        self._loop = asyncio.Runner()
        _logger.name_model(self._name)
        _logger.apply_settings(args["logging"])
        pb_utils.MetricFamily._table = MetricTable(args["metrics"])
        pb_utils._model_dir = str(args["folder"] / self._version)
        sys.modules["triton_python_backend_utils"] = pb_utils
        with pb.context(model=self._name):
            self._load(args)

    def _load(self, args: Mapping[str, Any]) -> None:
        if args["run"] is None:
            model_class = _import_model(args["folder"] / self._version / args["config"]["default_model_filename"])
            self._config = _completed(model_class, args["config"])
            self._model = model_class()
        else:
            from pbbackend.serving.triton._run_model import RunModel

            self._model = RunModel(args["folder"], args["run"])
            self._config = args["config"] | {"output": [self._model.describe_output()]}
        self._signature = Signature(self._config)
        own = args["instances"][int(os.environ["PBBACKEND_STUB"].rpartition("-")[2])]
        shared = {
            "model_config": json.dumps(self._config),
            "model_name": self._name,
            "model_version": self._version,
            "model_repository": str(args["folder"]),
        }
        if hasattr(self._model, "initialize"):
            self._call("initialize", shared | own)

    def _call(self, method: str, *args: object) -> Any:
        """Only an async method runs under a loop, so the others can start one of their own."""
        result = getattr(self._model, method)(*args)
        return self._loop.run(result, context=contextvars.copy_context()) if inspect.iscoroutine(result) else result

    def describe(self) -> tuple[dict[str, Any], bool]:
        return self._config, hasattr(self._model, "is_ready")

    def is_ready(self) -> bool:
        return bool(self._call("is_ready"))

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            with pb.context(model=self._name):
                self._call("finalize")

    def infer(
        self, body: Array, head_bytes: int | None, is_compressed: bool, logging: Mapping[str, Any]
    ) -> _protocol.Reply:
        _logger.apply_settings(logging)
        try:
            body = _protocol.inflate(body, self._max_body_bytes) if is_compressed else body
            request = _protocol.read_request(body, head_bytes, self._signature)
            with pb.context(**{"request_id": request.id[:_MAX_ID_CHARACTERS]} if request.id else {}):
                response = self._execute(request)
            head: dict[str, Any] = {"model_name": self._name, "model_version": self._version}
            head |= {"parameters": response._parameters} if response._parameters else {}
            arrays = {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}
            return _protocol.write_response(head, request, arrays, self._signature)
        except Refusal as refusal:
            return _protocol.Reply(refusal.status, str(refusal), [])

    def _execute(self, request: _protocol.Request) -> pb_utils.InferenceResponse:
        theirs = pb_utils.InferenceRequest(
            request_id=request.id,
            correlation_id=request.parameters.get("sequence_id", 0),
            inputs=[pb_utils.Tensor(name, array) for name, array in request.inputs.items()],
            requested_output_names=request.outputs,
            timeout=request.parameters.get("timeout", 0),
            parameters=request.parameters,
        )
        try:
            responses = self._call("execute", [theirs])
        except (Exception, SystemExit) as error:
            log.exception("execute() raised")
            raised = Raised.of(error, ours=_OURS)
            raised = raised._replace(file=Path(raised.file).name)  # The server's folders are no client's business.
            status = 501 if isinstance(error, Unsupported) else 500
            raise Refusal(f"model {self._name!r} raised {raised}", status) from None
        match responses:
            case [pb_utils.InferenceResponse() as response]:
                if (failure := response.error()) is not None:
                    raise Refusal(failure.message(), failure._status)
                return response
        found = f"a list of {len(responses)}" if isinstance(responses, list) else type(responses).__name__
        message = f"execute() of model {self._name!r} returned {found}, not one InferenceResponse for each request"
        log.error("%s", message)
        raise Refusal(message, 500)
