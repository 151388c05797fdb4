"""Federation: starts the log, the executor and the server, and takes them down again."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pbbackend._util.raised import Raised
from pbbackend._util.text import one_line
from pbbackend.config import Config
from pbbackend.errors import BadType, ConfigError, Error, HubError, RunError, StubError
from pbbackend.federation._folder import RunFolder
from pbbackend.federation._result import Result
from pbbackend.federation.executors import EXECUTORS, Executor, Stopped
from pbbackend.log import FileSink, JsonSink, LogHub
from pbbackend.log.routing import Forward, has_hub
from pbbackend.tracking import MetricsSink
from pbbackend.tracking.runs import receivers_for

if TYPE_CHECKING:
    from torch import Tensor, nn

    from pbbackend.federation._strategy import Strategy
    from pbbackend.training import Callback, Client

_FOR_CLIENTS = ("model", "client", "loss", "optimizer", "client_callbacks")


class Federation:
    """One run of a config, with its results in the folder `out`.

    With `resume`, carries on from that folder's newest checkpoint. The run's records also go to `hub`, if one is
    given. The other arguments take the place of what the config names, or for callbacks add to it. Stubs import
    what they need by name, so `model`, `client`, `loss` and `optimizer` must be defined at the top level of a file.
    """

    def __init__(
        self,
        config: Config,
        *,
        out: str | os.PathLike[str],
        hub: LogHub | None = None,
        resume: bool = False,
        data: object = None,
        model: Callable[..., nn.Module] | None = None,
        client: type[Client] | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | type | None = None,
        optimizer: Callable[..., object] | None = None,
        strategy: Strategy | type[Strategy] | None = None,
        callbacks: Iterable[Callback] = (),
        client_callbacks: Iterable[Callback] = (),
    ) -> None:
        if not isinstance(config, Config):
            raise BadType(f"config must be a Config, from Config.load or Config.from_dict, not {type(config).__name__}")
        if not isinstance(model, type) and hasattr(model, "state_dict"):
            raise BadType(
                "model must be a class, or a function that builds the model, so that the seed decides its weights"
            )
        self.config = config
        self.out = Path(out).expanduser().absolute()
        self._hub = hub
        self._resume = resume
        self._data = data
        given = {"model": model, "client": client, "loss": loss, "optimizer": optimizer, "strategy": strategy}
        self._given: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        for name, chosen in ("callbacks", list(callbacks)), ("client_callbacks", list(client_callbacks)):
            if chosen:
                self._given[name] = chosen
        self._stop_asked = False
        self._has_begun = False
        # For the command line: further sinks, warnings from before there was a log, and what to call after each round.
        self._console: list[Any] = []
        self._notices: Iterable[str] = ()
        self._progress: Callable[[Mapping[str, Any]], None] | None = None

    def stop(self) -> None:
        """Makes `run` return soon, with the weights that it has. Safe from any thread and in a signal handler."""
        self._stop_asked = True

    def run(self) -> Result:
        """Blocks until the run ends. Raises ConfigError, DataError or RunError, each of which names the cause.

        A run that fails before its first round leaves no folder behind.
        """
        began_at = time.monotonic()
        folder = RunFolder(self.out, resume=self._resume)
        hub = self._make_hub()
        folder.claim()
        try:
            with hub.start(attach=not has_hub()), self._logging_failure(hub):
                for notice in self._notices:
                    hub.get_logger("pbbackend.config").warning("%s", notice)
                executor = self._launch(hub)
                try:
                    result = self._serve(executor, folder, hub, began_at)
                except BaseException:
                    executor.close(at_once=True)
                    raise
                executor.close(at_once=not result.finished)
                return result
        except Stopped:
            raise RunError("the run was stopped before its first round") from None
        except OSError as error:
            if isinstance(error, Error):
                raise
            raise RunError(f"the run in {self.out} cannot go on: {error}") from error
        finally:
            folder.undo()

    def _make_hub(self) -> LogHub:
        if self._hub is not None and not self._hub.is_open:
            raise HubError("the federation's hub is not open: start it first")
        tracking = self.config.tracking
        receivers = receivers_for(
            self.out, tensorboard=tracking.tensorboard, mlflow=tracking.mlflow, wandb=tracking.wandb, name=self.out.name
        )
        sinks: list[Any] = [
            FileSink(self.out / "run.log"),
            JsonSink(self.out / "log.jsonl"),
            MetricsSink(self.out / "metrics.jsonl", receivers=receivers),
            *([] if self._hub is None else [Forward(self._hub.route)]),
            *self._console,
        ]
        return LogHub(sinks, level=self.config.log.level, export=False)

    @contextlib.contextmanager
    def _logging_failure(self, hub: LogHub) -> Iterator[None]:
        """Below ERROR: the caller gets the exception, and what caused it has been logged where it happened.

        A run that has not begun keeps no log to put it in.
        """
        try:
            yield
        except Exception as error:
            if self._has_begun:
                hub.get_logger("pbbackend.federation").warning(
                    "the run failed: %s", error, exc_info=not isinstance(error, Error)
                )
            raise

    def _launch(self, hub: LogHub) -> Executor:
        kind = EXECUTORS[self.config.runtime.executor]
        given = {name: value for name, value in self._given.items() if name in _FOR_CLIENTS}
        return kind(self.config, given, hub=hub, out=self.out, should_stop=lambda: self._stop_asked)

    def _serve(self, executor: Executor, folder: RunFolder, hub: LogHub, began_at: float) -> Result:
        from pbbackend.federation._facts import share

        data = share(self.config, self._data, executor.data)
        layout = executor.build()  # The stubs get on with it while this process imports torch.

        from pbbackend.federation._server import Server
        from pbbackend.federation._threads import torch_threads

        passed = {f"Federation({name}=)": _name_of(value) for name, value in self._given.items() if name != "callbacks"}
        with torch_threads(self.config.runtime.threads):
            with _as_config_error():
                server = Server(
                    self.config, self._given, executor=executor, data=data, layout=layout, began_at=began_at
                )
            folder.begin(self.config, {"the data": data.checksum, **passed})
            self._has_begun = True
            return server.run(folder, hub, resume=self._resume, progress=self._progress)


@contextlib.contextmanager
def _as_config_error() -> Iterator[None]:
    """Users' code that cannot even be set up is a fault of the settings, and gets one line."""
    try:
        yield
    except StubError as error:
        if not error.traceback:
            raise RunError(str(error)) from error
        cause = f"the clients cannot be set up: {error.type_name}: {error.text} ({error.file}:{error.line})"
        raise ConfigError(one_line(error.text if error.type_name == "ConfigError" else cause)) from error
    except (Error, Stopped):
        raise
    except Exception as error:
        raise ConfigError(one_line(f"the server cannot be set up: {Raised.of(error)}")) from error


def _name_of(value: Any) -> Any:
    """Enough to notice, on a resume, that something else was passed."""
    if isinstance(value, list):
        return list(map(_name_of, value))
    if isinstance(value, functools.partial):
        settings = dict(enumerate(value.args)) | value.keywords
        name = _name_of(value.func)
    elif hasattr(value, "__qualname__"):
        return value.__qualname__
    else:
        name, settings = type(value).__qualname__, getattr(value, "__dict__", {})
        settings = {key: item for key, item in settings.items() if not str(key).startswith("_")}
    plain = [f"{key}={item!r}" for key, item in settings.items() if isinstance(item, int | float | str)]
    return f"{name}({', '.join(plain)})"
