"""What only this server does, seen as a front end sees it: deadlines, slow clients, readiness and closing."""

import asyncio
import json
import os
import shutil
import signal
import textwrap

import numpy as np
import pytest

import pbbackend as pb
from pbbackend.serving._control import Control
from pbbackend.serving._errors import ErrorCode, RequestError
from pbbackend.serving._log_settings import LogSettings
from pbbackend.serving._messages import InferRequest, Tensor
from pbbackend.serving._models import ModelSet
from pbbackend.serving._signature import Signature
from pbbackend.serving._tensors import from_array, to_array
from pbbackend.serving.limits import Limits
from pbbackend.serving.scheduler.batching import make_batcher
from pbbackend.serving.scheduler.controls import Controls
from pbbackend.serving.triton.config import parse_config
from pbbackend.testing import Collector
from support import logs
from support.serving import WAIT_S, write_model
from support.serving_features import script_ensemble
from support.serving_scripts import CONFIG, DECOUPLED, SYNC, write_script

FLOOD = """
    for self.state["sent"] in range(10**9):
        if sender.is_cancelled():
            break
        send("x" * 100_000)
    sender.send(flags=FINAL)
"""


def request_of(code, shape=(1,), **parameters):
    return InferRequest([from_array("code", np.full(shape, textwrap.dedent(code), object))], parameters=parameters)


def read(result):
    return (
        result if result is None or isinstance(result, RequestError) else json.loads(to_array(result.outputs[0]).item())
    )


async def run(model, code, **parameters):
    return read(await model.infer_one(request_of(code, **parameters)))


class Replies(asyncio.Queue):
    def __init__(self, model, request):
        super().__init__()
        self.job = model.infer(request, lambda result, is_final: self.put_nowait((read(result), is_final)))

    async def all(self):
        found = [await self.get()]
        while not found[-1][1]:
            found.append(await self.get())
        return [result for result, _ in found]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def serve(folder, test, *, timeout_s=WAIT_S, max_queue=8, **control):
    """Runs `test(models)`, and returns the messages that were logged."""

    async def main():
        limits = Limits(max_body_bytes=1, max_queue=max_queue, max_connections=1, timeout_s=timeout_s)
        options = {"control": Control(**control), "limits": limits, "log_settings": LogSettings(), "hub": hub}
        models = ModelSet([folder / "models"], **options)
        try:
            await models.start()
            await test(models)
        finally:
            await models.close(timeout_s=WAIT_S)

    with pb.LogHub([sink := Collector()], export=False) as hub:
        asyncio.run(main())
    return sink.messages


def test_a_client_that_does_not_read_holds_the_model_back_also_through_an_ensemble(tmp_path):
    write_script(tmp_path / "models", "streaming", DECOUPLED)
    write_model(tmp_path / "models", "around", script_ensemble("streaming"))
    start = f"threading.Thread(target=exec, args=({textwrap.dedent(FLOOD)!r}, globals())).start()"

    async def sent(models):
        [count] = await Replies(models.find("streaming"), request_of("send(self.state.get('sent'), FINAL)")).all()
        return count or 0

    async def test(models):
        for name in "streaming", "around":
            replies = Replies(models.find(name), request_of(start))
            replies.job.pause()
            await until(lambda: replies.qsize() > 10)  # noqa: B023
            counts = [await sent(models) for _ in range(50)]
            assert counts[-1] < 15  # A megabyte ahead.
            replies.job.resume()
            await until(lambda: replies.qsize() > 30)  # noqa: B023
            replies.job.pause()
            replies.job.cancel()
            alive = "until(lambda: not any('exec' in each.name for each in threading.enumerate())); send(1, FINAL)"
            assert await Replies(models.find("streaming"), request_of(alive)).all() == [1]

    serve(tmp_path, test)


