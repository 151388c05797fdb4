"""Records what the run's bits depend on beside its config, and warns when a resume has something else."""

import math
import platform
from pathlib import Path

import numpy as np
import torch

from pbbackend._runfolder.environment import Start, read_starts, write_starts
from pbbackend._runfolder.formats import Damaged
from pbbackend._util.addresses import hide_in_text
from pbbackend._util.platform_info import cpu_model, version_of
from pbbackend.federation._strategy import Strategy
from pbbackend.log import Logger

_KEYS_THAT_AFFECT_RESULTS = ("torch", "numpy", "cpu", "cpu_capability")


def record_start(folder: Path, strategy: Strategy, *, after_round: int, log: Logger) -> None:
    """Call it before a checkpoint's state is loaded into the strategy."""
    try:
        earlier = [start for start in read_starts(folder) if start["after_round"] < after_round]
    except FileNotFoundError:
        earlier = []
    except Damaged as error:
        log.warning("%s. It is written anew", str(error))
        earlier = []
    here = _platform()
    for name in _KEYS_THAT_AFFECT_RESULTS if earlier else ():
        if (before := earlier[-1]["platform"].get(name)) != here[name]:
            message = "the run had %s %s, and now has %s: it may end with other bits than an unbroken run"
            log.warning(message, name, str(before), here[name])
    write_starts(folder, [*earlier, Start(after_round=after_round, platform=here, strategy=_settings_of(strategy))])


def _platform() -> dict[str, str]:
    return {
        "pbbackend": version_of("pbbackend"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "cpu": cpu_model(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
    }


def _settings_of(strategy: Strategy) -> dict[str, object]:
    settings: dict[str, object] = {"class": type(strategy).__qualname__}
    for name in "weighting", "proximal", "buffer", *vars(strategy):
        value = getattr(strategy, name)
        is_plain = value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
        if is_plain and not name.startswith("_"):
            settings[name] = hide_in_text(value) if isinstance(value, str) else value
    return settings
