"""What this process's control groups allow."""

from pbbackend._util.machine import Allowance, ControlGroups

__all__ = ["Allowance", "ControlGroups"]
