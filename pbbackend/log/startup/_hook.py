"""Starts the hook, and imports pbbackend when the program first needs it. That import installs it for `logging`."""

from __future__ import annotations

import gc
import os
import sys

from . import _package
from ._after_import import AfterImport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    from ._child import Child


def run() -> None:
    if "PBBACKEND_INSTALL" not in os.environ or "pbbackend_helper" in sys._xoptions or _has_outlived_exec():
        return
    try:
        if (import_package := _package.choose()) is not None:
            _Hook(import_package)
    except Exception as error:
        _warn("runs without the start-up hook", error)


def _has_outlived_exec() -> bool:
    """As in a shell that a command left behind. The first word of exec's variable is its hub."""
    hub = os.environ.get("PBBACKEND_EXEC", "").partition(" ")[0]
    return hub == os.environ.get("PBBACKEND_HUB") and not os.path.exists(f"/dev/shm/{hub}")


def _warn(what: str, error: Exception) -> None:
    if sys.stderr is not None:
        print(f"pbbackend: process {os.getpid()} {what}: {error!r}", file=sys.stderr)


def _end_by_sigint() -> None:
    """Python exits that way if the last code that it evaluated was interrupted, and importing has evaluated more."""
    try:
        exec("raise KeyboardInterrupt")
    except KeyboardInterrupt:
        return


class _Hook:
    def __init__(self, import_package: Callable[[], object]) -> None:
        self._import_package = import_package
        self._has_tried = False
        self._stand_ins: list[tuple[ModuleType, object, object]] = []  # A module, its `excepthook`, and ours.
        self._child: Child | None = None
        calls = {"logging": self._load}
        if "PBBACKEND_EXEC" in os.environ:
            from . import _child

            self._child = _child.Child(self._load)
            self._stand_in_for_excepthook(sys)
            calls |= {
                "threading": lambda: self._stand_in_for_excepthook(sys.modules["threading"]),
                "multiprocessing": self._load,  # It keeps its children's exceptions from every hook.
                "pbbackend": self._attach,
            }
        AfterImport(calls).start()

    def _load(self) -> None:
        if self._has_tried:
            return
        self._has_tried = True
        for module, previous, ours in self._stand_ins:
            if module.excepthook is ours:
                vars(module)["excepthook"] = previous
        if "pbbackend" in sys.modules:  # The program itself is importing it.
            return
        collects = gc.isenabled()
        gc.disable()  # It would find nothing, and add a tenth to the time.
        try:
            self._import_package()
            self._attach()
        except Exception as error:
            _warn("cannot send its `logging` to the hub", error)
        finally:
            if collects:
                gc.enable()

    def _attach(self) -> None:
        if self._child is not None and self._child.sender.writer is None:
            try:
                writer = __import__("pbbackend.log._exec_writer", fromlist=["ExecWriter"]).ExecWriter
            except ImportError:  # The program has brought a pbbackend of its own, from before exec.
                return
            self._child.attach(writer(self._child.sender.link.hub, self._child.name))

    def _stand_in_for_excepthook(self, module: ModuleType) -> None:
        """Until pbbackend has set its own."""
        if self._has_tried:
            return
        previous = module.excepthook

        def load_and_report(*arguments: Any) -> None:
            is_ours_to_report = not self._has_tried
            self._load()
            if is_ours_to_report and self._child is not None and (writer := self._child.sender.writer) is not None:
                writer.report_uncaught(module, previous, arguments)
            else:
                previous(*arguments)
            if is_ours_to_report and arguments[0] is KeyboardInterrupt:
                _end_by_sigint()

        vars(module)["excepthook"] = load_and_report
        self._stand_ins.append((module, previous, load_and_report))
