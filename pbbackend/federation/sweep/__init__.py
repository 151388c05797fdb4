"""Runs a grid of settings times seeds. Users get it through `pbbackend sweep`."""

from pbbackend.federation.sweep._plan import Plan, PlannedRun
from pbbackend.federation.sweep._sweep import Outcome, Sweep, SweepObserver

__all__ = ["Outcome", "Plan", "PlannedRun", "Sweep", "SweepObserver"]
