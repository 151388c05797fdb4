"""One log under real gunicorn, uvicorn and Django, with `pb.install()` and the servers' own loggers."""

import json
import os
import re
import shutil
import signal
import socket
import sys
from collections import Counter
from pathlib import Path

import pytest

from support import manual
from support.logs import records, until
from support.serving import EXAMPLES, Address

HANDLER = {
    "class": "pbbackend.Handler",
    "install": True,
    "hub": {"sinks": [{"class": "pbbackend.JsonSink", "path": "app.jsonl"}]},
}
ASGI = """
    async def app(scope, receive, send):
        logging.getLogger("app").info("asked %s", scope["path"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})
"""


@pytest.fixture
def box(box):
    box.isolate(shm_bytes=64 << 20)
    return box


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def so_far(box, pattern):
    """The matches in the messages that are written by now."""
    text = (box / "app.jsonl").read_text() if (box / "app.jsonl").exists() else ""
    found = (re.search(pattern, json.loads(line)["message"]) for line in text.split("\n")[:-1])
    return [match for match in found if match]


def tally(box, pattern):
    """How often each logger has each match."""
    found = ((record["logger"], re.search(pattern, record["message"])) for record in records(box / "app.jsonl"))
    return Counter((logger, match[0]) for logger, match in found if match)


