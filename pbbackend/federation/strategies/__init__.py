"""The built-in strategies, each with its paper's defaults."""

from pbbackend.federation.strategies._fedasync import FedAsync
from pbbackend.federation.strategies._fedavg import FedAvg, FedAvgM, FedProx
from pbbackend.federation.strategies._fedbuff import FedBuff
from pbbackend.federation.strategies._fedopt import FedAdam, FedYogi
from pbbackend.federation.strategies._krum import Krum
from pbbackend.federation.strategies._scaffold import Scaffold
from pbbackend.federation.strategies._trimmed_mean import Median, TrimmedMean

__all__ = [
    "FedAdam",
    "FedAsync",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedProx",
    "FedYogi",
    "Krum",
    "Median",
    "Scaffold",
    "TrimmedMean",
]
