"""What is trained, and what passes between the benchmark and a contender's program."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from fedbench import idx

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"


@dataclass(frozen=True, kw_only=True)
class Workload:
    """FedAvg on IID clients of one size, one epoch a round, with one evaluation at the end."""

    key: str
    title: str
    net: str = "mlp"
    hidden: int
    clients: int
    per_round: int
    client_samples: int
    batch_size: int
    rounds: int
    lr: float = 0.1
    contenders: tuple[str, ...] = ("pb", "plain-1", "plain-2", "pfl", "flower")
    accuracy_tolerance: float = 0.02
    variant_of: str | None = None  # Only pbbackend runs a variant, and is compared with itself on the original.

    @property
    def is_exact(self) -> bool:
        """Every round is one gradient step on all the data, so no random draw can change the result."""
        return self.per_round == self.clients and self.batch_size == self.client_samples


_SMALL = Workload(
    key="small",
    title="Small model: 784-200-200-10, 100 clients of 600 samples, 10 a round",
    hidden=200,
    clients=100,
    per_round=10,
    client_samples=600,
    batch_size=50,
    rounds=30,
)
_LARGE = Workload(
    key="large",
    title="Large model: 784-4608-4608-10 (100 MB), 4 clients, one step each a round",
    hidden=4608,
    clients=4,
    per_round=4,
    client_samples=8,
    batch_size=8,
    rounds=5,
)
_AGAINST_PFL = "pb", "plain-1", "pfl"
_MANY = Workload(
    key="many",
    title="Many small clients: 784-10, 3,000 clients of 20 samples, 1,000 a round",
    net="linear",
    hidden=0,
    clients=3000,
    per_round=1000,
    client_samples=20,
    batch_size=10,
    rounds=20,
    contenders=_AGAINST_PFL,
)
_OTHERS = (
    replace(
        _SMALL,
        key="cnn",
        title="Convolutions: the small model's clients, with FLSim's net",
        net="cnn",
        hidden=500,
        rounds=8,
        contenders=_AGAINST_PFL,
        accuracy_tolerance=0.03,  # So early in its training, its accuracy swings more.
    ),
    replace(_SMALL, key="hooked", title="The small model with a hook", net="hooked", contenders=_AGAINST_PFL),
    replace(_SMALL, key="crowd", title="The small model with 100,000 clients", clients=100_000, variant_of="small"),
    replace(_MANY, key="thousand", title="1,000 a round of 30,000 small clients", clients=30_000, variant_of="many"),
    replace(
        _MANY,
        key="tenfold",
        title="10,000 a round of 30,000 small clients",
        clients=30_000,
        per_round=10_000,
        variant_of="many",
    ),
)
WORKLOADS = {workload.key: workload for workload in (_SMALL, _LARGE, _MANY, *_OTHERS)}


def fashion_mnist_folder(text: str) -> Path:
    """The type of the --data flag."""
    if not any(Path(text).glob("train-images-idx3-ubyte*")):
        raise argparse.ArgumentTypeError(f"Fashion-MNIST is not in {text}: apt install dataset-fashion-mnist")
    return Path(text)


def data_for(workload: Workload, fashion_mnist: Path, *, scratch: Path) -> Path:
    """The folder of the whole set, or for an exact workload one with just the samples that it trains on."""
    if not workload.is_exact:
        return fashion_mnist.absolute()
    if not (excerpt := scratch / workload.key).exists():
        idx.write_excerpt(fashion_mnist, excerpt, labels=workload.batch_size, of_each=workload.clients)
    return excerpt


@dataclass(frozen=True, kw_only=True)
class Outcome:
    round_ends: Sequence[float]  # By time.time(), the clock of pbbackend's log.
    accuracy: float
    loss: float


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run of one contender. `stock` sets the others up as their tutorials do, and not at their best."""

    workload: Workload
    data: str
    folder: str
    workers: int
    threads: int
    stock: bool
    seed: int = 1  # Of the choice of clients, and for pbbackend of the partition and the batches too.
    ray_address: str | None = None  # Of a cluster on machines that the benchmark has made.

    def as_argument(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_arguments(cls) -> Self:
        fields = json.loads(sys.argv[1])
        workload = fields["workload"] | {"contenders": tuple(fields["workload"]["contenders"])}
        return cls(**fields | {"workload": Workload(**workload)})

    def write_outcome(self, outcome: Outcome) -> None:
        Path(self.folder, "outcome.json").write_text(json.dumps(asdict(outcome)))

    def read_outcome(self) -> Outcome:
        return Outcome(**json.loads(Path(self.folder, "outcome.json").read_text()))