def test_gunicorn_its_uvicorn_workers_and_their_stubs_log_once_across_a_reload_and_an_upgrade(box):
    shutil.copytree(EXAMPLES / "gunicorn_uvicorn", box.folder, dirs_exist_ok=True)
    assert manual.find("embedding: logconfig_dict").text in (box / "gunicorn.conf.py").read_text()
    argv = Path(sys.executable).with_name("gunicorn"), "--bind", "127.0.0.1:0", "--workers", 1, "app:app"
    env = {"HOME": str(box.folder), "XDG_RUNTIME_DIR": str(box.folder)}
    server = box.command(sys.executable, *argv, env=env)
    address = Address(int(until(lambda: so_far(box, r"Listening at: http://127\.0\.0\.1:(\d+)"))[0][1]))

    def ask(word, *, started, finished):
        until(lambda: len(so_far(box, "Application startup complete")) == started)
        until(lambda: len(so_far(box, "Finished server process")) == finished)
        assert address.ask(f"/rank/{word}").json == len(set(word))

    ask("first", started=1, finished=0)
    server.send_signal(signal.SIGHUP)
    ask("reloaded", started=2, finished=1)
    server.send_signal(signal.SIGUSR2)
    ask("both", started=3, finished=1)
    said = box.command(sys.executable, "-m", "pbbackend", "level", "web", "DEBUG", "--logger", "ranker").finish().stdout
    new, old = map(int, re.findall(r"\(pid (\d+)\)", said))
    assert old == server.pid
    server.terminate()
    until(lambda: os.waitid(os.P_PID, old, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    ask("upgraded", started=3, finished=2)
    os.kill(new, signal.SIGTERM)
    done = server.finish()

    assert done.stdout + done.stderr == ""
    found, words = records(box / "app.jsonl"), ["first", "reloaded", "both", "upgraded"]
    for word in words:
        own = [(each["logger"], each["level"]) for each in found if each.get("fields", {}).get("word") == word]
        assert own == [("app", "INFO"), *[("ranker", "DEBUG")] * (word == "upgraded"), ("ranker", "INFO")]
    assert {each["worker"] for each in found if each["logger"] == "ranker"} == {"ranker-0"}
    assert tally(box, r"GET /rank/\w+") == {("uvicorn.access", f"GET /rank/{word}"): 1 for word in words}
    assert tally(box, "Starting gunicorn|Booting worker|Finished server|Shutting down: Master|level of ranker") == {
        ("gunicorn.error", "Starting gunicorn"): 2,
        ("gunicorn.error", "Booting worker"): 3,
        ("uvicorn.error", "Finished server"): 3,
        ("gunicorn.error", "Shutting down: Master"): 2,
        ("pbbackend", "level of ranker"): 2,
    }
    assert box.segments("pbbackend") == []


@pytest.mark.parametrize("has_own_handlers", [False, True])
def test_uvicorn_in_a_hubs_block_logs_once_and_loses_nothing_to_the_sigterm_that_it_raises_again(
    box, listener, has_own_handlers
):
    source = f"""{ASGI}
    import socket, uvicorn
    pb.install()
    logging.getLogger("uvicorn").addHandler(logging.NullHandler())
    options = {{}} if {has_own_handlers} else {{"log_config": None}}
    with pb.LogHub([pb.JsonSink("app.jsonl")]):
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", **options))
        server.run([socket.socket(fileno={listener.fileno()})])
    """
    server = box.start(source, pass_fds=[listener.fileno()])
    assert Address(listener.getsockname()[1]).ask("/one").status == 200
    server.terminate()
    done = server.finish(-signal.SIGTERM)
    pattern, uvicorns = "asked /one|GET /one|Finished server", {"GET /one": "access", "Finished server": "error"}
    in_log = {} if has_own_handlers else {(f"uvicorn.{logger}", text): 1 for text, logger in uvicorns.items()}
    assert tally(box, pattern) == {("app", "asked /one"): 1} | in_log
    assert re.findall(pattern, done.stdout + done.stderr) == (list(uvicorns) if has_own_handlers else [])
    assert box.segments("pbbackend") == []


def test_uvicorns_spawned_workers_join_the_hub_of_its_log_config(box, listener):
    box.write(ASGI, "web.py")
    config = {"version": 1, "disable_existing_loggers": False, "handlers": {"hub": HANDLER}}
    (box / "log.json").write_text(json.dumps(config | {"root": {"level": "INFO", "handlers": ["hub"]}}))
    options = "--fd", listener.fileno(), "--workers", 2, "--lifespan", "off", "--ws", "none", "--log-config", "log.json"
    server = box.command(sys.executable, "-m", "uvicorn", *options, "web:app", pass_fds=[listener.fileno()])
    until(lambda: len(so_far(box, "Started server process")) == 2)
    assert Address(listener.getsockname()[1]).ask("/one").status == 200
    server.terminate()
    done = server.finish()
    assert done.stdout + done.stderr == ""
    assert tally(box, "asked /one|GET /one|Finished server|Stopping parent") == {
        ("app", "asked /one"): 1,
        ("uvicorn.access", "GET /one"): 1,
        ("uvicorn.error", "Finished server"): 2,
        ("uvicorn.error", "Stopping parent"): 1,
    }
    assert box.segments("pbbackend") == []


def test_djangos_runserver_logs_once_across_a_reload_that_changes_the_hubs_settings(box):
    def write_settings(**hub):
        config = {
            "version": 1,
            "disable_existing_loggers": False,
            "handlers": {"hub": HANDLER | {"hub": HANDLER["hub"] | hub}},
            "root": {"level": "INFO", "handlers": ["hub"]},
            "loggers": {"django.server": {"handlers": ["hub"], "propagate": False}},
        }
        box.write(f"DEBUG, SECRET_KEY, ROOT_URLCONF = True, 'x', 'urls'\nLOGGING = {config!r}", "new.py")
        (box / "new.py").replace(box / "settings.py")

    urls = """
        from django.http import HttpResponse
        from django.urls import path
        def view(request, word):
            logging.getLogger("app").info("asked %s", word)
            return HttpResponse(str(1 / (word != "fail")))
        urlpatterns = [path("<word>", view)]
    """
    write_settings()
    box.write(urls, "urls.py")
    box.write("from django.core.management import execute_from_command_line as run\nrun()", "manage.py")
    env = {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    server = box.command(sys.executable, "manage.py", "runserver", "127.0.0.1:0", env=env)

    def address():
        found = (re.search(r"server at http://127\.0\.0\.1:(\d+)", line) for line in server.stdout)
        return Address(int(next(filter(None, found))[1]))

    first = address()
    assert [first.ask(path).status for path in ("/one", "/fail")] == [200, 500]
    until(lambda: so_far(box, "GET /fail"))
    # The reloader sees only changes after its first look, so the file is written until it has.
    until(lambda: so_far(box, "changed, reloading") or write_settings(redact=["hunter2"]))
    assert address().ask("/hunter2").status == 200
    until(lambda: len(so_far(box, "GET /")) == 3)
    server.terminate()
    console = server.finish().stderr

    assert tally(box, r"asked (one|fail)|GET /(one|fail)|Internal Server Error") == {
        ("app", "asked one"): 1,
        ("app", "asked fail"): 1,
        ("django.server", "GET /one"): 1,
        ("django.server", "GET /fail"): 1,
        ("django.request", "Internal Server Error"): 1,
    }
    assert (tally(box, "asked")["app", "asked"], "hunter2" in (box / "app.jsonl").read_text()) == (3, False)
    (error,) = (each for each in records(box / "app.jsonl") if each["logger"] == "django.request")
    assert "ZeroDivisionError" in error["exception"]
    assert (console.count("Internal Server Error"), "asked" in console) == (1, False)  # Django's own console handler.
