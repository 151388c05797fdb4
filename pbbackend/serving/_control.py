"""Which of a repository's models are loaded, and who may change that."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from pbbackend.errors import BadValue


@dataclass(frozen=True, kw_only=True)
class Control:
    """The fields are `tritonserver`'s options for a repository, with its defaults."""

    mode: str = "none"  # "none" loads every model at the start. With "explicit", clients and models load and unload.
    load_models: Sequence[str] = ()  # Those to load at the start, in explicit mode. "*" is all.
    exit_on_error: bool = True  # Whether a model that cannot load at the start ends the server.
    strict_readiness: bool = True  # Whether the server is ready only while all of its models are.
    config_name: str = ""  # A model that has configs/NAME.pbtxt uses it in place of config.pbtxt.
    auto_complete: bool = True  # Whether a model's `auto_complete_config` is called.

    def __post_init__(self) -> None:
        if self.mode == "poll":
            raise BadValue("the model control mode 'poll' is not supported: use 'explicit', and load what has changed")
        if self.mode not in ("none", "explicit"):
            raise BadValue(f"the model control mode is {self.mode!r}, but must be 'none' or 'explicit'")
        if isinstance(self.load_models, str):
            raise BadValue(f"load_models must be a list of names, such as [{self.load_models!r}]")
        if self.load_models and self.mode != "explicit":
            raise BadValue("models to load can be named only in the model control mode 'explicit'")
        if PurePath(self.config_name).name != self.config_name:
            raise BadValue(f"the model config name is {self.config_name!r}, but must be a name, not a path")