def test_a_stream_may_outlast_the_timeout_but_neither_side_may_stall(tmp_path):
    write_script(tmp_path / "models", "streaming", DECOUPLED)

    async def test(models):
        model = models.find("streaming")
        steady = "[(time.sleep(0.01), send(os.getpid())) for _ in range(150)]; sender.send(flags=FINAL)"
        *pids, end = await Replies(model, request_of(steady)).all()
        assert (len(pids), end) == (150, None)

        unread = Replies(model, request_of(FLOOD))
        unread.job.pause()
        assert "gave up on a client that read nothing" in str((await unread.all())[-1])

        pid, error = await Replies(model, request_of("send(os.getpid()); time.sleep(1000)")).all()
        assert (pid, error.code) == (pids[0], ErrorCode.DEADLINE_EXCEEDED)
        await until(lambda: model.health().restarts == 1)

    messages = serve(tmp_path, test, timeout_s=1)
    assert sum("execute() passed its deadline of 1 s" in message for message in messages) == 1


def test_readiness_malformed_inputs_the_queues_limit_and_closing(tmp_path):
    source = f"""{SYNC}
        def initialize(self, args):
            super().initialize(args)
            self.mark("calling")
            assert read(call("inner", "result = 1").exec()) == 1

        def is_ready(self):
            if (self.marks / "outage").exists():
                self.hold("is_ready")
            return True
    """
    write_script(tmp_path / "models", "m", "max_batch_size: 3 dynamic_batching {}", source)
    later = f"until(pathlib.Path({str(tmp_path / 'calling')!r}).exists)"  # It is still loading when it is first called.
    write_script(tmp_path / "models", "inner", source=f"{SYNC}\n    {later}")

    def one(code):
        return request_of(code, (1, 1))

    async def test(models):
        model = models.find("m")
        (tmp_path / "outage").touch()
        assert await models.unready() == ["model 'm' version 1 is not ready: its is_ready() does not return"]

        cut_short = InferRequest([Tensor("code", "BYTES", [1, 1], b"\1")])
        queued = [Replies(model, each) for each in (one("result = len(requests)"), cut_short, one("result = 3"))]
        with pytest.raises(RequestError, match="queue is full, with max_queue=3"):
            Replies(model, one("pass"))
        (tmp_path / "is_ready.released").touch()
        [first], [malformed], [last] = [await each.all() for each in queued]
        assert (first, last) == (2, 3)
        assert "input 'code' ends in the middle of element 0" in str(malformed)
        assert await models.unready() == []

        held = Replies(model, one("self.hold('last'); result = read(call('inner', 'result = 5').exec())"))
        closing = asyncio.create_task(models.close(timeout_s=WAIT_S))
        await asyncio.sleep(0)  # So that the closing has begun, even if the model is held already.
        await until((tmp_path / "last.held").exists)
        assert await models.unready() == ["the server is closing"]
        with pytest.raises(RequestError, match="the server is closing"):
            await run(models.find("inner"), "pass")
        (tmp_path / "last.released").touch()
        assert await held.all() == [5]
        await closing

    serve(tmp_path, test, max_queue=3)


def test_a_model_that_was_found_before_a_reload_still_answers_and_a_quick_edit_is_seen(tmp_path):
    folder = write_script(tmp_path / "models", "m", source=f"{SYNC}\n    EDITION = 1")

    async def test(models):
        old, file = models.find("m"), folder / "1" / "model.py"
        before = file.stat()
        file.write_text(file.read_text().replace("EDITION = 1", "EDITION = 2"))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        await models.load("m")
        await until(lambda: old.is_closed)
        assert await run(old, "result = EDITION") == 2

    serve(tmp_path, test, mode="explicit", load_models=["*"])


@pytest.mark.parametrize(("dropped", "kept"), [("1", "2"), ("2", "1")])
def test_a_sequence_keeps_its_own_versions_state_when_a_reload_drops_another(tmp_path, dropped, kept):
    config = "version_policy { all {} } sequence_batching { max_sequence_idle_microseconds: 1000000000 }"
    folder = write_script(tmp_path / "models", "m", config)
    shutil.copytree(folder / "1", folder / "2")

    async def test(models):
        await run(models.find("m", dropped), "pass", sequence_id=1, sequence_start=True)
        pid = await run(models.find("m", kept), "result = os.getpid()", sequence_id=1, sequence_start=True)
        shutil.rmtree(folder / dropped)
        await models.load("m")
        assert await run(models.find("m", kept), "result = os.getpid()", sequence_id=1, sequence_end=True) == pid
        with pytest.raises(RequestError, match="sequence 1 is not open"):
            await run(models.find("m", kept), "pass", sequence_id=1)

    serve(tmp_path, test, mode="explicit", load_models=["*"])


