"""A command's results, on a standard output that may be full or have no reader."""

import contextlib
import signal
import sys
from collections.abc import Iterator

import typer

from pbbackend._util import console
from pbbackend._util.text import one_line
from pbbackend.errors import Error


@contextlib.contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # As under `| head`. Left to typer, the status would be 1.
        raise typer.Exit(128 + signal.SIGPIPE) from None
    except OSError as error:
        raise Error(f"cannot write {what}: {error.strerror}") from None


def say(*lines: str) -> None:
    """Control characters are spelt out, so that a path cannot break a line or control the terminal."""
    with writing("to standard output"):
        console.write(sys.stdout, "".join(f"{one_line(line)}\n" for line in lines))
