"""A Ray cluster on a Network's machines, started with the commands that a user would type."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from raybench.machines import Machine, Network, end

_START_TIMEOUT_S = 100
_OBJECT_STORE_BYTES = 2 << 30


class RayCluster:
    def __init__(self, network: Network, *, head_cpus: int, env: Mapping[str, str], is_lean: bool = False) -> None:
        """Ray's processes get `env`, and their machine's number, from 0, in the variable MACHINE.

        A lean cluster has no autoscaler, and does not forward its workers' output.
        """
        self._network = network
        self._env = dict(env)
        self._is_lean = is_lean
        self._folder = network.folder / "ray"
        self._folder.mkdir(exist_ok=True)
        self._processes: dict[Machine, subprocess.Popen[bytes]] = {}
        self.head = network.add_machine(private=[self._folder])
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.address = f"{self.head.address}:{port}"
        flags = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={self._folder}"]
        flags += ["--no-monitor"] * is_lean
        self._start(self.head, head_cpus, flags)

    def add_node(self, *, cpus: int, private: Iterable[Path] = ()) -> Machine:
        """Returns once it is part of the cluster. The network must be isolated.

        A Ray that is set to stay on loopback refuses to join a cluster.
        """
        machine = self._network.add_machine(private=[self._folder, *private])
        self._start(machine, cpus, [f"--address={self.address}"])
        return machine

    def kill_ray_on(self, machine: Machine) -> None:
        end(self._processes[machine])

    def _start(self, machine: Machine, cpus: int, flags: list[str]) -> None:
        flags += [f"--num-cpus={cpus}", f"--node-ip-address={machine.address}", "--disable-usage-stats", "--block"]
        flags += [f"--object-store-memory={_OBJECT_STORE_BYTES}", "--min-worker-port=0", "--max-worker-port=0"]
        flags += ['--resources={"TPU": 0}']  # Ray asks a metadata server about any TPU that it finds.
        flags += ["--include-log-monitor=false"] * self._is_lean
        output = machine.temporary / "ray.txt"
        with output.open("wb") as file:
            command = [str(Path(sys.executable).with_name("ray")), "start", *flags]
            env = self._env | {"PYTHONUNBUFFERED": "1", "MACHINE": str(len(self._processes))}
            process = machine.start(command, env=env, stdout=file, stderr=file)
        self._processes[machine] = process
        ends_at = time.monotonic() + _START_TIMEOUT_S
        while "Ray runtime started" not in (text := output.read_text(errors="replace")):
            if process.poll() is not None or time.monotonic() > ends_at:
                raise OSError(f"Ray did not start on {machine.address}:\n{text[-3000:]}")
            time.sleep(0.05)
