"""Builds a run's saved model again from its folder, and scores it as the run did."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from torch import nn

from pbbackend._runfolder import names
from pbbackend._runfolder.client_states import ClientState
from pbbackend._runfolder.formats import Damaged
from pbbackend._runfolder.model_file import clients_with_local, read_local, read_model_info, read_weights
from pbbackend._runfolder.settings import DATA_KEY, argument_key, read_config, read_identity
from pbbackend._util import seeds
from pbbackend._util.text import one_line
from pbbackend.config import Config
from pbbackend.config.paths import FROM_FLOWER, is_passed_marker
from pbbackend.data import Dataset
from pbbackend.data.lazy import LazyData
from pbbackend.data.sources import load_as_trained, load_lazy_test_set
from pbbackend.errors import ConfigError, DataError, RunError
from pbbackend.federation._data_info import DataInfo, share
from pbbackend.federation._evaluation import ScoreReader
from pbbackend.federation._federation import as_config_error
from pbbackend.federation._identity import as_without_data_seed, began_in_format_1
from pbbackend.federation._passed import REPLACED_KEYS
from pbbackend.federation._saved_weights import Misfit, put_weights
from pbbackend.federation._scorer import Scorer
from pbbackend.federation._threads import torch_threads
from pbbackend.federation.executors import EXECUTORS, Executor, Version
from pbbackend.ipc import Arena
from pbbackend.log import Logger, LogHub
from pbbackend.log.routing import Forward, process_route
from pbbackend.training.components import Components
from pbbackend.training.exchange import Download, Exchange, Initial
from pbbackend.training.task import EngineChoice

_FOR_SCORING = ("model", "loss", "collate", "metrics")
# Settings that only training uses, and that would load or check code for it.
_WITHOUT_TRAINING: dict[str, dict[str, object]] = {
    "clients": {"class_": None, "callbacks": (), "do_test": False},
    "train": {"optimizer": "sgd", "target_accuracy": None, "select_by": "loss"},
    "strategy": {"weighting": None},
}


class SavedRun:
    def __init__(self, folder: Path, passed: Mapping[str, Any]) -> None:
        """`passed` is by Federation's arguments. The files that the run read need not exist any more."""
        self._folder = folder
        self._passed = passed
        self._given = {name: passed[name] for name in _FOR_SCORING if name in passed} | {"in_users_process": True}
        try:
            sections = read_config(folder)
            self._config = Config.from_checked_dict(sections)
            self._info = read_model_info(folder)
            self._identity = read_identity(folder) if (folder / names.IDENTITY).exists() else {}
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise Damaged(folder / names.CONFIG, f"{where}: {error.errors()[0]['msg']}") from None
        except OSError as error:
            raise RunError(f"cannot read the run in {folder}: {error}") from None
        if "seed" not in sections.get("data", {}):
            self._config = as_without_data_seed(self._config, folder)

    def _require(self, *arguments: str) -> None:
        sections = self._config.to_dict()
        for argument in arguments:
            section, key = REPLACED_KEYS[argument].split(".")
            was_passed = is_passed_marker(sections[section][key]) or argument_key(argument) in self._identity
            if was_passed and argument not in self._passed:
                raise ConfigError(
                    f"the run in {self._folder} got its {argument} from Python, so its folder does not have it: "
                    f"pass {argument}= to the method of Result.open(folder)"
                )

    def load_model(self, client: int | None) -> nn.Module:
        if self._config.model.name == FROM_FLOWER and "model" not in self._given:
            raise ConfigError(
                "the run's model is its Flower clients' own: use load_weights(), or pass the module's class"
            )
        self._require("model")
        config = _changed(self._config, flower={"client": None})
        weights = read_weights(self._folder, client)
        with seeds.preserved(), as_config_error("the model"):
            model = Components(config, self._given).model(self._info.input_shape, self._info.outputs)
        hidden = dict(model.named_parameters()) | dict(model.named_buffers())
        try:
            for name in (weights.keys() - model.state_dict().keys()) & hidden.keys():
                hidden[name].data.copy_(weights.pop(name))  # A local tensor that the state_dict leaves out.
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise self._misfit(" ".join(str(error).split())) from None
        return model.eval()

    def _misfit(self, cause: object) -> ConfigError:
        return ConfigError(one_line(f"{self._folder / names.MODEL} does not fit the model as it is now built: {cause}"))

    def evaluate(self, source: object) -> dict[str, float]:
        if self._config.data.source == FROM_FLOWER:
            raise ConfigError(f"the run in {self._folder} has Flower clients, and only they have its data and its loss")
        self._require("model", "loss", "collate", *(["data"] if source is None else []))
        config = _changed(self._config, **_WITHOUT_TRAINING)
        config = _changed(config, runtime={"device": "cpu" if config.runtime.device == "cpu" else "auto"})
        with contextlib.ExitStack() as stack:
            hub = stack.enter_context(LogHub([Forward(process_route)], export=False).start(attach=False))
            log = hub.get_logger("pbbackend.federation")
            executor = EXECUTORS["inline"](config, self._given, hub=hub, out=self._folder, should_stop=lambda: False)
            stack.callback(executor.close, at_once=True)
            if source is None:
                data = self._share_own_data(config, executor, log)
            else:
                data = self._share_other_data(config, source, executor, log)
            stack.enter_context(torch_threads(config.runtime.threads))
            with as_config_error("the model"):
                built = executor.build()
                executor.start()
                layout, engine, _ = built()
            exchange = Exchange.from_message(layout)
            try:
                put_weights(read_weights(self._folder), executor.initial, exchange)
            except Misfit as error:
                raise self._misfit(error) from None
            version = Version(0, stack.enter_context(Arena()))
            version.arena.put(Download(Initial.from_message(executor.initial.view()).weights, {}).to_message())
            reader = ScoreReader(Components(config, self._given).metrics, seed=config.seed, log=log)
            clients = _SavedClients(self._folder, config.clients.total) if exchange.local_names else None
            return Scorer(executor, data, reader, clients, retries=0, engine=EngineChoice(*engine)).start(version)()

    def _share_own_data(self, config: Config, executor: Executor, log: Logger) -> DataInfo:
        # The run's own model has the encoding that its first weights had, and they may be gone.
        trained = None if config.model.weights is None else self._info
        source, is_old = self._passed.get("data"), began_in_format_1(self._folder)
        data = share(config, source, self._given, executor, log, is_old=is_old, trained=trained)
        if (stored := self._identity.get(DATA_KEY, data.checksum)) != data.checksum:
            raise DataError(
                f"the data has changed since the run in {self._folder}, so its held-out rows are not known: it was "
                f"{stored}, and is now {data.checksum}. To score all of a file, name it with --data or data="
            )
        return data

    def _share_other_data(self, config: Config, source: object, executor: Executor, log: Logger) -> DataInfo:
        info = self._info
        loaded: Dataset | LazyData
        if info.input_dtype:
            x, y = load_as_trained(source, info, config)
            if (x.dtype.name, x.shape[1:]) != (info.input_dtype, tuple(info.input_shape)):
                raise DataError(
                    f"the run's samples were {info.input_dtype} of shape {list(info.input_shape)}, "
                    f"but these are {x.dtype.name} of shape {list(x.shape[1:])}"
                )
            loaded = Dataset(x[:1], y[:1], x, y, scale=info.scale, classes=info.outputs if y.dtype == np.int64 else 0)
        else:
            loaded = dataclasses.replace(load_lazy_test_set(source, config), outputs=info.outputs)
        # Nobody trains, so the samples are not shared out.
        whole = {"partition": "iid", "size": 1, "size_range": None, "validation_share": None}
        scale = {"scale": info.scale if info.input_dtype == "uint8" else None}
        config = _changed(config, data=whole | scale, clients={"total": 1})
        return share(config, source, self._given, executor, log, is_old=False, loaded=loaded)


def _changed(config: Config, **sections: Mapping[str, object]) -> Config:
    changed = {name: getattr(config, name).model_copy(update=values) for name, values in sections.items()}
    return config.model_copy(update=changed)


@dataclasses.dataclass(frozen=True)
class _SavedClients:
    folder: Path
    total: int

    def with_state(self) -> list[int]:
        return clients_with_local(self.folder)

    def state_of(self, client: int) -> bytes | None:
        return ClientState(local=read_local(self.folder, client)).to_bytes()
