"""A CUDA outage for a process that has no GPU, and a worker and a served model that meet one. It imports no torch."""

import os
import sys
from types import ModuleType, SimpleNamespace

ERROR = "CUDA error: device-side assert triggered"


def fail(*, is_lasting):
    """Raises as a call of torch would. CUDA then reports a lasting error for ever, and any other once at most."""
    errors = [RuntimeError(ERROR)]

    def query():
        if errors:
            raise errors[0] if is_lasting else errors.pop()

    def default_stream(index):
        assert index == 1, "that makes a context on a GPU which the process has not used"
        return SimpleNamespace(query=query)

    cuda = sys.modules.setdefault("torch.cuda", ModuleType("torch.cuda"))
    cuda.is_initialized, cuda.device_count = lambda: True, lambda: 2
    cuda.memory_reserved, cuda.default_stream = lambda index: index * 512, default_stream
    raise RuntimeError(ERROR)


class Worker:
    def pid(self):
        return os.getpid()

    def raises(self, is_lasting):
        fail(is_lasting=is_lasting)

    def catches(self, is_lasting):
        try:
            fail(is_lasting=is_lasting)
        except RuntimeError:
            return "all is well"

    def streams(self, is_lasting):
        yield fail(is_lasting=is_lasting)


class TritonPythonModel:
    """Answers with its process's id, after a fault if the input is 1."""

    def execute(self, requests):
        import triton_python_backend_utils as pb_utils

        (values,) = (each.as_numpy() for each in requests[0].inputs())
        if values[0]:
            fail(is_lasting=True)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("pid", values + os.getpid())])]
