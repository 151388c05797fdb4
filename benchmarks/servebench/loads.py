"""The loads: wrk over HTTP, and Triton's own client over gRPC. Each checks what it was answered."""

import json
import queue
import subprocess
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import tritonclient.grpc as triton  # type: ignore[import-untyped]
from numpy.typing import NDArray

from common import BenchmarkError, percentile
from servebench import models
from servebench.servers import Server

_WAIT_S = 60
# wrk gives the script its arguments: the file with the body, and then names and values of headers.
_SCRIPT = """
function init(args)
  wrk.method, wrk.body = "POST", io.open(args[1], "rb"):read("*a")
  for index = 2, #args, 2 do wrk.headers[args[index]] = args[index + 1] end
end
function done(summary, latency)
  local errors = summary.errors
  print(summary.requests, summary.duration, latency:percentile(99), errors.status,
        errors.connect + errors.read + errors.write + errors.timeout)
end
"""


@dataclass(frozen=True)
class Figures:
    per_second: float
    p99_ms: float


@dataclass(frozen=True)
class WrkCounts:
    figures: Figures
    answered: int
    failed: int  # Answered with an error.
    lost: int  # Not answered: a socket failed or timed out.


@dataclass(frozen=True)
class Load:
    title: str
    model: str
    shape: tuple[int, ...]
    at_once: int

    def input(self) -> NDArray[np.float32]:
        return np.random.default_rng(1).standard_normal(self.shape, np.float32)

    def run(self, server: Server, seconds: int) -> Figures:
        raise NotImplementedError


@dataclass(frozen=True)
class HttpLoad(Load):
    is_binary: bool = False

    def run(self, server: Server, seconds: int) -> Figures:
        """wrk would be slowed by reading the responses. So it checks their statuses, and one is compared each side."""
        self.check(server)
        before = server.successes(self.model)
        counts = self.finish(self.start(server, seconds))
        self.check(server)
        if counts.failed or counts.lost or server.successes(self.model) - before < counts.answered:
            raise BenchmarkError(f"{server.name} did not answer every request of {self.title!r}: {counts}")
        return counts.figures

    def _request(self) -> tuple[bytes, dict[str, str]]:
        x = self.input()
        entry = {"name": "x", "datatype": "FP32", "shape": self.shape}
        if not self.is_binary:
            body = json.dumps({"inputs": [entry | {"data": x.ravel().tolist()}]})
            return body.encode(), {"Content-Type": "application/json"}
        entry["parameters"] = {"binary_data_size": x.nbytes}  # type: ignore[assignment]
        head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
        return head + x.tobytes(), {"Inference-Header-Content-Length": str(len(head))}

    def check(self, server: Server) -> None:
        head, binary = server.ask(f"/v2/models/{self.model}/infer", *self._request())
        y = np.frombuffer(binary, np.float32) if self.is_binary else np.array(head["outputs"][0]["data"])
        expected = models.expected_output(self.model, self.input()).ravel()
        if y.shape != expected.shape or not np.allclose(y, expected, rtol=0, atol=1e-4):
            raise BenchmarkError(f"{server.name} gave a wrong output for {self.title!r}")

    def start(self, server: Server, seconds: int) -> subprocess.Popen[str]:
        body, headers = self._request()
        script, file = server.log.with_name("post.lua"), server.log.with_name("body")
        script.write_text(_SCRIPT)
        file.write_bytes(body)
        url = f"http://127.0.0.1:{server.port}/v2/models/{self.model}/infer"
        options = ["-t1", f"-c{self.at_once}", f"-d{seconds}", f"--timeout={_WAIT_S}", f"-s{script}"]
        arguments = [str(file), *(word for header in headers.items() for word in header)]
        return subprocess.Popen(["wrk", *options, url, "--", *arguments], stdout=subprocess.PIPE, text=True)

    def finish(self, wrk: subprocess.Popen[str]) -> WrkCounts:
        output, _ = wrk.communicate()
        if wrk.returncode:
            raise BenchmarkError(f"wrk failed: {output}")
        answered, duration_us, p99_us, failed, lost = map(int, output.splitlines()[-1].split())
        return WrkCounts(Figures((answered - failed) / duration_us * 1e6, p99_us / 1e3), answered, failed, lost)


@dataclass(frozen=True)
class GrpcLoad(Load):
    is_stream: bool = False

    def run(self, server: Server, seconds: int) -> Figures:
        """Keeps `at_once` requests open. The rate counts responses, and the p99 is of the time to a request's last."""
        x = self.input()
        inputs = [triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)]
        arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        sent_at, taken_s, responses = deque[float](), list[float](), 0
        is_decoupled = self.model == "tokens"

        def receive(result: Any, error: Any) -> None:
            arrived.put(error or result)

        def send() -> None:
            sent_at.append(time.perf_counter())
            if self.is_stream:
                client.async_stream_infer(self.model, inputs, enable_empty_final_response=is_decoupled)
            elif self.at_once > 1:
                client.async_infer(self.model, inputs, receive)
            else:
                arrived.put(client.infer(self.model, inputs))

        with triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
            client.is_server_ready()
            if self.is_stream:
                client.start_stream(receive)
            began_at = time.perf_counter()
            for _ in range(self.at_once):
                send()
            while sent_at:
                if isinstance(result := arrived.get(timeout=_WAIT_S), Exception):
                    raise BenchmarkError(f"{server.name} failed a request of {self.title!r}: {result}")
                outputs = result.get_response().raw_output_contents
                if outputs and outputs[0] != x.tobytes():
                    raise BenchmarkError(f"{server.name} gave a wrong output for {self.title!r}")
                responses += len(outputs)
                if not (is_decoupled and outputs):
                    taken_s.append((now := time.perf_counter()) - sent_at.popleft())
                    if now - began_at < seconds:
                        send()
        if responses != len(taken_s) * (models.TOKENS if is_decoupled else 1):
            raise BenchmarkError(f"{server.name} gave {responses} responses to {len(taken_s)} of {self.title!r}")
        return Figures(responses / (now - began_at), percentile(taken_s, 99) * 1e3)
