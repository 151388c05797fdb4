"""A record's traceback: from `exc_info` to text in the writer, and back to an `exc_info` for the host's handlers."""

import builtins
import contextlib
import functools
import re
import sys
import threading
from collections.abc import Iterator

from pbbackend._util.text import format_exception

# Not compiled here, since every writer imports this module.
_STACK = r"(?:\A|\n)(?=Stack \(most recent call last\):\n)"
_CHAIN = r"\n\n(?:The above exception was the direct cause|During handling of the above exception).*:\n\n"
_RAISED = r"(?m)^(?:  \| )?(?P<name>[\w.<>]+)(?:: (?P<text>(?s:.*))|$)"
_PRINTED_SPECIALLY = (SyntaxError, BaseExceptionGroup)  # `traceback` reads attributes that the text does not give.


class _Logged(threading.local):
    error: BaseException | None = None


_logged = _Logged()


@contextlib.contextmanager
def logged_already(error: BaseException) -> Iterator[None]:
    """Inside the block, this thread's records about the error leave its traceback out."""
    outer, _logged.error = _logged.error, error
    try:
        yield
    finally:
        _logged.error = outer


def is_logged_already(error: BaseException) -> bool:
    return error is _logged.error


def traceback_text(exc_info: object) -> str:
    """Takes any of the forms of `exc_info`."""
    if _logged.error is not None:
        parts = exc_info if isinstance(exc_info, tuple) else sys.exc_info() if exc_info is True else (exc_info,)
        if any(part is _logged.error for part in parts):
            return ""
    return format_exception(exc_info)


def split_stack(text: str) -> tuple[str, str]:
    """A record's `exception` as the traceback and the `stack_info`. Either may be empty."""
    traceback, *stack = re.split(_STACK, text, maxsplit=1)
    return traceback, "".join(stack)


class WriterTraceback(Exception):
    """The traceback as the writer formatted it. Frames cannot leave their process."""


def stand_in(traceback: str) -> BaseException:
    """An exception with the type's name and the text of the traceback's last one. Its cause holds the traceback."""
    found = re.search(_RAISED, re.split(_CHAIN, traceback)[-1])
    name, text = (found["name"], found["text"] or "") if found else ("Exception", traceback)
    kind = _stand_in_type(name)
    error = kind.__new__(kind)
    error.args = (text,)
    if found is None or found[0] != traceback:
        error.__cause__ = WriterTraceback(f"\n{traceback}")
    return error


@functools.lru_cache(maxsize=256)
def _stand_in_type(dotted_name: str) -> type[BaseException]:
    """A subclass of the built-in exception of that name, or else of Exception. Nothing is imported."""
    base = getattr(builtins, dotted_name, None)
    if not (isinstance(base, type) and issubclass(base, BaseException)) or issubclass(base, _PRINTED_SPECIALLY):
        base = Exception
    module, _, name = dotted_name.rpartition(".")
    return type(name, (base,), {"__module__": module or "builtins", "__str__": BaseException.__str__})
