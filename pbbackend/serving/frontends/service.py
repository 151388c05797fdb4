"""What the front ends share: the models, the limits, the metrics, and the answers that are the same on every wire."""

import asyncio
import importlib.metadata
from typing import Any

from pbbackend.log import Logger
from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._metrics import Metrics
from pbbackend.serving._models import ModelSet
from pbbackend.serving.limits import Limits

ABANDONED = 499  # The status under which a request is counted if its client left.
MAX_FIELDS = 10_000  # A request's tensors and parameters each cost far more memory than they take on the wire.

_HTTP_STATUSES = {  # Any other code is a 400, as in Triton.
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.INTERNAL: 500,
    ErrorCode.UNSUPPORTED: 501,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.DEADLINE_EXCEEDED: 504,
}
_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "logging",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
]


def http_status(code: ErrorCode) -> int:
    return _HTTP_STATUSES.get(code, 400)


def unsupported_extension(name: str, *, asker: str = "the request") -> RequestError:
    return RequestError(f"{asker} asks for the {name} extension, which is not supported")


def check_parameter_name(name: str) -> None:
    if name.startswith("triton_"):
        raise RequestError(f"parameter {brief(name)} is not allowed: names that start with triton_ are reserved")


class Service:
    """Everything here is used on the models' event loop alone."""

    def __init__(self, models: ModelSet, *, limits: Limits, log: Logger) -> None:
        self.models = models
        self.limits = limits
        self.log = log
        self.metrics = Metrics(models)
        self._controls: set[asyncio.Task[None]] = set()

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "pbbackend", "version": importlib.metadata.version("pbbackend"), "extensions": _EXTENSIONS}

    def model_metadata(self, name: str, version: str | None) -> dict[str, Any]:
        model = self.models.find(name, version)
        return {
            "name": model.name,
            "versions": [model.version] if version else self.models.versions(name),
            "platform": model.platform,
            "inputs": [spec.describe() for spec in model.signature.inputs.values()],
            "outputs": [spec.describe() for spec in model.signature.outputs.values()],
        }

    def statistics(self, name: str | None, version: str | None) -> dict[str, Any]:
        try:
            return {"model_stats": self.models.statistics(name, version)}
        except RequestError as error:  # For an unknown model, Triton gives INVALID_ARG here and NOT_FOUND elsewhere.
            raise RequestError(str(error)) from None

    async def why_unready(self, name: str, version: str | None) -> str | None:
        """None if the model is ready. As in Triton, one that does not exist is only not ready."""
        try:
            model = self.models.find(name, version)
        except RequestError as error:
            return str(error)
        return None if await model.is_ready() else f"{model} is not ready"

    async def control(self, action: str, name: str, parameters: dict[str, Any]) -> None:
        """Loads or unloads a model. Once begun, that goes on even if the client leaves."""
        if action == "load":
            work = self.models.load(name, parameters)
        elif isinstance(dependents := parameters.get("unload_dependents", False), bool):
            work = self.models.unload(name, unload_dependents=dependents)
        else:
            raise RequestError(f"parameter 'unload_dependents' is {brief(dependents)}, but must be true or false")
        task = asyncio.create_task(work)
        self._controls.add(task)
        task.add_done_callback(self._end_control)
        await asyncio.wait([task])
        task.result()

    def _end_control(self, task: asyncio.Task[None]) -> None:
        self._controls.remove(task)
        if not task.cancelled():
            task.exception()  # Or asyncio would log the error of a load whose client has left.

    def as_request_error(self, error: Exception) -> RequestError:
        """Any other kind of error is a fault of the server, so it is logged."""
        if isinstance(error, RequestError):
            return error
        self.log.error("a request failed inside the server", exc_info=error)
        return RequestError(f"the server failed with {type(error).__name__}: see its log", ErrorCode.INTERNAL)
