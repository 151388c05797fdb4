"""Federation: starts the log, the executor and the server, and takes them down again."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pbbackend._runfolder.folder import RunFolder
from pbbackend._runfolder.logs import receivers_for, sinks_for
from pbbackend._util import gpus
from pbbackend._util.raised import Raised
from pbbackend._util.text import format_exception, one_line, safely
from pbbackend.config import Config
from pbbackend.errors import BadType, ConfigError, Error, HubError, RunError, StubError
from pbbackend.federation._flower import is_flower, settle_config
from pbbackend.federation._identity import Identity, as_without_data_seed, began_in_format_1, began_without_data_seed
from pbbackend.federation._notebook import NotebookBar, is_in_notebook
from pbbackend.federation._passed import check_passed_again
from pbbackend.federation._result import Result
from pbbackend.federation.executors import EXECUTORS, Executor, Stopped
from pbbackend.federation.observer import Observer
from pbbackend.log import LogHub
from pbbackend.log.routing import URL_PASSWORDS, Forward, has_hub
from pbbackend.tracking import runs

if TYPE_CHECKING:
    from torch import Tensor, nn

    from pbbackend.data import Dataset
    from pbbackend.federation._selection import Candidates, Selection
    from pbbackend.federation._strategy import Strategy
    from pbbackend.training import Callback, Client

_FOR_CLIENTS: tuple[str, ...] = ("model", "client", "loss", "optimizer", "collate", "client_callbacks", "metrics")
_FOR_CLIENTS += ("flower", "on_fit_config_fn", "on_evaluate_config_fn")


class Federation:
    """One run of a config, with its results in the folder `out`.

    With `resume`, carries on from that folder's newest checkpoint, if it holds a run. The run's records also go to
    `hub`, if one is given. The other arguments take the place of what the config names, or for callbacks add to it.
    `model`, `client`, `loss`, `optimizer`, `collate`, `metrics`, `client_callbacks` and lazy data sets are copied into
    the stubs, with what they refer to. `metrics` has functions of `(output, target)` and torchmetrics objects, by name.
    `flower` is a Flower ClientApp or `client_fn`. It is copied too, as are the two functions that make its configs.
    """

    # For the runs of a sweep, which each have a process to themselves.
    _takes_over_logging = False  # Even if the process has a hub.
    _loaded: Dataset | None = None  # The data, read once for all of them.

    def __init__(
        self,
        config: Config,
        *,
        out: str | os.PathLike[str],
        hub: LogHub | None = None,
        resume: bool = False,
        data: object = None,
        collate: Callable[[list[Any]], Any] | None = None,
        model: Callable[..., nn.Module] | None = None,
        client: type[Client] | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | type | None = None,
        optimizer: Callable[..., object] | None = None,
        strategy: Strategy | type[Strategy] | None = None,
        selection: Selection | type[Selection] | Callable[[int, Candidates], Iterable[int]] | None = None,
        metrics: Mapping[str, Any] | Sequence[Any] | Callable[..., Any] | None = None,
        callbacks: Iterable[Callback] = (),
        client_callbacks: Iterable[Callback] = (),
        flower: Callable[..., Any] | None = None,
        on_fit_config_fn: Callable[[int], Mapping[str, Any]] | None = None,
        on_evaluate_config_fn: Callable[[int], Mapping[str, Any]] | None = None,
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
        given: dict[str, Any] = {"model": model, "client": client, "loss": loss, "optimizer": optimizer}
        given |= {"strategy": strategy, "selection": selection, "collate": collate}
        given |= {"flower": flower, "on_fit_config_fn": on_fit_config_fn}
        given |= {"on_evaluate_config_fn": on_evaluate_config_fn}
        self._given: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        for name, chosen in ("callbacks", list(callbacks)), ("client_callbacks", list(client_callbacks)):
            if chosen:
                self._given[name] = chosen
        if metrics is not None:
            self._given["metrics"] = metrics
        self._stop_asked = False

    def stop(self) -> None:
        """Makes `run` return soon, with the weights that it has. Safe from any thread and in a signal handler."""
        self._stop_asked = True

    def run(self, *, observer: Observer | None = None) -> Result:
        """Blocks until the run ends. Raises ConfigError, DataError or RunError, each of which names the cause.

        A run that fails before its first round leaves no folder behind.
        """
        began_at = time.monotonic()
        observer = observer or (NotebookBar(self.config.train.rounds) if is_in_notebook() else Observer())
        passed = [*self._given, *([] if self._data is None else ["data"])]
        check_passed_again(self.config, passed)
        self.config = settle_config(self.config, passed)
        folder = RunFolder(self.out)
        hub = self._make_hub(observer)
        self._began_in_format_1 = self._resume and began_in_format_1(self.out)
        if self._began_in_format_1:
            model = self.config.model.model_copy(update={"unfrozen": ("*",)})
            link = self.config.link.model_copy(update={"model_only": True})
            self.config = self.config.model_copy(update={"model": model, "link": link})
        self._began_without_data_seed = self._resume and began_without_data_seed(self.out)
        if self._began_without_data_seed:
            self.config = as_without_data_seed(self.config, self.out)
        folder.claim(resume=self._resume)
        try:
            with hub.start(attach=self._takes_over_logging or not has_hub()), _recording_failure(folder, hub):
                for warning in observer.warnings:
                    hub.get_logger("pbbackend.config").warning("%s", warning)
                executor = self._launch(hub)
                try:
                    result = self._serve(executor, folder, hub, observer, began_at)
                except BaseException:
                    executor.close(at_once=True)
                    raise
                executor.close(at_once=not result.finished)
                return result._remember(self._given | ({} if self._data is None else {"data": self._data}))
        except Stopped:
            raise RunError("the run was stopped before its first round") from None
        except OSError as error:
            if isinstance(error, Error):
                raise
            raise RunError(f"the run in {self.out} cannot go on: {error}") from error
        finally:
            folder.remove_if_unused()
            observer.on_end()

    def _make_hub(self, observer: Observer) -> LogHub:
        if self._hub is not None and not self._hub.is_open:
            raise HubError("the federation's hub is not open: start it first")
        tracking = self.config.tracking
        receivers = receivers_for(
            self.out,
            tensorboard=tracking.tensorboard,
            mlflow=tracking.mlflow,
            wandb=tracking.wandb,
            name=self.out.name,
            experiment=tracking.mlflow_experiment,
        )
        to_host = [] if self._hub is None else [Forward(self._hub.route)]
        sinks: list[Any] = [*sinks_for(self.out, receivers), *to_host, *observer.sinks]
        return LogHub(sinks, level=self.config.log.level, redact=[re.compile(URL_PASSWORDS)], export=False)

    def _launch(self, hub: LogHub) -> Executor:
        given = {name: value for name, value in self._given.items() if name in _FOR_CLIENTS}
        given["began_in_format_1"] = self._began_in_format_1
        given["in_users_process"] = self.config.runtime.executor == "inline"
        if self.config.runtime.executor == "ray":
            from pbbackend.data.sources import code_of

            given["data_code"] = code_of(self.config.data.source if self._data is None else self._data)
            given["strategy_code"] = code_of(self._given.get("strategy"))  # For its client half.
        kind = EXECUTORS[self.config.runtime.executor]
        return kind(self.config, given, hub=hub, out=self.out, should_stop=self._should_stop)

    def _should_stop(self) -> bool:
        return self._stop_asked

    def _earlier_result(self) -> Result | None:
        """What to return in place of a resume, once the folder's run is known to have the same settings."""
        return None

    def _serve(self, executor: Executor, folder: RunFolder, hub: LogHub, observer: Observer, began_at: float) -> Result:
        from pbbackend.federation._data_info import share, share_no_data
        from pbbackend.federation._leaks import check_held_out_rows
        from pbbackend.federation._loading import info_of_first_weights
        from pbbackend.federation._unused import check_test_partition

        log = hub.get_logger("pbbackend.data")
        gpus.start(self.config.runtime.device)
        if is_flower(self.config, self._given):
            data = share_no_data(self.config, executor, log)
        else:
            known: dict[str, Any] = {"trained": info_of_first_weights(self.config), "loaded": self._loaded}
            data = share(self.config, self._data, self._given, executor, log, is_old=self._began_in_format_1, **known)
        observer.on_data(data.notes)
        config = data.config
        check_held_out_rows(data, log)
        if not self._began_in_format_1:
            check_test_partition(config, has_own_tests=data.own_test_rows is not None)
        built = executor.build()  # The stubs build the model while this process imports torch.

        from pbbackend.federation._setup import Setup
        from pbbackend.federation._threads import torch_threads

        identity = Identity(config, self._given, data_checksum=data.checksum)
        identity.add_test_inputs(data.test_checksum)
        with torch_threads(self.config.runtime.threads):
            with as_config_error():
                given = self._given | {"began_in_format_1": self._began_in_format_1, "in_users_process": True}
                setup = Setup(config, given, executor=executor, data=data, built=built, began_at=began_at)
            if self._began_in_format_1:
                setup.continue_format_1()
            else:
                identity.add_model(setup.exchange.describe())
            if self._began_without_data_seed:
                identity.keep_without_data_seed()
            if setup.first_weights is not None:
                identity.add_first_weights(setup.first_weights)
            if setup.strategy_chooses:
                identity.name_strategy_as_selection()
            identity.add_engine(setup.engine)
            if folder.is_resumed:
                identity.check_resume(self.out)
                setup.engine = identity.engine
                if (earlier := self._earlier_result()) is not None:
                    return earlier
            folder.write_settings(identity.saved_config(self._data), identity.settings)
            observer.on_begin()
            with setup.open(folder, hub, resume=folder.is_resumed) as server:
                return server.run(observer)


