"""The calls that are not inference. Each takes the service and the request, and returns the response's fields."""

from collections.abc import Awaitable, Callable
from typing import Any

from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving.frontends.grpc._wire import Message, values_of
from pbbackend.serving.frontends.service import Service, unsupported_extension

Fields = dict[str, Any]  # In protobuf's JSON form.

_SETTING_KINDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}


async def _server_live(service: Service, request: Message) -> Fields:
    return {"live": True}


async def _server_ready(service: Service, request: Message) -> Fields:
    return {"ready": not await service.models.unready()}


async def _server_metadata(service: Service, request: Message) -> Fields:
    return service.server_metadata()


async def _model_ready(service: Service, request: Message) -> Fields:
    return {"ready": await service.why_unready(request.name, request.version) is None}


async def _model_metadata(service: Service, request: Message) -> Fields:
    return service.model_metadata(request.name, request.version)


async def _model_config(service: Service, request: Message) -> Fields:
    return {"config": service.models.find(request.name, request.version).config}


async def _statistics(service: Service, request: Message) -> Fields:
    return service.statistics(request.name or None, request.version or None)


async def _log_settings(service: Service, request: Message) -> Fields:
    given = {name: value for name, value in request.settings.items() if value.ListFields()}  # Others only ask.
    settings = service.models.log_settings
    settings.change(values_of(given))
    return {"settings": {name: {_SETTING_KINDS[type(value)]: value} for name, value in settings.items()}}


def _check_repository(request: Message) -> None:
    if request.repository_name:
        raise RequestError("repository_name is not supported: leave it empty", ErrorCode.UNSUPPORTED)


async def _index(service: Service, request: Message) -> Fields:
    _check_repository(request)
    return {"models": await service.models.index(ready_only=request.ready)}


async def _load(service: Service, request: Message) -> Fields:
    _check_repository(request)
    await service.control("load", request.model_name, values_of(request.parameters))
    return {}


async def _unload(service: Service, request: Message) -> Fields:
    _check_repository(request)
    await service.control("unload", request.model_name, values_of(request.parameters))
    return {}


async def _no_regions(service: Service, request: Message) -> Fields:
    """There is never a region. Clients often list and clear them at their start, without using any."""
    return {}


async def _register_region(service: Service, request: Message) -> Fields:
    raise unsupported_extension("shared-memory")


async def _trace(service: Service, request: Message) -> Fields:
    raise unsupported_extension("trace")


QUERIES: dict[str, Callable[[Service, Message], Awaitable[Fields]]] = {
    "ServerLive": _server_live,
    "ServerReady": _server_ready,
    "ServerMetadata": _server_metadata,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": _statistics,
    "LogSettings": _log_settings,
    "RepositoryIndex": _index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
    "SystemSharedMemoryStatus": _no_regions,
    "SystemSharedMemoryUnregister": _no_regions,
    "SystemSharedMemoryRegister": _register_region,
    "CudaSharedMemoryStatus": _no_regions,
    "CudaSharedMemoryUnregister": _no_regions,
    "CudaSharedMemoryRegister": _register_region,
    "TraceSetting": _trace,
}
