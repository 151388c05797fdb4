"""FLSim's JSON configs, in iQua's dialect and the ns3-fl fork's, rewritten with our keys."""

import os
from pathlib import Path
from typing import Any

from pbbackend._util.wording import match_name, shorten, show, suggestion
from pbbackend.config._errors import config_error
from pbbackend.config._overrides import store
from pbbackend.config._strategy import OPTIONS
from pbbackend.config.paths import locate

_MODELS = ("MNIST", "FashionMNIST")
_PROFILING_SERVERS = ("kmeans", "kcenter", "directed")
_SERVERS: dict[str, dict[str, object]] = {
    "basic": {"name": "fedavg"},
    "sync": {"name": "fedavg"},
    "accavg": {"name": "fedavg", "weighting": "accuracy"},
    "magavg": {"name": "fedavg", "weighting": "magnitude"},
    **{server: {"name": "fedavg"} for server in _PROFILING_SERVERS},
    "async": {"name": "fedasync", "alpha": 0.9, "staleness": "constant"},
}
_RENAMED = {
    "seed": "seed",
    "clients.total": "clients.total",
    "clients.per_round": "clients.per_round",
    "clients.do_test": "clients.do_test",
    "clients.test_partition": "clients.test_partition",
    "clients.selection": "clients.selection",
    "clients.label_distribution": "data.label_distribution",
    "data.loading": "data.loading",
    "data.partition.size": "data.size",
    "data.partition.range": "data.size_range",
    "data.bias.primary": "data.primary",
    "data.bias.secondary": "data.secondary",
    "data.shard.per_client": "data.shards_per_client",
    "federated_learning.rounds": "train.rounds",
    "federated_learning.target_accuracy": "train.target_accuracy",
    "federated_learning.epochs": "train.epochs",
    "federated_learning.batch_size": "train.batch_size",
    "model.size": "link.model_kb",
    "async.alpha": "strategy.alpha",
    "async.staleness_func": "strategy.staleness",
    "link_speed.min": "link.min_speed",
    "link_speed.max": "link.max_speed",
    "link_speed.std": "link.std",
}
_INTERPRETED = ("data.IID", "federated_learning.task", "model.name", "paths.data", "server")
_IGNORED = {
    "paths.model": "no fl_model.py is read; model.name and train.optimizer choose the net and its optimizer",
    "paths.reports": "the results are in the run folder",
    "paths.plot": "the results are in the run folder",
    "plot_interval": "history.csv has every round",
    "network": "ns-3 is not run; delays come from link_speed",
}
_KEYS = (*_RENAMED, *_INTERPRETED, *_IGNORED)
_TABLES = {key.rpartition(".")[0] for key in _KEYS} - {""}
_KNOWN_NAMES = (*_KEYS, *sorted(_TABLES))
_CHOICES = {"server": tuple(_SERVERS), "model.name": _MODELS, "federated_learning.task": ("train",)}
_OFF_WHEN_ZERO = ("data.partition.size", "federated_learning.target_accuracy")

_FLSIM_SECTIONS = {"federated_learning", "server", "paths", "async", "link_speed", "network", "plot_interval"}
_OUR_SECTIONS = {"link", "train", "strategy", "runtime", "checkpoint", "tracking", "log"}


def is_flsim(values: dict[str, Any]) -> bool:
    """Whether the file has keys of FLSim's and none of ours: a mistake in one of our files must not look like it."""
    values = _lowered(values)
    data, model = _lowered(values.get("data")), values.get("model")
    if values.keys() & _OUR_SECTIONS or "source" in data:
        return False
    return (
        bool(values.keys() & _FLSIM_SECTIONS or data.keys() & {"iid", "bias", "shard"})
        or isinstance(data.get("partition"), dict)
        or str(_lowered(model).get("name", model)).lower() in ("mnist", "fashionmnist", "cifar-10")
    )


def _lowered(table: object) -> dict[str, Any]:
    return {name.lower(): value for name, value in table.items()} if isinstance(table, dict) else {}


