"""The requests that a WandBReceiver makes. `_client_main` runs them, in a process of their own."""

import io
import os
import sys
import time
from typing import Any, NamedTuple

KILLED_EXIT_CODE = 255  # W&B shows it as "killed".

_LAST_UPLOAD_S = 120.0
# By default W&B would also record this process's console output, source code and machine statistics.
_SETTINGS = {
    "console": "off",
    "silent": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class RunAddress(NamedTuple):
    entity: str | None
    project: str
    id: str


class Started(NamedTuple):
    trial: RunAddress | None  # The run that a sweep chose, if that was used.
    rows: int  # How many the run already has.


class Client:
    def __init__(self) -> None:
        self._wandb: Any = None
        self._run: Any = None
        self._defined: set[str] = set()

    def is_rejection(self, error: Exception) -> bool:
        return isinstance(error, ValueError | TypeError)

    def wait_before_exit(self) -> None:
        """Leaves `close` time to upload the rows that count as sent."""
        if self._run is not None:
            time.sleep(_LAST_UPLOAD_S)

    def close(self) -> None:
        if self._run is not None:
            self.finish_run(KILLED_EXIT_CODE)

    def set_up(self, settings: dict[str, str]) -> str:
        """Returns the server's address."""
        os.environ.pop("WANDB_SERVICE", None)  # The host's service may end before this run does.
        self._wandb = sys.modules["wandb"]
        self._settings = self._wandb.setup(self._wandb.Settings(**settings)).settings
        return str(self._settings.base_url)

    def set_base_url(self, url: str) -> None:
        self._settings.base_url = url

    def mode(self) -> str:
        return str(self._settings.mode)

    def start_run(self, address: list[Any], name: str, folder: str, may_be_trial: bool) -> Started:
        """In a sweep, W&B puts the trial's own run in place of `address`, unless it is kept from knowing of that."""
        settings, wanted = self._settings, RunAddress(*address)
        if not settings.api_key and (key := os.environ.get("WANDB_API_KEY")):
            settings.api_key = key  # Older versions of W&B read it only in `setup`.
        if not may_be_trial:
            settings.sweep_id, settings.sweep_param_path, settings.launch = None, None, False
        self._run = run = self._wandb.init(
            **wanted._asdict(),
            name=name,
            dir=folder,
            resume=None if settings.mode == "offline" else "allow",
            settings=self._wandb.Settings(**_SETTINGS),
        )
        is_trial = settings.sweep_id or settings.launch
        return Started(RunAddress(run.entity or None, run.project, run.id) if is_trial else None, run.step)

    def set_config(self, key: str, value: object) -> None:
        self._run.config.update({key: value}, allow_val_change=True)

    def log(self, row: int, key: str, kind: str, value: Any, step: int, time_s: float) -> None:
        axis = f"steps/{key}"
        if key not in self._defined:
            self._run.define_metric(axis, hidden=True)
            self._run.define_metric(key, step_metric=axis)
            self._defined.add(key)
        if kind == "image":
            value = self._image(value)
        elif kind == "histogram":
            value = self._wandb.Histogram(np_histogram=(value["counts"], value["edges"]))
        self._run.log({key: value, axis: step, "_timestamp": time_s}, step=row, commit=True)

    def _image(self, file: str) -> object:
        from PIL.PngImagePlugin import PngImageFile

        with open(file, "rb") as opened:
            content = io.BytesIO(opened.read())
        try:
            image = PngImageFile(content).copy()  # Unlike Image.open, it has no size limit.
        except (OSError, SyntaxError) as error:
            raise ValueError(f"{file} is damaged: {error}") from None
        return self._wandb.Image(image)

    def finish_run(self, exit_code: int) -> None:
        self._run.finish(exit_code=exit_code)
        self._wandb.teardown(exit_code)
        self._run = None
