"""Clients that leave, stall, flood or misspeak: on our own socket, through an ASGI host, and over gRPC."""

import contextlib
import gzip
import http.client
import json
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import pbbackend as pb
from pbbackend.serving import ModelServer
from pbbackend.serving._errors import RequestError
from pbbackend.serving.frontends.http._bodies import read_request
from pbbackend.testing import Collector
from support.logs import until
from support.serving import WAIT_S, Address, Answer, in_this_process
from support.serving_wire import failure, grpc_channel, letters, mirror, stub_of, write_wire_models

ANY_PORT = ("127.0.0.1", 0)
MAX_BODY_BYTES, MAX_CONNECTIONS, PLACES = 1 << 20, 12, 3
GENERATE = "/v2/models/mirror/generate"
INFER = "/inference.GRPCInferenceService/ModelInfer"
LARGE = json.dumps({"s": "a", "padding": "x" * 100_000}).encode()


class Served:
    def __init__(self, server, mounted, repository, sink, hub):
        self.server, self.repository, self.sink, self.hub = server, repository, sink, hub
        self.own, self.mounted = Address(server.ports["http"]), mounted

    def file(self, name, model="mirror"):
        return self.repository / model / name

    def metric(self, name, model="mirror", labels=""):
        start = f'pbbackend_{name}{{model="{model}",{labels}version="1"}} '
        lines = self.mounted.ask("/metrics").body.decode().splitlines()
        return sum(float(line.removeprefix(start)) for line in lines if line.startswith(start))

    def complaints(self):
        self.hub.flush()
        return [record.message for record in self.sink.records if record.level >= 30]


@contextlib.contextmanager
def serve(folder, **options):
    sink, repository = Collector(), write_wire_models(folder / "models")
    with pb.LogHub([sink], export=False) as hub:
        server = ModelServer(repository, hub=hub, http=ANY_PORT, grpc=ANY_PORT, **options)
        with in_this_process(server) as mounted:
            yield Served(server, mounted, repository, sink, hub)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    limits = {"max_queue": PLACES - 1, "max_body_bytes": MAX_BODY_BYTES, "max_connections": MAX_CONNECTIONS}
    shown = {"shown_log_file": "a.log", "shown_log_format": "ISO8601"}
    with serve(tmp_path_factory.mktemp("limits"), metrics=ANY_PORT, **limits, **shown) as served:
        yield served


@pytest.fixture(params=["own", "mounted"])
def way(request):
    return request.param


@pytest.fixture
def stub(served):
    with grpc_channel(served.server.ports["grpc"]) as channel:
        yield stub_of(channel)


