"""Flower's clients as a run's clients. Importing this package does not import flwr."""

from pbbackend.training.flower._client import Flower, FlowerClient

__all__ = ["Flower", "FlowerClient"]
