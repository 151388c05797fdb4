"""Logger and get_logger. The log methods themselves are native: see _core/log/py_logger.c."""

import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

from pbbackend._core import native
from pbbackend._util.text import format_message, format_stack, to_utf8
from pbbackend.errors import BadType
from pbbackend.log import _fallback, _levels, _process
from pbbackend.log._attributes import as_extra
from pbbackend.log._connection import HubConnection
from pbbackend.log._handler import as_record
from pbbackend.log._route import Route
from pbbackend.log._tracebacks import traceback_text
from pbbackend.log.fields import current_fields, pack_fields, plain_fields

_MISSING: Any = object()
_LOGGING_GLOBALS = vars(logging)


class _StandardError(logging.Handler):
    def handle(self, record: logging.LogRecord) -> bool:
        _fallback.show(as_record(record))
        return True


_STANDARD_ERROR = _StandardError()


class Logger(native.Logger):
    """Has the logging methods and keywords of `logging.Logger`. Get one from `get_logger`.

    When a call returns, its record is in shared memory, and no longer depends on this process. With no hub, calls
    go to the `logging` logger of the same name. While its hub cannot be reached, what `logging` would not show goes to
    standard error. No call raises because of its message or arguments.
    """

    __slots__ = ("_bound", "_stdlib")
    _bound: dict[str, object]
    _stdlib: logging.Logger | None

    @classmethod
    def _make(cls, route: Route, name: str, bound: dict[str, object]) -> Self:
        self = cls(route, name)
        self._bound, self._stdlib = bound, None
        return self

    def bind(self, /, **fields: object) -> Self:
        """A logger that adds these fields, with the values that they have now, to each of its records."""
        return self._make(self._route, self.name, self._bound | plain_fields(fields))

    def getChild(self, suffix: str) -> Self:
        name = f"{self.name}.{suffix}" if _levels.key(self.name) else suffix
        return self._make(self._route, sys.intern(name), self._bound)

    def setLevel(self, level: int | str) -> None:
        """Overrides the hub's level for this name and those below it, in this process. NOTSET undoes that."""
        _levels.override(self.name, _levels.parse(level))

    def getEffectiveLevel(self) -> int:
        levels: HubConnection | _fallback.Outage | None = self._route.connection() or self._route.outage
        return self._fallback_logger().getEffectiveLevel() if levels is None else levels.threshold(self.name)

    def __repr__(self) -> str:
        return f"<pbbackend.Logger {self.name}>"

    def __reduce__(self) -> tuple[Callable[..., "Logger"], tuple[object, ...]]:
        return _restore, (self.name, self._bound)

    def _fallback_logger(self) -> logging.Logger:
        if self._stdlib is None:
            self._stdlib = logging.getLogger(self.name)
        return self._stdlib

    # The native log call uses the methods below. `with_exception` is true for a call of `Logger.exception`.

    def _pack(self, context: dict[str, object] | None) -> bytes:
        return pack_fields(context | self._bound if context else self._bound)

    def _all_fields(self, extra: Mapping[str, object] | None) -> dict[str, object]:
        if extra is not None and type(extra) is not dict and not isinstance(extra, Mapping):
            extra = {"extra": extra}
        return current_fields() | self._bound | (plain_fields(extra) if extra else {})

    def _details(
        self,
        level: int,
        with_exception: bool,
        /,
        *,
        exc_info: object = _MISSING,
        extra: Mapping[str, object] | None = None,
        stack_info: bool = False,
        stacklevel: int = 1,
    ) -> tuple[bytes, bytes, int]:
        exc_info = with_exception if exc_info is _MISSING else exc_info
        exception = "" if exc_info is None or exc_info is False else traceback_text(exc_info)
        caller = sys._getframe().f_back
        while caller is not None and caller.f_globals is _LOGGING_GLOBALS:  # As through a LoggerAdapter.
            caller, stacklevel = caller.f_back, stacklevel + 1
        if stack_info:
            frame = sys._getframe()
            for _ in range(max(stacklevel, 1)):
                frame = frame.f_back or frame
            exception = (exception.removesuffix("\n") + "\n" + format_stack(frame)).lstrip("\n")
        return pack_fields(self._all_fields(extra)), to_utf8(exception), stacklevel

    def _by_keyword(self, default_level: int, with_exception: bool, /, *, msg: object, **keywords: Any) -> None:
        keywords["stacklevel"] = keywords.get("stacklevel", 1) + 1
        keywords.setdefault("exc_info", with_exception)
        self.log(keywords.pop("level", default_level), msg, **keywords)

    def _fall_back_enabled(self, level: int) -> bool:
        if (outage := self._route.outage) is not None:
            return level >= outage.threshold(self.name) and level > logging.root.manager.disable
        return (self._stdlib or self._fallback_logger()).isEnabledFor(level)

    def _fall_back(self, level: int, with_exception: bool, msg: object, /, *args: object, **keywords: Any) -> None:
        keywords["stacklevel"] = keywords.get("stacklevel", 1) + 1
        keywords["extra"] = as_extra(self._all_fields(keywords.get("extra")))
        keywords.setdefault("exc_info", with_exception or None)
        logger, outage = self._fallback_logger(), self._route.outage
        if outage is not None:
            outage.announce()
        if outage is not None and (redactor := outage.redactor) is not None:
            text = "\n".join(filter(None, [format_message(msg, args), traceback_text(keywords.pop("exc_info"))]))
            msg, args, keywords["extra"] = redactor.text(text), (), redactor.fields(keywords["extra"])
        with _fallback.nesting as is_too_deep:
            if is_too_deep or (outage is not None and not _fallback.logging_takes(logger, level)):
                logger = logging.Logger(self.name)  # Outside the tree of loggers, so it has no level and no parent.
                logger.handlers = [_STANDARD_ERROR]
            logger.log(level, msg, *args, **keywords)


_loggers: dict[str, Logger] = {}


def make_logger(route: Route, name: str | None) -> Logger:
    if name is not None and not isinstance(name, str):
        raise BadType(f"a logger's name must be text, not {type(name).__name__}")
    return Logger._make(route, sys.intern(str.__str__(name or "root")), {})


def get_logger(name: str | None = None) -> Logger:
    """The logger of that name. It may be made before any hub: each call goes to the hub that is there at the time."""
    logger = _loggers.get(name) if isinstance(name, str) else None
    if logger is None:
        logger = make_logger(_process.route, name)
        logger = _loggers.setdefault(logger.name, logger)
    return logger


def _restore(name: str, bound: dict[str, object]) -> Logger:
    return get_logger(name).bind(**bound)
