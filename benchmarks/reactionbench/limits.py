"""How soon a file that is past a stated limit is refused. The large files are sparse or gzipped."""

import gzip
import math
import struct
from functools import partial
from pathlib import Path

import pbbackend as pb
from pbbackend.config import Config
from pbbackend.data import load
from reactionbench.timing import seconds_to_raise


def large_config() -> float:
    with Path("run.toml").open("wb") as file:
        file.truncate(1 << 30)
    return seconds_to_raise(pb.Error, partial(Config.load, "run.toml"), saying="1 MiB")


def nested_config() -> float:
    Path("run.toml").write_text(f"{'a.' * 100_000}a = 1")
    return seconds_to_raise(pb.Error, partial(Config.load, "run.toml"), saying="32")


def large_array() -> float:
    for part in "train", "t10k":
        for name, shape in ("images-idx3", (40_000_000, 28, 28)), ("labels-idx1", (40_000_000,)):
            header = struct.pack(f">xxBB{len(shape)}I", 8, len(shape), *shape)
            with Path(f"{part}-{name}-ubyte").open("wb") as file:
                file.truncate(file.write(header) + math.prod(shape))
    return seconds_to_raise(pb.Error, partial(load, str(Path.cwd())), saying="limit")


def large_csv() -> float:
    """5 GiB of text, gzipped to a few megabytes."""
    Path("table.csv.gz").write_bytes(gzip.compress((b"1," * 511 + b"1\n") * 1024) * (5 << 10))
    return seconds_to_raise(pb.Error, partial(load, "table.csv.gz"), saying="200")
