"""The fused engine: it records what a model does to a batch, and replays that for a stack of clients at once."""

from pbbackend.training.engines.fused._engine import FusedEngine
from pbbackend.training.engines.fused._program import Unsupported

__all__ = ["FusedEngine", "Unsupported"]