def test_a_sequence_gets_neither_a_fresh_state_nor_a_stale_one(tmp_path):
    folder = write_script(tmp_path / "models", "m", "sequence_batching { max_sequence_idle_microseconds: 1000000000 }")

    async def start(model):
        return await run(model, "result = os.getpid()", sequence_id=1, sequence_start=True)

    async def replace_the_stub_while_the_loop_is_blocked(model):
        os.kill(await start(model), signal.SIGKILL)
        logs.until(lambda: model.health().restarts == 1 and model.health().ready)
        for replies in [Replies(model, request_of("result = 1", sequence_id=1)) for _ in range(2)]:
            assert "its state is lost" in str(await replies.all())

    async def begin_again_after_a_reload(models, old):
        await start(old)
        (folder / "edited").touch()
        await models.load("m")
        new = models.find("m")
        await start(new)
        await run(new, "pass", sequence_id=1, sequence_end=True)
        with pytest.raises(RequestError, match="sequence 1 is not open"):
            await run(new, "pass", sequence_id=1)
        await until(lambda: old.is_closed)

    async def test(models):
        await replace_the_stub_while_the_loop_is_blocked(models.find("m"))
        await begin_again_after_a_reload(models, models.find("m"))

    serve(tmp_path, test, mode="explicit", load_models=["*"])


def test_without_auto_complete_a_model_needs_its_config_and_without_strictness_the_server_is_ready(tmp_path):
    complete = "config.add_input({'name': 'x', 'data_type': 'TYPE_INT32', 'dims': [1]}); return config"
    write_model(tmp_path / "models", "m", None, f"{SYNC}\n        def auto_complete_config(config): {complete}")

    async def test(models):
        [entry] = await models.index()
        assert "it has no input and no output" in entry["reason"]
        assert await models.unready() == []

    serve(tmp_path, test, auto_complete=False, exit_on_error=False, strict_readiness=False)
    with pytest.raises(pb.ConfigError, match="has no model 'typo' to load"):
        serve(tmp_path, None, mode="explicit", load_models=["typo"])


def test_a_warmup_that_fails_fails_the_load(tmp_path):
    sample = (
        'model_warmup { name: "w" batch_size: 1 inputs { key: "code" value { data_type: TYPE_STRING dims: 1 %s } } }'
    )
    folder = write_script(tmp_path / "models", "m", DECOUPLED + sample % 'input_data_file: "code"')
    (folder / "warmup").mkdir()
    code = (
        b"send(1); threading.Thread(target=sender.send, args=(pb_utils.InferenceResponse(error=E('cold')), 1)).start()"
    )
    (folder / "warmup" / "code").write_bytes(len(code).to_bytes(4, "little") + code)
    with pytest.raises(
        pb.ConfigError, match="model 'm' version 1 cannot be served: the warmup sample 'w' failed: cold"
    ):
        serve(tmp_path, None)


@pytest.mark.parametrize(
    ("control", "message"),
    [
        ('name: "code" control { int32_false_true: [0, 1] }', "needs a name that no other input has"),
        ('name: "a" control { int32_false_true: [0] }', "needs two values"),
        ('name: "a" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32 }', "needs only a data_type"),
        (
            'name: "a" control { fp32_false_true: [0, 1] } }, { name: "b" control { fp32_false_true: [0, 1] }',
            "than one",
        ),
    ],
)
def test_an_invalid_control_input_is_named(control, message):
    config = parse_config(f"{CONFIG} sequence_batching {{ control_input [{{ {control} }}] }}", name="m")
    with pytest.raises(pb.ConfigError, match=message):
        Controls(config["sequence_batching"]["control_input"], Signature(config))


def test_a_preferred_size_must_fit_a_batch():
    config = parse_config(f"{CONFIG} max_batch_size: 4 dynamic_batching {{ preferred_batch_size: 5 }}", name="m")
    with pytest.raises(pb.ConfigError, match="preferred_batch_size has 5"):
        make_batcher(config["dynamic_batching"], Signature(config))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "poll"}, "'poll' is not supported"),
        ({"load_models": ["m"]}, "only in the model control mode 'explicit'"),
        ({"config_name": "../other"}, "not a path"),
    ],
)
def test_a_wrong_way_to_control_models_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Control(**options)
