"""Messages and exceptions as text, made in the caller. Nothing here raises because of what was logged."""

import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

_MAX_NESTING = 3  # A __repr__ may log its own object, which asks for its __repr__.
_UNSAFE = "[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"  # Slow to compile, so not at import.


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


def to_utf8(text: str) -> bytes:
    return str.encode(text, "utf-8", "surrogatepass")


def from_utf8(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def one_line(text: str) -> str:
    """Safe to print: the same escapes as in a text log, and a newline as \\n."""
    if text.isprintable():
        return text
    return re.sub(_UNSAFE, lambda found: found[0].encode("unicode_escape").decode(), text)


def indented(text: str) -> str:
    """Safe to print, with further lines indented."""
    return "\n    ".join(map(one_line, text.split("\n")))


def safely(convert: Callable[[object], str], value: object) -> str:
    if _nesting.depth >= _MAX_NESTING and type(value) not in (str, int, float, bool):
        return f"<{type(value).__name__}>"
    _nesting.depth += 1
    try:
        return convert(value)
    except Exception as error:
        return f"<{type(value).__name__} whose {convert.__name__}() raised {type(error).__name__}>"
    finally:
        _nesting.depth -= 1


def format_message(msg: object, args: Any) -> str:
    """What LogRecord.getMessage gives; or, where that would raise, all the parts and the reason."""
    text = msg if type(msg) is str else safely(str, msg)
    if not args:
        return text
    reason = "logged while being logged"
    if _nesting.depth < _MAX_NESTING:
        _nesting.depth += 1
        try:
            if isinstance(args, tuple) and len(args) == 1 and isinstance(args[0], Mapping) and args[0]:
                args = args[0]
            return text % args  # type: ignore[no-any-return]
        except Exception as error:
            reason = f"{type(error).__name__}: {safely(str, error)}"
        finally:
            _nesting.depth -= 1
    shown = ", ".join(safely(repr, arg) for arg in (args if isinstance(args, tuple) else [args]))
    return f"{text} (could not be formatted with {shown}: {reason})"


def format_exception(exc_info: object) -> str:
    """The chained traceback for any of the forms that logging's `exc_info` takes, or "" if there is none."""
    if isinstance(exc_info, BaseException):
        exc_info = type(exc_info), exc_info, exc_info.__traceback__
    elif not isinstance(exc_info, tuple):
        exc_info = sys.exc_info() if exc_info else ()
    if not exc_info or exc_info[0] is None:
        return ""
    try:
        return "".join(traceback.format_exception(*exc_info)).removesuffix("\n")
    except Exception:
        return safely(repr, exc_info)


def format_stack(frame: FrameType) -> str:
    return "Stack (most recent call last):\n" + "".join(traceback.format_stack(frame)).removesuffix("\n")