def post(path, body, more=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: x\r\n{more}Content-Length: {len(body)}\r\n\r\n".encode() + body


def send(address, data=b""):
    connection = socket.create_connection(("127.0.0.1", address.port), WAIT_S)
    connection.sendall(data)
    return connection


def read(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Answer(response.status, response.read())


@contextlib.contextmanager
def uploading(address, body=LARGE):
    """A request that the server has admitted, and of whose body it has nothing."""
    with send(address, post(GENERATE, body, "Expect: 100-continue\r\n").removesuffix(body)) as connection:
        assert connection.recv(25, socket.MSG_WAITALL) == b"HTTP/1.1 100 Continue\r\n\r\n"
        yield connection


def test_a_disconnect_withdraws_a_waiting_request_and_cancels_a_running_one(served, way):
    address, left_before = getattr(served, way), served.metric("requests_total", labels='status="499",')
    with send(address, post(GENERATE, {"hold": f"{way}-runs"})):
        until(served.file(f"{way}-runs.held").exists)
        with send(address, post("/v2/models/mirror/infer", {"parameters": {"hold": f"{way}-waits"}})):
            until(lambda: served.metric("requests_queued") == 1)
        until(lambda: served.metric("requests_queued") == 0)
    until(served.file(f"{way}-runs.cancelled").exists)
    assert address.ask(GENERATE, {"s": "next"}).json["s"] == "next"
    assert not served.file(f"{way}-waits.held").exists()
    assert served.metric("requests_total", labels='status="499",') == left_before + 2


def test_a_cancelled_grpc_call_or_stream_does_the_same(served, stub):
    running = stub.ModelStreamInfer(iter([mirror(hold="grpc-runs")]))
    until(served.file("grpc-runs.held").exists)
    waiting = stub.ModelInfer.future(mirror(hold="grpc-waits"))
    until(lambda: served.metric("requests_queued") == 1)
    waiting.cancel()
    until(lambda: served.metric("requests_queued") == 0)
    running.cancel()
    until(served.file("grpc-runs.cancelled").exists)
    assert stub.ModelInfer(mirror("next")).id == "next"
    assert not served.file("grpc-waits.held").exists()


def test_an_endless_stream_ends_when_its_client_leaves(served, way):
    with send(getattr(served, way), post("/v2/models/letters/generate_stream", {"text": f"*{way}"})) as connection:
        assert connection.recv(15) == b"HTTP/1.1 200 OK"
    until(served.file(f"{way}.cancelled", "letters").exists)


def test_large_uploads_take_the_models_places_and_small_requests_pass_them(served, way):
    address = getattr(served, way)
    with contextlib.ExitStack() as stack:
        first, *_ = [stack.enter_context(uploading(address)) for _ in range(PLACES)]
        chunked = post(GENERATE, b"").replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
        for request in (
            post(GENERATE, LARGE),
            post(GENERATE, gzip.compress(LARGE), "Content-Encoding: gzip\r\n"),
            b"%s%x\r\n%s\r\n" % (chunked, len(LARGE), LARGE),
        ):
            with send(address, request) as connection:
                answer = read(connection)
            assert (answer.status, f"{PLACES} large requests" in answer.error) == (503, True)
        assert address.ask(GENERATE, {"s": "small"}).status == 200
        first.sendall(LARGE)
        assert read(first).json["s"] == "a"
        until(lambda: address.ask(GENERATE, iter([LARGE[:70_000], LARGE[70_000:]])).status == 200)
    until(lambda: address.ask(GENERATE, LARGE).status == 200)


def test_grpc_calls_and_streams_take_places_and_health_checks_need_none(served):
    ended = threading.Event()

    def silence():
        ended.wait()
        yield from ()

    with grpc_channel(served.server.ports["grpc"]) as channel, contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        stub = stub_of(channel)
        calls = [channel.stream_unary(INFER).future(silence()) for _ in range(2 * PLACES + 1)]
        streams = [stub.ModelStreamInfer(silence()) for _ in range(2 * PLACES + 1)]
        for kind in calls, streams:
            [refused] = until(lambda kind=kind: [each for each in kind if each.done()])
            assert (refused.code().name, f"{2 * PLACES} gRPC" in refused.details()) == ("UNAVAILABLE", True)
        assert channel.unary_unary("/inference.GRPCInferenceService/ServerReady")(b"") == b"\x08\x01"
        ended.set()
        assert sorted(each.code().name for each in calls) == [*["INVALID_ARGUMENT"] * 2 * PLACES, "UNAVAILABLE"]
        assert sorted(each.code().name for each in streams) == [*["OK"] * 2 * PLACES, "UNAVAILABLE"]
        assert stub.ModelInfer(mirror("next")).id == "next"


def test_the_limit_on_a_body_applies_after_decompression(served, stub):
    bomb = gzip.compress(bytes(MAX_BODY_BYTES + 1))
    assert served.own.ask(GENERATE, bomb, {"Content-Encoding": "gzip"}).status == 413
    for damaged in gzip.compress(LARGE)[:-9], gzip.compress(b"{}") + b"x":
        assert "cut short, or has data after" in served.own.ask(GENERATE, damaged, {"Content-Encoding": "gzip"}).error
    for compression in grpc.Compression.NoCompression, grpc.Compression.Gzip:
        assert failure(stub.ModelInfer, mirror(size=MAX_BODY_BYTES), compression=compression)[0] == "RESOURCE_EXHAUSTED"


ENTRY = b'{"inputs": [{"name": "x", "datatype": %s, "shape": [%s], "data": [%s]}]}'
MANY = 300_000


@pytest.mark.parametrize(
    "body",
    [
        ENTRY % (b'"INT32"', b"1", b"[]," * MANY + b"NaN"),
        ENTRY % (b'"INT32"', b"1", b"{}," * MANY + b"1"),
        ENTRY % (b'"INT32"', b"300," * MANY + b"1", b"1"),
        b'{"parameters": {"a": [%s[]]}}' % (b"[]," * MANY),
        b'{"parameters": {%s"a": 1}}' % b"".join(b'"%x":0,' % number for number in range(MANY // 3)),
        b'{"outputs": [%s{}]}' % (b'{"name":""},' * (MANY // 3)),
        b'{"inputs": [%s{}]}' % (b"{}," * 2 * MANY),
    ],
    ids=["lists", "objects", "shape", "parameter", "parameters", "outputs", "inputs"],
)
def test_json_that_spells_many_objects_is_refused_within_a_few_times_its_size(body):
    tracemalloc.start()
    try:
        with pytest.raises(RequestError):
            read_request(memoryview(body), len(body))
        assert tracemalloc.get_traced_memory()[1] < 5 * len(body)
    finally:
        tracemalloc.stop()


def test_idle_connections_make_way_and_are_reported_once(served):
    with contextlib.ExitStack() as stack:
        busy = stack.enter_context(send(served.own, post(GENERATE, {"hold": "busy"})))
        until(served.file("busy.held").exists)
        idle = [stack.enter_context(send(served.own)) for _ in range(3 * MAX_CONNECTIONS)]
        assert served.own.ask("/v2/health/ready").status == 200
        assert [each.recv(1) for each in idle[: 2 * MAX_CONNECTIONS]] == [b""] * 2 * MAX_CONNECTIONS
        served.file("busy.released").touch()
        assert read(busy).status == 200
    [warning] = served.complaints()
    assert f"the limit of {MAX_CONNECTIONS} HTTP connections" in warning


def test_grpc_refuses_connections_past_the_limit(served):
    with contextlib.ExitStack() as stack:
        channels = [stack.enter_context(grpc_channel(served.server.ports["grpc"])) for _ in range(MAX_CONNECTIONS + 3)]
        codes = [each.unary_unary("/grpc.health.v1.Health/Check").future(b"").code().name for each in channels]
    assert 0 < codes.count("OK") <= MAX_CONNECTIONS
    with grpc_channel(served.server.ports["grpc"]) as channel:
        grpc.channel_ready_future(channel).result(WAIT_S)


def test_pipelined_requests_are_answered_in_order_however_they_are_cut(served):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    requests = [post(GENERATE, {"s": "1"}), post(GENERATE, {"s": "2"}, offer), post("/absent", {})]
    requests += [post(GENERATE, LARGE), post(f"http://x{GENERATE}?q", {"s": "5"}), b"HEAD /v2 HTTP/1.0\r\n\r\n"]
    data = b"".join(requests)
    for step in len(data), 997:
        with send(served.own) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for start in range(0, len(data), step):
                connection.sendall(data[start : start + step])
            answers = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
        assert [answer[:3] for answer in answers] == [b"200", b"200", b"404", b"200", b"200", b"200"]
        assert [answer[-3:] for answer in answers] == [b'1"}', b'2"}', b'd"}', b'a"}', b'5"}', b"\n\r\n"]


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"\x16\x03\x01 a TLS greeting", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (post(GENERATE, b"{}", "Content-Length: 3\r\n"), 400),
        (post(GENERATE, b"{}", "Transfer-Encoding: chunked\r\n"), 400),
        (b"GET /v2 HTTP/1.1\r\nA: " + b"a" * 200_000, 431),
        (post("/v2/logging", LARGE), 413),
        (post("/v2/models/absent/infer", LARGE), 404),
    ],
    ids=["tls", "http2", "two lengths", "length and chunks", "headers", "not inference", "no model"],
)
def test_a_request_that_cannot_be_read_is_refused_without_a_log_record(served, request_, status):
    before = served.complaints()
    with send(served.own, request_) as connection:
        assert (read(connection).status, connection.recv(1)) == (status, b"")
    assert served.complaints() == before


def get_of_size(size, padding=b"A: " + b"a" * 25 + b"\r\n"):
    start = b"GET /v2 HTTP/1.1\r\n" + padding * (size // len(padding) - 2) + b"B: "
    return start.ljust(size - 4, b"b") + b"\r\n\r\n"


@pytest.mark.parametrize(
    ("requests", "statuses"),
    [
        ([get_of_size(65_536)], [200, 200]),
        ([get_of_size(65_537)], [431]),
        ([get_of_size(100_000)], [431]),
        ([get_of_size(100), get_of_size(66_000)], [200, 431]),
        ([post(GENERATE, {"s": "a" * 60_000}), get_of_size(65_536), get_of_size(65_536)], [200] * 4),
        ([get_of_size(1000)] * 200, [200] * 201),
    ],
    ids=["at the limit", "one over", "far over", "over after another", "at it after a body", "many small"],
)
def test_the_limit_on_headers_is_for_each_request(served, requests, statuses):
    with send(served.own, b"".join(requests) + b"HEAD /v2 HTTP/1.0\r\n\r\n") as connection:
        answers = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [int(answer[:3]) for answer in answers] == statuses


def test_the_logs_file_and_format_are_shown_and_can_be_posted_back_but_not_changed(served):
    settings = served.own.ask("/v2/logging").json
    assert (settings["log_file"], settings["log_format"]) == ("a.log", "ISO8601")
    assert served.own.ask("/v2/logging", settings).json == settings
    for change in {"log_file": ""}, {"log_format": "default"}:
        assert "cannot be changed" in served.own.ask("/v2/logging", change).error


def test_what_is_not_a_message_or_does_not_fit_is_refused_over_grpc(served):
    with grpc_channel(served.server.ports["grpc"]) as channel:
        assert failure(channel.unary_unary(INFER), b"\xff\xff")[0] == "INVALID_ARGUMENT"
        request = mirror()
        request.inputs[0].contents.bytes_contents.extend([b""] * 260_000)
        assert "more than the limit of 250,000 fields" in failure(stub_of(channel).ModelInfer, request)[1]
        assert "not a valid" in failure(channel.unary_unary(INFER), b"\xff" * 600_000)[1]
        request = mirror()
        del request.raw_input_contents[:]
        request.inputs[0].contents.uint_contents.append(300)
        assert (
            failure(stub_of(channel).ModelInfer, request)[1]
            == "input 'u' holds 300, which is outside the range of UINT8"
        )
        request = mirror()
        request.outputs.add(name="s").parameters["classification"].int64_param = 1
        assert (
            failure(stub_of(channel).ModelInfer, request)[1] == "output 's' is BYTES, but classification needs numbers"
        )


def test_loading_is_off_and_the_metrics_port_has_only_metrics(served):
    answer = served.own.ask("/v2/repository/models/mirror/unload", {})
    assert (answer.status, "--model-control-mode=explicit" in answer.error) == (503, True)
    metrics = Address(served.server.ports["metrics"])
    assert (metrics.ask("/metrics").status, metrics.ask(GENERATE, {}).status) == (200, 404)


def test_clients_that_stall_lose_their_requests(tmp_path):
    with serve(tmp_path, timeout_s=1) as served, grpc_channel(served.server.ports["grpc"]) as channel:
        stub, ended = stub_of(channel), threading.Event()
        with uploading(served.own) as own, uploading(served.mounted) as mounted:
            unsent = channel.stream_unary(INFER).future(iter(lambda: ended.wait() and None, None))
            with send(served.own, post("/v2/models/letters/generate_stream", {"text": "*http"})):
                until(served.file("http.cancelled", "letters").exists)
            assert (read(own).status, read(mounted).status, unsent.code().name) == (408, 408, "DEADLINE_EXCEEDED")
        ended.set()
        assert [each.error_message for each in stub.ModelStreamInfer(iter([letters("A")]))] == [""]


def test_closing_finishes_what_has_arrived_and_refuses_what_has_not(tmp_path):
    ended = threading.Event()

    def requests():
        yield mirror("read")
        ended.wait()

    with serve(tmp_path) as served, contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(ended.set)
        stub = stub_of(stack.enter_context(grpc_channel(served.server.ports["grpc"])))
        held = stack.enter_context(send(served.own, post(GENERATE, {"hold": "last"})))
        until(served.file("last.held").exists)
        call, stream = stub.ModelInfer.future(mirror("unary")), stub.ModelStreamInfer(requests())
        mounted = threads.submit(served.mounted.ask, GENERATE, {"s": "mounted"})
        until(lambda: served.metric("requests_queued") == 3)
        unsent = [stack.enter_context(uploading(address)) for address in (served.own, served.mounted)]
        closing = threads.submit(served.server.close)
        assert [read(each).status for each in unsent] == [503, 503]
        served.file("last.released").touch()
        assert (read(held).status, call.result().id, mounted.result().json["s"]) == (200, "unary", "mounted")
        assert (next(stream).infer_response.id, stream.code().name) == ("read", "UNAVAILABLE")
        closing.result()
        assert (served.complaints(), served.server.ports) == ([], {})
