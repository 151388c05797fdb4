"""Engines: the ways in which a cohort of clients can be trained."""

from pbbackend.training.engines._engine import Engine, Job, Workspace
from pbbackend.training.engines._reference import ReferenceEngine

__all__ = ["Engine", "Job", "Workspace", "make_engine"]


def make_engine(workspace: Workspace) -> Engine:
    """The choice may depend on the config and the model, and never on timing."""
    return ReferenceEngine(workspace)
