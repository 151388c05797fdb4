"""Replacing `logging`'s entry points, and putting them back."""

import gc
import logging
import os
from typing import NamedTuple

from pbbackend._core import native
from pbbackend.log import _children, _levels, _process
from pbbackend.log._attributes import RESERVED
from pbbackend.log._handler import Handler
from pbbackend.log._stdlib import _stock
from pbbackend.log._stdlib._level_mirror import LevelMirror
from pbbackend.log._stdlib._plan import Plan, make_plan
from pbbackend.log._stdlib._relay import deliver


class _Replaced(NamedTuple):
    owner: object
    name: str
    previous: object
    replacement: object


_replaced: list[_Replaced] = []
_mirror: LevelMirror | None = None
_is_wrapped = False  # Another library wrapped our callHandlers, so `uninstall` left it in place, and it still serves.


def install(level: int | str | None = None) -> None:
    """Sends the records of `logging`'s loggers to the hub, in this process and in those that it starts from now on.

    `level` is the root logger's. By default that follows the hub, unless the program has set it. While there is no
    hub, nothing else differs. It may be called again, to change the level.
    """
    number = None if level is None else _levels.parse(level)
    _install_here(number)
    _children.export_install("hub" if number is None else str(number))
    _follow_levels()


def install_inherited(*, joins_late: bool = True) -> bool:
    """Installs as the process that started this one has, if it has."""
    level = os.environ.get(_children.INSTALL_VARIABLE)
    if level:
        number = None if level == "hub" else _levels.parse(int(level) if level.isdecimal() else level)
        _install_here(number, joins_late=joins_late)
    return bool(level)


def install_in_stub() -> None:
    """A stub's `logging` always leads to its hub. Unless its parent has installed, the way is a visible pb.Handler."""
    logging.root.handlers.clear()
    if not install_inherited(joins_late=False):
        logging.root.addHandler(Handler())
        logging.root.setLevel(logging.WARNING)  # So it follows the hub, whatever a preloaded module has set.
        _install_here(None)
    _follow_levels()


def _install_here(level: int | None, *, joins_late: bool = False) -> None:
    """Leaves the environment as it is, and does not connect to the hub."""
    global _mirror
    if _mirror is None:
        _mirror = LevelMirror()
        gc.callbacks.append(native.on_collection)
        for name in _stock.REPLACED_FUNCTIONS:
            _replace(logging, name)
        for name in _stock.REPLACED_METHODS:
            _replace(logging.Logger, name)
    _mirror.set_root(level)
    _mirror.joins_late = joins_late
    native.install(_process.route, _plan, deliver, RESERVED)


def _replace(owner: object, name: str) -> None:
    """What another library has replaced stays, and its calls then reach the hub through callHandlers."""
    global _is_wrapped
    previous = vars(owner)[name]
    if _stock.is_ours(previous):  # Somebody saved it during an earlier install, and has put it back.
        previous = _stock.replacements[previous]
    elif not _stock.is_original(previous, name) and (name != "callHandlers" or _is_wrapped):
        return
    if name == "callHandlers":
        _is_wrapped = False
        _stock.previous_call_handlers = previous
    replacement = native.replacement(owner, name, previous)
    _stock.replacements[replacement] = previous
    _replaced.append(_Replaced(owner, name, previous, replacement))
    setattr(owner, name, replacement)


def uninstall() -> None:
    """Undoes `install` in this process: the functions, the environment, and each level that the program has left."""
    global _mirror, _is_wrapped
    mirror, _mirror = _mirror, None
    if mirror is None:
        return
    native.uninstall()
    gc.callbacks[:] = [each for each in gc.callbacks if each is not native.on_collection]
    while _replaced:
        each = _replaced.pop()
        if vars(each.owner).get(each.name) is each.replacement:
            setattr(each.owner, each.name, each.previous)
        elif each.name == "callHandlers":
            _is_wrapped = True
    mirror.undo()
    _children.unexport_install()


def is_installed() -> bool:
    return _mirror is not None


def _follow_levels() -> None:
    if _mirror is not None:
        _mirror.update()


def _plan(logger: logging.Logger) -> Plan:
    if (mirror := _mirror) is not None:
        mirror.update()
        mirror.make_parents_of(logger)
    return make_plan(logger)


_process.call_on_change(_follow_levels)
