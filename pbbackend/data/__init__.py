"""Data sets, and their division among clients."""

from pbbackend.data._dataset import Dataset
from pbbackend.data.sources import load

__all__ = ["Dataset", "load"]
