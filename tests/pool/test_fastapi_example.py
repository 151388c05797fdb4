import contextlib
import http.client
import json
import os
import re
import signal
import sys

from support import manual
from support.logs import WAIT_S


def test_example_streams_tokens_and_a_death_or_a_hang_up_ends_only_that_stream(box):
    folder = manual.ROOT / "examples/serving/fastapi_tokens"
    for name in "app.py", "writer.py":
        (box / name).write_bytes((folder / name).read_bytes())
    server = box.command(sys.executable, "-m", "uvicorn", "app:app", "--host", "127.0.0.1", "--port", 0)

    def logged(pattern):
        return next(found for line in server.stderr if (found := re.search(pattern, line)))

    port = int(logged(r"running on http://127\.0\.0\.1:(\d+)")[1])

    @contextlib.contextmanager
    def events(tokens):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=WAIT_S)) as connection:
            connection.request("GET", f"/generate?prompt=the&tokens={tokens}")
            yield (line.decode().strip() for line in connection.getresponse() if line.strip())

    def token(line):
        return json.loads(line.removeprefix("data: "))

    with events(100_000) as doomed, events(99_999) as other:
        pids = [token(next(stream))["pid"] for stream in (doomed, other)]
        os.kill(pids[0], signal.SIGKILL)
        assert list(doomed)[-2:] == ["event: error", "data: StubDied"]
        with events(5) as short:
            *lines, done, _ = short
        assert (len(lines), done) == (5, "event: done")
        assert token(lines[0])["text"] in ("host", "pool")
        assert {token(next(other))["pid"] for _ in range(20)} == {pids[1]}
    assert int(logged(r"made (\d+) of 99999 tokens")[1]) < 99_999
    server.send_signal(signal.SIGINT)
    assert server.wait(WAIT_S) == 0
