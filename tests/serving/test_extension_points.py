"""A second front end and a second scheduler, each built only on what the first ones use."""

import asyncio

import numpy as np
import pytest

from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._messages import InferRequest, Tensor
from pbbackend.serving._models import ModelSet
from pbbackend.serving._repository import find_models
from pbbackend.serving._tensors import from_array, to_array
from pbbackend.serving.limits import Limits
from support.serving import WAIT_S, write_model

CONFIG = """
    input { name: "x" data_type: TYPE_STRING dims: 1 }
    output { name: "y" data_type: TYPE_STRING dims: 1 }
"""
# Answers with its input and the size of the batch that it came in.
MODEL = """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.answer(request.inputs()[0].as_numpy()[0].decode(), len(requests)) for request in requests]

        def answer(self, word, count):
            if word == "busy":
                return pb_utils.InferenceResponse(error=pb_utils.TritonError("later", pb_utils.TritonError.UNAVAILABLE))
            return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.array([f"{word} of {count}"], object))])
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    repository = write_model(tmp_path_factory.mktemp("joints"), "m", CONFIG, MODEL).parent
    limits = Limits(max_body_bytes=1, max_queue=8, timeout_s=WAIT_S)
    models = ModelSet(find_models(repository), limits=limits, log_settings=LogSettings(), hub=None)
    models.launch()
    try:
        models.wait_until_ready()
        yield models
    finally:
        models.close(timeout_s=WAIT_S)


def request_of(*words):
    return InferRequest(inputs=[from_array("x", np.array(words, object))])


async def texts(responses):
    return [to_array(response.outputs[0])[0].decode() async for response in responses]


async def line_front_end(models, line):
    """A line is a model's name and then its input. The answer is the output, or an error's code and message."""
    name, *words = line.split()
    try:
        return "\n".join(await texts(models.find(name).infer(request_of(*words))))
    except RequestError as error:
        return f"{error.code.name}: {error}"


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("m hello", "hello of 1"),
        ("m two words", "INVALID_ARG: input 'x' has shape [2], but the model takes [1]"),
        ("m busy", "UNAVAILABLE: later"),
        ("absent hello", "NOT_FOUND: there is no model 'absent'"),
    ],
)
def test_another_front_end_gets_checked_requests_and_error_codes(models, line, answer):
    assert asyncio.run(line_front_end(models, line)) == answer


class FixedBatches:
    """Waits until it has `size` requests, and runs them as one batch."""

    def __init__(self, instances, size):
        self.instances, self.size, self.waiting = instances, size, {}

    async def submit(self, request):
        future = asyncio.get_running_loop().create_future()
        self.waiting[future] = request
        if len(self.waiting) == self.size:
            batch, self.waiting = self.waiting, {}
            for each, result in zip(batch, await self.instances.execute(list(batch.values())), strict=True):
                each.set_exception(result) if isinstance(result, RequestError) else each.set_result(result)
        yield await future


def test_another_scheduler_runs_a_batch_in_which_each_request_has_its_own_result(models, monkeypatch):
    model = models.find("m")
    monkeypatch.setattr(model, "scheduler", FixedBatches(model.instances, 4))
    cut_short = InferRequest(inputs=[Tensor("x", "BYTES", [1], memoryview(b"\1"))])

    async def send_all():
        requests = request_of("a"), cut_short, request_of("busy"), request_of("b")
        return await asyncio.gather(*(texts(model.infer(request)) for request in requests), return_exceptions=True)

    first, malformed, refused, last = asyncio.run(send_all())
    assert (first, last) == (["a of 3"], ["b of 3"])
    assert (malformed.code, refused.code) == (ErrorCode.INVALID_ARG, ErrorCode.UNAVAILABLE)
    assert "input 'x' ends in the middle of element 0" in str(malformed)