class Translation:
    """`values` has our sections, `ignored` a phrase for each key left out, and `flsim_names` FLSim's name for our keys.

    `overridden` has the values of the overrides, by section. A value that they replace need not be one that we support.
    """

    def __init__(self, flsim_values: dict[str, Any], file: Path, overridden: dict[str, Any]) -> None:
        self.ignored: list[str] = []
        self._file = file
        self._overridden = overridden
        self._flsim_values: dict[str, Any] = {}
        self._flatten(flsim_values)
        self.flsim_names = {ours: key for key, ours in _RENAMED.items() if key in self._flsim_values and key != ours}
        self.values: dict[str, Any] = {
            "data": {},
            "model": {"name": "cnn"},
            "link": {"download_share": 0.0},
            "train": {"lr": 0.01, "momentum": 0.0 if self._override("train.optimizer", "sgd") != "sgd" else 0.9},
            "strategy": self._server(),
        }
        for key, ours in _RENAMED.items():
            if key in self._flsim_values:
                store(self.values, ours, self._flsim_values[key])
        if (task := self._flsim_values.get("federated_learning.task", "train")) != "train":
            raise self._error(f'federated_learning.task is {show(task)}, but must be "train"')
        self._drop_unused_options()
        self._choose_selection()
        self._choose_partition()
        self._choose_source()

    def _flatten(self, table: dict[str, Any], prefix: str = "") -> None:
        for name, value in table.items():
            key = match_name(prefix + name, _KNOWN_NAMES)
            if key in self._flsim_values:
                raise self._error(f"{key} is set twice")
            if isinstance(value, str):
                value = {"name": value} if key == "model" else match_name(value, _CHOICES.get(key, ()))
            if value is None or (key in _OFF_WHEN_ZERO and value == 0) or (key in _TABLES and not value):
                continue
            if key in _TABLES:
                if not isinstance(value, dict):
                    raise self._error(f"{key} is {show(value)}, but must be a section of keys")
                self._flatten(value, f"{key}.")
            elif key in _IGNORED:
                self.ignored.append(f"{key} ({_IGNORED[key]})")
            elif key not in _KEYS:
                siblings = (other for other in _KNOWN_NAMES if other.rpartition(".")[0] == prefix[:-1])
                hint = suggestion(name, (other.removeprefix(prefix) for other in siblings))
                self.ignored.append(f"{shorten(key)} (not a key of FLSim's{hint})")
            self._flsim_values[key] = value

    def _server(self) -> dict[str, object]:
        server = self._flsim_values.get("server", "basic")
        if isinstance(server, str) and server in _SERVERS:
            return dict(_SERVERS[server])
        if self._override("strategy.name"):
            return {}
        allowed = ", ".join(map(show, _SERVERS))
        raise self._error(f"server is {show(server)}, but must be one of {allowed}{suggestion(str(server), _SERVERS)}")

    def _drop_unused_options(self) -> None:
        """FLSim's files have an async section whatever their server is, and a test_partition without do_test."""
        if not self._override("clients.do_test", self._flsim_values.get("clients.do_test")):
            self.values.get("clients", {}).pop("test_partition", None)
        strategy = self.values["strategy"]
        kept = ("name", *OPTIONS.get(self._override("strategy.name", strategy.get("name")), ()))
        self.values["strategy"] = {option: value for option, value in strategy.items() if option in kept}

    def _choose_selection(self) -> None:
        """As in FLSim, a server that profiles clients takes precedence over clients.selection."""
        if (server := self._flsim_values.get("server")) in _PROFILING_SERVERS:
            if self._flsim_values.get("clients.selection", "random") not in ("random", server):
                self.ignored.append(f"clients.selection (the server {server} chooses the clients)")
            store(self.values, "clients.selection", server)

    def _choose_partition(self) -> None:
        data = self.values["data"]
        skews = [name for name in ("bias", "shard") if f"data.{name}" in self._flsim_values]
        is_iid = self._flsim_values.get("data.IID", not skews)
        if not isinstance(is_iid, bool):
            raise self._error(f"data.IID is {show(is_iid)}, but must be true or false")
        chosen = ["iid"] if is_iid else skews  # FLSim's template has a bias section beside IID, which wins.
        partition = self._override("data.partition", chosen[0] if len(chosen) == 1 else None)
        if partition is None:
            raise self._error(
                "exactly one of data.IID, data.bias and data.shard must be on, "
                f"but {' and '.join(chosen) + ' are' if chosen else 'none is'}"
            )
        data["partition"] = partition
        self.ignored += [f"data.{name} (data.IID is true)" for name in skews if is_iid and name != partition]
        # As in FLSim, a size takes precedence over a range, and shards over both.
        if partition in ("shard", "natural") or self._override("data.size") or self._override("data.size_range"):
            data.pop("size", None)
            data.pop("size_range", None)
        elif "size" in data and "size" not in self._overridden.get("data", {}):
            data.pop("size_range", None)

    def _choose_source(self) -> None:
        model = self._flsim_values.get("model.name", "MNIST")
        if model not in _MODELS and not (self._override("model.name") and self._override("data.source")):
            raise self._error(
                f'model is {show(model)}, but only "MNIST" and "FashionMNIST" are built in; '
                f"override both model.name and data.source with your own{suggestion(str(model), _MODELS)}"
            )
        if self._override("data.source"):
            return
        written = self._flsim_values.get("paths.data", "./data")
        if not isinstance(written, str):
            raise self._error(f"paths.data is {show(written)}, but must be text")
        # FLSim's paths are relative to the working directory, and torchvision makes a folder for each data set.
        roots = [locate(base / os.path.expanduser(written)).absolute() for base in (self._file.parent, Path())]
        found = next(filter(os.path.isdir, [*(locate(root / model) for root in roots), *roots]), None)
        if found is None:
            raise self._error(
                f"paths.data is {show(written)}, but there is no folder {' or '.join(map(str, dict.fromkeys(roots)))}; "
                f"nothing is downloaded, so put the IDX files of {model} there, or override data.source"
            )
        self.values["data"]["source"] = str(found)

    def _override(self, key: str, default: Any = None) -> Any:
        section, _, name = key.partition(".")
        return self._overridden.get(section, {}).get(name, default)

    def _error(self, what: str) -> Exception:
        return config_error(str(self._file), what)
