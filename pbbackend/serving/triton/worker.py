"""The worker that runs one instance of a Triton-style model in a stub. The server's `Instance` calls its methods."""

import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pbbackend as pb
from pbbackend.ipc import Arena
from pbbackend.serving._metric_table import MetricTable
from pbbackend.serving._signature import Signature
from pbbackend.serving._source import Config, Source, StoredRun
from pbbackend.serving.triton import _bls, _logger, pb_utils
from pbbackend.serving.triton._executor import Coroutines, Executor
from pbbackend.serving.triton._model_config import with_defaults
from pbbackend.serving.triton._sender import Outbox
from pbbackend.serving.triton._warmup import warm_up
from pbbackend.serving.triton.unsupported import refuse_unsupported


def _import_model(file: Path) -> Any:
    """As in Triton, the version's folder is imported as a package, so that relative imports work too."""
    sys.path += [str(file.parent), str(file.parents[1]), str(Path(__file__).with_name("importable"))]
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
    return with_defaults(completed.as_dict())


class Worker:
    def initialize(self, args: tuple[tuple[Any, ...], Arena, Mapping[str, Any]]) -> None:
        fields, metrics, log_settings = args
        source = Source(*fields)
        self._name = _bls.initializing = source.name
        self._coroutines = Coroutines()
        _logger.bind_model_name(source.name)
        _logger.apply_settings(log_settings)
        pb_utils.MetricFamily._table = MetricTable(metrics)
        pb_utils._model_dir = str(source.folder / source.version)
        sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = pb_utils
        with pb.context(model=source.name):
            self._load(source)
        _bls.initializing = None
        pb.parent.listen()

    def _load(self, source: Source) -> None:
        if source.run is None:
            model_class = _import_model(source.folder / source.version / source.config["default_model_filename"])
            self._config = _auto_complete(model_class, source.config) if source.auto_complete else source.config
            self._model = model_class()
        else:
            from pbbackend.serving.triton._run_model import RunModel  # It imports torch.

            self._model = RunModel(source.folder, StoredRun(*source.run))
            self._config = source.config | {"output": [self._model.describe_output()]}
        signature = Signature(self._config, takes_rows=source.takes_rows)
        stub_index = int(os.environ["PBBACKEND_STUB"].rpartition("-")[2])
        model_args = {
            "model_config": json.dumps(self._config),
            "model_name": source.name,
            "model_version": source.version,
            "model_repository": str(source.folder),
        }
        if hasattr(self._model, "initialize"):
            self._call("initialize", model_args | source.instance_args[stub_index])
        is_decoupled = pb_utils.using_decoupled_model_transaction_policy(self._config)
        self._outbox = Outbox(source.name, signature, is_decoupled=is_decoupled)
        self._executor = Executor(self._model, signature, self._outbox, self._coroutines)
        warm_up(self._config, source.folder, signature, self._executor, self._outbox)

    def _call(self, method: str, *args: object) -> Any:
        return self._coroutines.result_of(getattr(self._model, method)(*args))

    def describe(self) -> tuple[Config, bool]:
        """The completed config, and whether the model has an `is_ready`."""
        return self._config, hasattr(self._model, "is_ready")

    def is_ready(self) -> bool:
        return bool(self._call("is_ready"))

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            with pb.context(model=self._name):
                self._call("finalize")

    def execute(self, entries: Sequence[list[Any]], log_settings: Mapping[str, Any] | None) -> list[Any]:
        """`log_settings` is None if they have not changed."""
        if log_settings is not None:
            _logger.apply_settings(log_settings)
        return self._executor.run(entries)

    # These run on another thread, even during `execute`.

    def cancel(self, job_id: int) -> None:
        self._outbox.cancelled.add(job_id)

    def forget(self, job_id: int) -> None:
        """The server expects nothing more of a job that it has cancelled."""
        if (sender := self._executor.rescheduled.pop(job_id, None)) is not None:
            sender._is_closed = True
        self._outbox.cancelled.discard(job_id)
