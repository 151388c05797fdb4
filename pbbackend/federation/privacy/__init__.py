"""Client-level differential privacy: DP-FedAvg with a fixed denominator (McMahan et al., 2018)."""

from pbbackend.federation.privacy._privacy import Privacy

__all__ = ["Privacy"]
