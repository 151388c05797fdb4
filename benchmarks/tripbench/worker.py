"""What every contender's other process does."""

import os
import sys
from typing import Any


def answer(value: Any) -> Any:
    """Adds 1 to the first element, which proves that the value reached this process."""
    if value is not None:
        value[0] += 1
    return value


class Worker:
    answer = staticmethod(answer)

    def pid(self) -> int:
        return os.getpid()

    def has_torch(self) -> bool:
        return "torch" in sys.modules
