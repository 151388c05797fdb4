"""A run's folder as a source of one model."""

from dataclasses import asdict
from pathlib import Path

from pbbackend._runfolder import names, settings
from pbbackend._runfolder.formats import parsing
from pbbackend._runfolder.model_file import read_model_info
from pbbackend._runfolder.summary import read_summary
from pbbackend.data.columns import Columns
from pbbackend.errors import ConfigError
from pbbackend.serving._source import Source, StoredRun
from pbbackend.serving.triton.config import instance_args, parse_config

_DATA_TYPES = {"uint8": "TYPE_UINT8", "int64": "TYPE_INT64", "float32": "TYPE_FP32", "float64": "TYPE_FP64"}


def is_run(folder: Path) -> bool:
    """Also true of a copy that has only the config, the summary and the model, which is all that serving needs."""
    present = names.names_present(folder)
    return names.CONFIG in present and not present.isdisjoint({names.SUMMARY, names.TEXT_LOG})


def run_source(folder: Path) -> Source:
    if not names.names_present(folder) >= {names.SUMMARY, names.MODEL}:
        raise ConfigError("its run has not ended, so it has no model yet: wait for it, or resume it if it was killed")
    read_summary(folder)  # Refuses a folder of a newer format.
    if (folder / names.IDENTITY).exists() and settings.argument_key("model") in settings.read_identity(folder):
        raise ConfigError(
            "its model was passed as Federation(model=...), so the folder does not say how to build it: "
            f'name it in the config, as "file.py:Net", or write a model.py that loads {names.MODEL}'
        )
    info, config = read_model_info(folder), parse_config("", name=folder.name)
    if not info.input_dtype:
        raise ConfigError(f"its model's input is not one array: write a model.py that loads {names.MODEL}")
    with parsing(folder / names.MODEL):
        data_type, dims = _DATA_TYPES[info.input_dtype], [-1, *info.input_shape]
        if info.columns is not None and Columns.from_json(info.columns).needs_text:
            data_type, dims = "TYPE_STRING", [-1, -1]
    config["input"] = [{"name": "input", "data_type": data_type, "dims": dims}]
    with parsing(folder / names.CONFIG):
        section = settings.read_config(folder)["model"] | {"weights": None, "fresh": []}  # That file may be gone.
        run = StoredRun(section, asdict(info))
    return Source(folder.name, "1", folder, config, instance_args(config), needs_torch=True, run=run)
