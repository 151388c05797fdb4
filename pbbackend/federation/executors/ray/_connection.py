"""Joining a Ray cluster, or starting one that stays on this machine."""

import logging
import os
import secrets
import site
import socket
import time
from pathlib import Path
from typing import Any

from pbbackend._util.deadline import Deadline
from pbbackend.errors import RunError
from pbbackend.federation.executors.ray._messages import Settings

_RETRY_S = 0.25
# Ray need not forward the nodes' output: their hubs send it.
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}

# Ray sends what is over 100 KB by way of its object store, at milliseconds of processor time for each object. These
# raise that limit in the run's own processes. A Ray that does not know them is only slower.
INLINE_OBJECT_LIMITS = dict.fromkeys(
    ["RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"], str(20 << 20)
)


def prepare(settings: Settings) -> None:
    """Sets the environment. Call it before importing Ray, which reads some of these variables at import."""
    os.environ.update(INLINE_OBJECT_LIMITS, RAY_USAGE_STATS_ENABLED="0", RAY_COLOR_PREFIX="0")
    # Under `uv run`, Ray would upload the working folder to the cluster, and that is about to be the whole disk.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # Older versions warn until this is set.
    for name in "PBBACKEND_HUB", "PBBACKEND_STUB":
        os.environ.pop(name, None)
    os.chdir("/")  # Ray has its workers import from the driver's folder, where a node may have older files.
    if settings.local_folder is None:
        return
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Otherwise it finds the machine's outer address, and listens there.
        RAY_AUTH_MODE="token",  # Loopback is open to every user of the machine.
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        PBBACKEND_HOME=str(Path.home()),
        PYTHONUSERBASE=site.getuserbase(),
        HOME=settings.local_folder,
        RAY_TMPDIR=settings.local_folder,
    )
    # Without this file in its home, Ray asks three clouds' metadata servers where it is, even with statistics off.
    Path(settings.local_folder, "ray_bootstrap_config.yaml").write_text("{}\n")


def restore_home() -> None:
    """Undoes the change of HOME by `prepare`, in an actor, so that users' code finds its caches."""
    if home := os.environ.pop("PBBACKEND_HOME", None):
        os.environ["HOME"] = home


def connect(settings: Settings) -> None:
    """Call it on the main thread: the processes of the run's own Ray end with the thread that started them."""
    import ray

    if settings.address is None:
        ray.init(
            "local",
            num_cpus=len(os.sched_getaffinity(0)),
            resources={"TPU": 0},  # It would ask a metadata server about any that it found.
            include_dashboard=False,
            **_QUIET,
        )
        return
    if settings.address != "auto":
        _wait_for_answer(settings.address, settings.wait_s)
        try:
            ray.init(settings.address, **_QUIET)
        except ConnectionError as error:  # Older versions say no more than that for a wrong token.
            raise RunError(
                f"Ray at {settings.address} cannot be used: it answers, but does not let this process join. "
                "Check RAY_AUTH_MODE and RAY_AUTH_TOKEN, and that the port is that of Ray's head"
            ) from error
        return
    try:
        ray.init("auto", **_QUIET)
    except ConnectionError as error:
        raise RunError(
            'runtime.address is "auto", but no Ray answers on this machine: run `ray start` here, or leave the key '
            "out for a Ray of the run's own"
        ) from error


def _wait_for_answer(address: str, wait_s: float) -> None:
    """Waits until the port takes connections. Ray would try for minutes, and not say why it fails."""
    host, _, port = address.rpartition(":")
    deadline = Deadline(wait_s)
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=max(deadline.left_s, _RETRY_S)).close()
            return
        except OSError as error:
            if deadline.passed:
                raise RunError(
                    f"Ray at {address} did not answer within {wait_s:g} s ({error.strerror or error}): "
                    "check runtime.address, and that `ray start --head` has been run there"
                ) from None
        time.sleep(min(_RETRY_S, deadline.left_s))
