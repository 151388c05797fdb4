"""The settings of a soak, which its processes inherit."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ROUNDS_A_SECOND = 4
CLIENTS_A_ROUND = 5
WRITERS = 3
STUBS = 2  # For training, and as many for serving.
INPUTS = 8  # The inputs that requests choose from.
RING_BYTES = 64 << 10  # Small, so that writers are also killed while they wait for room.
TIMEOUT_S = 300.0  # Without a new round, or for a start, an end or a fault.

_VARIABLE = "SOAK_PLAN"


@dataclass(frozen=True)
class Plan:
    folder: Path
    minutes: float
    seed: int

    @property
    def rounds(self) -> int:
        return max(round(self.minutes * 60 * ROUNDS_A_SECOND), 1)

    @property
    def host_log(self) -> Path:
        return self.folder / "host.log"

    @property
    def removed_logs(self) -> Path:
        """The folder for each `host_log` that was moved or deleted."""
        return self.folder / "removed-logs"

    @property
    def errors(self) -> Path:
        return self.folder / "stderr"

    @property
    def training_ended(self) -> Path:
        """An empty file, which is there from the run's end or stop until it is resumed."""
        return self.folder / "training-ended"

    def start(self, part: str, **options: Any) -> subprocess.Popen[bytes]:
        """Runs a module of this package. It and its descendants find the plan with `inherited`."""
        environment = {
            _VARIABLE: json.dumps([str(self.folder), self.minutes, self.seed]),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-m", f"soakbench.{part}"], env=os.environ | environment, **options
        )

    @classmethod
    def inherited(cls) -> Self:
        folder, minutes, seed = json.loads(os.environ[_VARIABLE])
        return cls(Path(folder), minutes, seed)
