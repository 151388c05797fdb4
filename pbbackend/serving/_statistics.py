"""A model's counts and times since it was loaded."""

import time
from typing import Any

_STAGES = "compute_input", "compute_infer", "compute_output"


def _duration(count: float, seconds: float) -> dict[str, int]:
    return {"count": int(count), "ns": round(seconds * 1e9)}


class Statistics:
    def __init__(self) -> None:
        self._last_inference = 0.0
        self._rows = self._successes = self._failures = self._computed = 0
        self._success_s = self._failure_s = self._queue_s = 0.0
        self._input_s = self._infer_s = self._output_s = 0.0
        self._batches: dict[int, list[float]] = {}  # By their rows: the count, and the seconds of each stage.

    def add_success(self, rows: int, seconds: float) -> None:
        self._last_inference = time.time()
        self._rows += rows
        self._successes += 1
        self._success_s += seconds

    def add_failure(self, seconds: float) -> None:
        self._failures += 1
        self._failure_s += seconds

    def add_execution(
        self, rows: int, requests: int, queue_s: float, input_s: float, infer_s: float, output_s: float
    ) -> None:
        """`requests` is how many of the batch did not fail, and `queue_s` the sum of their waits."""
        self._computed += requests
        self._queue_s += queue_s
        self._input_s += requests * input_s
        self._infer_s += requests * infer_s
        self._output_s += requests * output_s
        sums = self._batches.get(rows) or self._batches.setdefault(rows, [0, 0, 0, 0])
        sums[0] += 1
        sums[1] += input_s
        sums[2] += infer_s
        sums[3] += output_s

    def describe(self) -> dict[str, Any]:
        """An entry of Triton's `model_stats`, less the name and the version."""
        stages = zip(("queue", *_STAGES), (self._queue_s, self._input_s, self._infer_s, self._output_s), strict=True)
        return {
            "last_inference": int(self._last_inference * 1000),
            "inference_count": self._rows,
            "execution_count": sum(int(sums[0]) for sums in self._batches.values()),
            "inference_stats": {
                "success": _duration(self._successes, self._success_s),
                "fail": _duration(self._failures, self._failure_s),
                **{stage: _duration(self._computed, seconds) for stage, seconds in stages},
                "cache_hit": _duration(0, 0),
                "cache_miss": _duration(0, 0),
            },
            "response_stats": {},
            "batch_stats": [
                {"batch_size": rows}
                | {stage: _duration(count, seconds) for stage, seconds in zip(_STAGES, sums, strict=True)}
                for rows, (count, *sums) in sorted(self._batches.items())
            ],
            "memory_usage": [],
        }
