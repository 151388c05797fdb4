"""The models that a server has loaded, which is all that a front end sees of the server."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from pbbackend.errors import ConfigError
from pbbackend.log import Logger, LogHub, get_logger
from pbbackend.serving._errors import ErrorCode, RequestError, brief
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._messages import InferRequest, InferResponse
from pbbackend.serving._metric_table import MetricTable
from pbbackend.serving._metrics import Metrics
from pbbackend.serving._signature import Signature
from pbbackend.serving._source import Config, Source
from pbbackend.serving.limits import Limits
from pbbackend.serving.scheduler import Scheduler
from pbbackend.serving.scheduler.fifo import FifoScheduler
from pbbackend.serving.scheduler.instances import Instances
from pbbackend.serving.triton.unsupported import without_effect


class Model:
    """One version of one model."""

    # These are set once it has loaded, since `auto_complete_config` can add to the config.
    config: Config
    signature: Signature
    scheduler: Scheduler

    def __init__(self, source: Source, instances: Instances, log: Logger) -> None:
        self.name, self.version = source.name, source.version
        self.instances = instances
        self._title = str(source)
        self._log = log

    def __str__(self) -> str:
        return self._title

    def wait_until_ready(self) -> None:
        self.config = self.instances.wait_until_loaded()
        self.signature = Signature(self.config)
        self.scheduler = FifoScheduler(self.instances)
        if ignored := without_effect(self.config):
            self._log.warning("%s: no effect here: %s", self._title, ", ".join(ignored))
        stubs = len(self.instances.health().stubs)
        self._log.info("%s is ready, on %d stub%s", self._title, stubs, "" if stubs == 1 else "s")

    def infer(self, request: InferRequest) -> AsyncIterator[InferResponse]:
        """The responses to the request. This call and the iteration can both raise RequestError."""
        self.signature.check(request)
        return self.scheduler.submit(request)


class ModelSet:
    """`launch` starts the models' stubs, and `wait_until_ready` blocks until they can take requests."""

    def __init__(
        self, sources: Sequence[Source], *, limits: Limits, log_settings: LogSettings, hub: LogHub | None
    ) -> None:
        self.log_settings = log_settings
        table = MetricTable.create()
        log = (get_logger if hub is None else hub.get_logger)("pbbackend.serving")
        self._by_name: dict[str, dict[str, Model]] = {}
        for source in sources:
            instances = Instances(
                source, limits=limits, log_settings=log_settings, metrics=table.arena, hub=hub, log=log
            )
            self._by_name.setdefault(source.name, {})[source.version] = Model(source, instances, log)
        self.metrics = Metrics(table, {(model.name, model.version): model.instances for model in self})

    def __iter__(self) -> Iterator[Model]:
        return (model for versions in self._by_name.values() for model in versions.values())

    def versions(self, name: str) -> list[str]:
        """In rising order."""
        return list(self._by_name[name])

    def find(self, name: str, version: str | None = None) -> Model:
        """The default is the highest version. Raises RequestError if there is no such model."""
        if name not in self._by_name:
            raise RequestError(f"there is no model {brief(name)}", ErrorCode.NOT_FOUND)
        versions = self._by_name[name]
        if version is None:
            return next(reversed(versions.values()))
        if version not in versions:
            message = f"model {name!r} has no version {brief(version)}: it has {', '.join(versions)}"
            raise RequestError(message, ErrorCode.NOT_FOUND)
        return versions[version]

    def launch(self) -> None:
        for model in self:
            model.instances.launch()

    def wait_until_ready(self) -> None:
        """Raises one ConfigError for all the models that cannot load."""
        _in_parallel(Model.wait_until_ready, list(self))

    def close(self, *, timeout_s: float | None) -> None:
        _in_parallel(lambda model: model.instances.close(timeout_s=timeout_s), list(self))


def _in_parallel(action: Callable[[Model], object], models: Sequence[Model]) -> None:
    """An interrupt does not wait for the threads, so that the caller can close what is still starting."""
    threads = ThreadPoolExecutor(len(models), "pbbackend-model")
    try:
        futures = []
        for model in models:
            try:
                futures.append(threads.submit(action, model))
            except RuntimeError:  # Python starts no thread once it is exiting.
                action(model)
        errors = [error for future in futures if (error := future.exception()) is not None]
    finally:
        threads.shutdown(wait=False)
    if len(errors) > 1 and all(isinstance(error, ConfigError) for error in errors):
        raise ConfigError("; ".join(map(str, errors)))
    if errors:
        raise errors[0]
