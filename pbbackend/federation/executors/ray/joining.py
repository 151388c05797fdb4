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
from pbbackend.federation.executors.ray.wire import Settings

_RETRY_S = 0.25
# The nodes' records come by way of their hubs.
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}

# Ray sends what is over 100 KB by way of its object store, at milliseconds of processor time for each object. These
# raise that limit in the run's own processes. A Ray that does not know them is only slower.
IN_MESSAGES = dict.fromkeys(["RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"], str(20 << 20))


def prepare(settings: Settings) -> None:
    """Before Ray is imported, which is when it reads some of these."""
    os.environ.update(IN_MESSAGES, RAY_USAGE_STATS_ENABLED="0", RAY_COLOR_PREFIX="0")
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
    )
    # Without this file in its home, Ray asks three clouds' metadata servers where it is, even with statistics off.
    Path(settings.local_folder, "ray_bootstrap_config.yaml").write_text("{}\n")


def restore_home() -> None:
    """In an actor of the run's own Ray, so that users' code finds its caches."""
    if home := os.environ.pop("PBBACKEND_HOME", None):
        os.environ["HOME"] = home


def join(settings: Settings) -> None:
    """On the main thread: the processes of the run's own Ray end with the thread that started them."""
    import ray

    if settings.address is None:
        ray.init(
            "local",
            num_cpus=len(os.sched_getaffinity(0)),
            resources={"TPU": 0},  # It would ask a metadata server about any that it found.
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=settings.local_folder,
            **_QUIET,
        )
        return
    if settings.address != "auto":
        _wait_for_answer(settings.address, settings.wait_s)
        ray.init(settings.address, **_QUIET)
        return
    try:
        ray.init("auto", **_QUIET)
    except ConnectionError as error:
        raise RunError(
            'runtime.address is "auto", but no Ray answers on this machine: run `ray start` here, or leave the key '
            "out for a Ray of the run's own"
        ) from error


def _wait_for_answer(address: str, wait_s: float) -> None:
    """Ray would try for minutes, and not say why it fails."""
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
