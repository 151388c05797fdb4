"""The stubs' environment and import path, from the host's and the pool's options."""

import os
import sys
from collections.abc import Mapping

from pbbackend.errors import BadValue
from pbbackend.pool.messages import STUB_VARIABLE

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_TORCHS_VARIABLES = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}
_SET_BY_THE_POOL = {STUB_VARIABLE: "it holds each stub's name", "PBBACKEND_HUB": "give the pool a `hub`"}


def check(env: Mapping[str, str]) -> None:
    """A copy of the host's own value is not a choice, so it passes."""
    for name, reason in _SET_BY_THE_POOL.items():
        if name in env and env[name] != os.environ.get(name):
            raise BadValue(f"env cannot set {name}: {reason}")


def thread_variables(env: Mapping[str, str], threads: int | None) -> dict[str, str]:
    """Those that `env` leaves out follow `threads`, or else its OMP_NUM_THREADS, as the libraries' own defaults do."""
    default = env.get("OMP_NUM_THREADS", "1") if threads is None else str(threads)
    return {name: env.get(name, default) for name in _THREAD_VARIABLES}


def torch_threads(env: Mapping[str, str], threads: int | None) -> int | None:
    """None leaves it to the variables."""
    return 1 if threads is None and _TORCHS_VARIABLES.isdisjoint(env) else threads


def for_fork_server(env: Mapping[str, str]) -> dict[str, str]:
    """Thread counts are 1 unless `env` gives them, so that importing numpy or torch starts no thread."""
    return {**os.environ, **env, **thread_variables(env, None)}


def import_path(env: Mapping[str, str]) -> list[str]:
    given = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    return [os.path.abspath(entry) for entry in (*given, *sys.path) if isinstance(entry, str)]
