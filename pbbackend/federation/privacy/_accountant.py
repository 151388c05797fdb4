"""Epsilon for rounds of the Poisson-sampled Gaussian mechanism, from Opacus's Rényi analysis."""

import logging
import math
from typing import Any

import numpy as np

from pbbackend._util.extras import require

_ORDERS = [*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512]


def _import_analysis() -> Any:
    """Importing Opacus calls `logging.basicConfig`, which does nothing while the root logger has a handler."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        return require("opacus.accountants.analysis.rdp", extra="privacy")
    finally:
        logging.root.removeHandler(handler)


class Accountant:
    def __init__(self, *, rate: float, noise_multiplier: float, delta: float) -> None:
        self._analysis = _import_analysis()
        self._delta = delta
        divergences = self._analysis.compute_rdp(q=rate, noise_multiplier=noise_multiplier, steps=1, orders=_ORDERS)
        # Opacus warns in each round whose best order is the first or the last. These ends are never the best.
        self._orders = np.pad(_ORDERS, 1, mode="edge")
        self._of_one_round = np.pad(divergences, 1, constant_values=math.inf)

    def epsilon(self, rounds: int) -> float:
        if not rounds:
            return 0.0
        if np.isinf(self._of_one_round).all():
            return math.inf
        spent = self._analysis.get_privacy_spent(
            orders=self._orders, rdp=rounds * self._of_one_round, delta=self._delta
        )
        return max(float(spent[0]), 0.0)
