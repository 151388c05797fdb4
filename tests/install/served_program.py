"""Serves the repository that is its argument, and prints what its `add_sub` answers over gRPC."""

import sys

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput

from pbbackend.serving import ModelServer

with ModelServer(sys.argv[1], grpc=("127.0.0.1", 0)) as server:
    inputs = [InferInput(name, [1, 4], "FP32").set_data_from_numpy(np.ones((1, 4), np.float32)) for name in "AB"]
    answer = InferenceServerClient(f"127.0.0.1:{server.ports['grpc']}").infer("add_sub", inputs)
print(answer.as_numpy("SUM").tolist())
