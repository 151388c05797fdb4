"""Engines: the ways in which a cohort of clients can be trained."""

from pbbackend.training.engines._assignments import Engines
from pbbackend.training.engines._workspace import Job, Workspace

__all__ = ["Engines", "Job", "Workspace"]
