"""How a response leaves a stub: checked against the config, and then returned by `execute` or sent at any time."""

import queue
import threading
from collections.abc import Collection
from typing import Any

import pbbackend as pb
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._messages import FILLER_ID, pack_result
from pbbackend.serving._signature import Signature
from pbbackend.serving.triton._responses import InferenceResponse
from pbbackend.serving.triton._tensor import TritonModelException

COMPLETE_FINAL = 1
_WINDOW_BYTES = 64 << 10  # After sending so much, a sender asks the server whether its client keeps up.
_RESPONSE_BYTES = 1 << 10  # What a response counts as, beside its tensors.

log = pb.get_logger("pbbackend.serving")


class Outbox:
    """A stub has one. Jobs with negative ids are warmup, whose results stay in `warmup_results`."""

    def __init__(self, model_name: str, signature: Signature, *, is_decoupled: bool) -> None:
        self.title = f"model {model_name!r}"
        self.is_decoupled = is_decoupled
        self.cancelled: set[int] = set()
        self.lock = threading.RLock()
        self.dropped: queue.SimpleQueue[int] = queue.SimpleQueue()  # The one kind of queue that `__del__` may use.
        self.warmup_results: queue.SimpleQueue[tuple[list[Any] | None, bool]] = queue.SimpleQueue()
        self._specs = signature.outputs
        self._log = log.bind(model=model_name)
        threading.Thread(target=self._fail_dropped, name="pbbackend-dropped", daemon=True).start()

    def pack(self, response: InferenceResponse, names: Collection[str]) -> list[Any] | None:
        """A packed result. As in Triton, it has only those of the outputs asked for that the model gave."""
        if (failure := response._error) is not None:
            return pack_result(RequestError(failure.message(), ErrorCode(failure.code())))
        arrays, outputs = {}, []
        for tensor in response._tensors:
            arrays[tensor._name] = tensor._array
        for name in names:
            if name in arrays:
                try:
                    outputs.append(self._specs[name].pack_output(arrays[name]))
                except ValueError as error:
                    return self.failure(f"output {name!r} of {self.title} {error}")
        return [None, [outputs, response._parameters]]

    def failure(self, message: str) -> list[Any] | None:
        """Logs a fault of the model's, and returns it as a packed result."""
        self._log.error("%s", message)
        return pack_result(RequestError(message, ErrorCode.INTERNAL))

    def send(self, job_id: int, packed: list[Any] | None, is_final: bool) -> None:
        if job_id < 0:
            self.warmup_results.put((packed, is_final))
        elif job_id != FILLER_ID:
            pb.parent.tell("respond", job_id, packed, is_final)

    def _fail_dropped(self) -> None:
        """A request whose sender is gone can never be answered, so its client must not be left to wait."""
        how = "send TRITONSERVER_RESPONSE_COMPLETE_FINAL" if self.is_decoupled else "give one InferenceResponse"
        message = f"{self.title} dropped a request that it had not finished: it must {how} for each request"
        while True:
            job_id = self.dropped.get()
            is_awaited = job_id != FILLER_ID and job_id not in self.cancelled
            self.send(job_id, self.failure(message) if is_awaited else None, True)


class InferenceResponseSender:
    """Any thread may use it, also after `execute` has returned."""

    __slots__ = ("__weakref__", "_has_responded", "_is_closed", "_job_id", "_outbox", "_output_names", "_sent_bytes")

    def __init__(self, outbox: Outbox, job_id: int, output_names: Collection[str]) -> None:
        self._outbox, self._job_id, self._output_names = outbox, job_id, output_names
        self._is_closed = self._has_responded = False
        self._sent_bytes = 0

    def is_cancelled(self) -> bool:
        return self._job_id in self._outbox.cancelled

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Copies the response. It blocks while the client is far behind."""
        if flags not in (0, COMPLETE_FINAL):
            raise TritonModelException(f"flags is {flags!r}, but must be 0 or TRITONSERVER_RESPONSE_COMPLETE_FINAL")
        if not isinstance(response, InferenceResponse) and (response is not None or not flags):
            raise TritonModelException(f"send() needs an InferenceResponse or the final flag, not {response!r}")
        outbox = self._outbox
        packed = None if response is None else self._pack(response)
        with outbox.lock:
            if self._is_closed:
                raise TritonModelException("the response sender has been closed: its final response was sent")
            if not outbox.is_decoupled and self._has_responded == (response is not None):
                raise TritonModelException("a model that is not decoupled must send exactly one response")
            if outbox.is_decoupled or response is not None:
                outbox.send(self._job_id, packed, bool(flags) or not outbox.is_decoupled)
            self._is_closed, self._has_responded = bool(flags), True
        if not flags and response is not None and self._job_id > 0:
            self._sent_bytes += _RESPONSE_BYTES + _size_of(packed)
            if self._sent_bytes >= _WINDOW_BYTES:
                sent_bytes, self._sent_bytes = self._sent_bytes, 0
                pb.parent.call("wait_for_room", self._job_id, sent_bytes)

    def _pack(self, response: InferenceResponse) -> list[Any] | None:
        return self._outbox.pack(response, () if self._job_id == FILLER_ID else self._output_names)

    def _fail(self, packed: list[Any] | None) -> None:
        """Ends the request with this error, after what has been sent, unless it has ended."""
        with self._outbox.lock:
            if not self._is_closed:
                self._is_closed = True
                self._outbox.send(self._job_id, packed, True)

    def __del__(self) -> None:
        if not self._is_closed and (self._outbox.is_decoupled or not self._has_responded):
            self._outbox.dropped.put(self._job_id)


def _size_of(packed: list[Any] | None) -> int:
    """The bytes of a packed result's tensors."""
    return 0 if packed is None or packed[0] is not None else sum(len(data) for *_, data in packed[1][0])
