"""The command line of a benchmark: its flags, the description of the machine, and its JSON file."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import platform
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib import metadata
from pathlib import Path

import psutil

import pbbackend as pb
from common import BenchmarkError, show_progress


def count(most: int = 1000, *, least: int = 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")
        return int(text)

    return parse


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def existing_folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def output_file(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return Path(text)


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, allow_abbrev=False)

    def add_names(self, flag: str, known: Collection[str]) -> None:
        """A flag that picks some of `known`, with commas between them. The default is all."""

        def parse(text: str) -> list[str]:
            if unknown := [name for name in text.split(",") if name not in known]:
                raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
            return list(dict.fromkeys(text.split(",")))

        self.add_argument(flag, type=parse, default=list(known), metavar="A,B", help=f"some of {','.join(known)}")

    def add_json(self) -> None:
        self.add_argument("--json", type=output_file, metavar="FILE", help="also save every figure")

    def add_quick(self, **defaults: object) -> None:
        """--quick replaces the defaults of the flags that were added before it with these."""
        self.add_argument("--quick", action="store_true", help="fewer and shorter trials; other flags override it")
        if "--quick" in sys.argv[1:]:
            self.set_defaults(**defaults)


@dataclasses.dataclass(frozen=True)
class Invocation:
    folder: Path  # Temporary.
    machine: dict[str, str]
    command: str
    began_at: float

    def finish(self, checked: str, path: Path | None, **figures: object) -> None:
        """Prints what was checked and how long it all took. With a path, saves the figures there as JSON."""
        print(f"\n{checked} The run took {time.monotonic() - self.began_at:.0f} s.")
        if path:
            saved = {"machine": self.machine, "command": self.command, **figures}
            path.write_text(json.dumps(saved, indent=2, default=dataclasses.asdict) + "\n")


@contextlib.contextmanager
def invocation(*packages: str, under: Path | None = None, **details: str) -> Iterator[Invocation]:
    """Prints the machine and the command. A failed trial ends the program with its message, and Ctrl-C with none."""
    script = Path(sys.argv[0]).name
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(show_progress)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-", dir=under)))
            command = shlex.join(["python", f"benchmarks/{script}", *sys.argv[1:]])
            machine = print_machine(packages, folder, **details)
            print(f"command: {command}", flush=True)
            yield Invocation(folder, machine, command, time.monotonic())
    except (BenchmarkError, pb.Error) as error:
        sys.exit(f"{script}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def print_machine(packages: Iterable[str], folder: Path, **details: str) -> dict[str, str]:
    """Returns what it printed, which includes the type of the file system that holds `folder`."""
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folders = folder.resolve(), *folder.resolve().parents
    description = {
        "processor": f"{len(os.sched_getaffinity(0))} x {model[1] if model else platform.machine()}",
        "memory": f"{psutil.virtual_memory().total / (1 << 30):.0f} GiB",
        "system": f"Linux {platform.release()}, Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {_version(name)}" for name in ("pbbackend", *packages)),
        "load at the start": f"{os.getloadavg()[0]:.2f}",
        "file system": next((kinds[each] for each in folders if each in kinds), "unknown"),
        **details,
    }
    for name, value in description.items():
        print(f"{name}: {value}", flush=True)
    return description


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"
