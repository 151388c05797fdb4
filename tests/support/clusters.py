"""Federations on Ray clusters of several machines."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from raybench import machines
from raybench.cluster import RayCluster

from support.federation import write_config
from support.logs import until

# The variable runs the tests as they run where namespaces are not allowed.
ISOLATED = machines.can_isolate() and "PBBACKEND_TEST_ON_LOOPBACK" not in os.environ
_NOT_ISOLATED = "it needs network namespaces, which are not allowed here"
needs_isolation = pytest.mark.skipif(not ISOLATED, reason=_NOT_ISOLATED)

# The `ray` extra does not bring these. Where other extras have, each of Ray's processes takes the time to import them.
_BARE_RAY = {"HIDDEN_MODULES": "fastapi grpc pandas pyarrow starlette"}


class Parent:
    """`pbbackend run` on a machine, or a `program` that gets the config's path and the folder."""

    def __init__(self, machine: machines.Machine, settings: dict, out: Path, *flags: str, program: str = "") -> None:
        self.out = out
        self._output = out.with_name(f"{out.name}.txt")
        config = write_config(out.with_name(f"{out.name}.json"), settings | {"runtime.executor": "ray"})
        command = [sys.executable, "-m", "pbbackend", "run", config, "--out", out, *flags]
        command = [sys.executable, "-c", program, config, out] if program else command
        with self._output.open("wb") as errors:
            self.process = machine.start(
                command, env=_BARE_RAY, stdout=subprocess.DEVNULL, stderr=errors, preloaded="torch"
            )

    def until(self, condition):
        def check():
            assert self.process.poll() is None, self._output.read_text()
            return condition()

        return until(check)

    def finish(self, status: int = 0) -> str:
        """Returns its standard error."""
        assert self.process.wait() == status, self._output.read_text()
        return self._output.read_text()


class Site:
    """A cluster, and a folder of marker files (`signs`) by which a test and its clients signal to each other."""

    def __init__(self, network: machines.Network, project: Path, *, head_cpus: int = 1) -> None:
        self.signs = network.folder / "signs"
        self.signs.mkdir()
        self.cluster = RayCluster(
            network, head_cpus=head_cpus, env=_BARE_RAY | {"SIGNS": str(self.signs)}, is_lean=True
        )
        self.nodes = [self.cluster.head]  # A node's index is its MACHINE variable.
        self._project = project

    def add_node(self) -> int:
        """Returns its index. Skips the test without namespaces: on loopback, Ray makes clusters of one node only."""
        if not ISOLATED:
            pytest.skip(_NOT_ISOLATED)
        self.nodes.append(self.cluster.add_node(cpus=1, private=[self._project.parent]))
        return len(self.nodes) - 1

    def start(self, settings: dict, out: Path, *flags: str, program: str = "") -> Parent:
        settings = settings | {"runtime.address": self.cluster.address}
        return Parent(self.cluster.head, settings, out, *flags, program=program)

    def hold(self, round: int, node: int | str = "all") -> Path:
        """Clients of that round do not finish while the file exists."""
        (sign := self.signs / f"hold-{round}-{node}").touch()
        return sign

    def is_held(self, round: int, node: int) -> bool:
        return (self.signs / f"held-{round}-{node}").exists()

    def gather(self, parent: Parent, hold: Path, round: int, *nodes: int) -> None:
        """Lets the round go on once each of these nodes has one of its clients.

        Begin with a run's first round: after that, one node may take all the clients before the next has joined.
        """
        parent.until(lambda: all(self.is_held(round, node) for node in nodes))
        hold.unlink()

    def clear_signs(self) -> None:
        for sign in self.signs.iterdir():
            sign.unlink()


def ours(machine: machines.Machine) -> list[str]:
    """What runs have left in its temporary folder and, if it has one of its own, in /dev/shm."""
    folders = [machine.temporary, *([machine.shared_memory] if ISOLATED else [])]
    return [path.name for folder in folders for path in folder.glob("pb*")]
