"""Restarts a command that trains with the stubs' hash seed and allocator, so that they can be forks of it."""

import contextlib
import json
import os
import sys

from pbbackend._util.stub_variables import set_variables, stub_variables

_VARIABLE = "PBBACKEND_BEFORE_RESTART"
_NAME_FILE = "/proc/self/comm"

is_like_a_stub = False


def restart() -> None:
    """Replaces the process, if it is the plain command. In the new one, puts the user's variables back and returns."""
    global is_like_a_stub
    if _VARIABLE in os.environ:
        process_name, variables = json.loads(os.environ.pop(_VARIABLE))
        set_variables(variables)
        with contextlib.suppress(OSError), open(_NAME_FILE, "w") as file:
            file.write(process_name)
        is_like_a_stub = True
    elif _is_plain_command() and os.environ.get("PYTHONHASHSEED", "0") == "0":
        changes = stub_variables()
        with contextlib.suppress(OSError, UnicodeError), open(_NAME_FILE) as file:
            before = json.dumps([file.read().rstrip("\n"), {name: os.environ.get(name) for name in changes}])
            os.execve(sys.executable, sys.orig_argv, os.environ | changes | {_VARIABLE: before})


def _is_plain_command() -> bool:
    """Python has no options, and has run nothing else: no program that calls `main`, no launcher, and not our hook."""
    program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return (
        (program == ["-m", "pbbackend"] or list(map(os.path.basename, program)) == ["pbbackend"])
        and sys.modules.keys().isdisjoint(["numpy", "typer", "pbbackend_startup"])
        and None not in (sys.stdin, sys.stdout, sys.stderr)
    )
