"""A user's Flower client."""

import os
import sys

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
if sys.modules.get("grpc") is None:  # The tests hide it from Ray's processes, but the flower extra brings it.
    sys.modules.pop("grpc", None)

import numpy as np
from flwr.app import MetricRecord
from flwr.client import NumPyClient
from parts.signs import follow_signs


class Wanderer(NumPyClient):
    """Its weights depend on its state and on the global generator."""

    def __init__(self, context):
        self.counts = context.state.setdefault("counts", MetricRecord({"fits": 0}))

    def fit(self, parameters, config):
        self.counts["fits"] += 1
        if "SIGNS" in os.environ:
            follow_signs(self.counts["fits"])
        first, *others = parameters
        return [first + self.counts["fits"] * np.random.rand(*first.shape), *others], 1, dict(self.counts)

    def evaluate(self, parameters, config):
        return float(parameters[0].sum() + np.random.rand()), 1, {}