@contextlib.contextmanager
def _recording_failure(folder: RunFolder, hub: LogHub) -> Iterator[None]:
    """Logs it as a warning only: the caller gets the exception, and its cause was logged where it happened."""
    try:
        yield
    except KeyboardInterrupt:
        if folder.is_running:
            runs.ended(hub.route, state="stopped")
        raise
    except Exception as error:
        if folder.is_running:
            runs.ended(hub.route, state="failed")
        folder.mark_failed(
            str(error) if isinstance(error, Error) else f"{safely(str, error)}\n{format_exception(error)}"
        )
        if folder.has_settings:  # Otherwise the log is about to be removed.
            log = hub.get_logger("pbbackend.federation")
            log.warning("the run failed: %s", error, exc_info=not isinstance(error, Error))
        raise


@contextlib.contextmanager
def as_config_error(part: str | None = None) -> Iterator[None]:
    """Turns an exception from setting up users' code into a one-line ConfigError."""
    try:
        yield
    except StubError as error:
        if not error.traceback:
            raise RunError(str(error)) from error
        cause = f"{part or 'the clients'} cannot be set up: {error.type_name}: {error.text} ({error.file}:{error.line})"
        raise ConfigError(one_line(error.text if error.type_name == "ConfigError" else cause)) from error
    except (Error, Stopped):
        raise
    except Exception as error:
        raise ConfigError(one_line(f"{part or 'the server'} cannot be set up: {Raised.of(error)}")) from error
