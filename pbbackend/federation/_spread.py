"""How a value varies over clients."""

import math
import statistics
from collections.abc import Iterable


def spread(name: str, values: Iterable[float]) -> dict[str, float]:
    """The mean as `name`, and `name_std`, `name_min` and `name_max`. Each client counts once.

    A value that is not finite is left out: a client with one class has no AUC, but the others do.
    """
    finite = [float(value) for value in values if math.isfinite(value)]
    if not finite:
        return {}
    return {
        name: statistics.mean(finite),
        f"{name}_std": statistics.pstdev(finite),
        f"{name}_min": min(finite),
        f"{name}_max": max(finite),
    }
