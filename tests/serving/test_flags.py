"""What the command makes of its own flags and of tritonserver's."""

import sys

import pytest

import pbbackend.serving
from pbbackend.cli import main

HERE = "127.0.0.1"


class _Made(Exception):
    pass


@pytest.fixture
def serve(monkeypatch, capsys):
    """Gives the arguments with which the command makes its server, or else its exit status and its message."""

    def stop(*args, **options):
        raise _Made(options | {"repositories": list(map(str, *args))})

    def serve(line):
        monkeypatch.setattr(pbbackend.serving, "ModelServer", stop, raising=False)
        monkeypatch.setattr(sys, "argv", ["pbbackend", "serve", *line.split()])
        with pytest.raises((_Made, SystemExit)) as caught:
            main()
        return caught.value.args[0] if caught.type is _Made else (caught.value.code, capsys.readouterr().err)

    return serve


@pytest.mark.parametrize(
    ("line", "http", "grpc", "metrics"),
    [
        ("m", (HERE, 8000), None, True),
        ("m --grpc-port 5", (HERE, 8000), (HERE, 5), True),
        ("m --host ::1 --allow-grpc=true --allow-metrics=1", ("::1", 8000), ("::1", 8001), ("::1", 8002)),
        ("--model-repository=m --http-address=0.0.0.0 --http-port=7", ("0.0.0.0", 7), (HERE, 8001), (HERE, 8002)),
        ("--model-store m --allow-http=False --allow-metrics off --metrics-port=9", None, (HERE, 8001), False),
        ("--model-repository=m --allow-grpc=false --grpc-port=5 --metrics-port=9", (HERE, 8000), None, (HERE, 9)),
    ],
)
def test_a_port_is_opened_only_as_asked_and_on_loopback_by_default(serve, line, http, grpc, metrics):
    made = serve(line)
    assert (made["http"], made["grpc"], made["metrics"]) == (http, grpc, metrics)


def test_a_launch_script_of_tritons_carries_over(serve):
    made = serve(
        "--model-repository=a --model-repository b --model-control-mode=EXPLICIT --load-model=x --load-model=y "
        "--exit-on-error false --strict-readiness=0 --strict-model-config=true --model-config-name=cpu "
        "--log-verbose=2 --log-info=false --log-format=ISO8601 --allow-sagemaker=false --allow-gpu-metrics false"
    )
    assert made.items() >= {
        "repositories": ["a", "b"],
        "model_control_mode": "explicit",
        "load_models": ["x", "y"],
        "exit_on_error": False,
        "strict_readiness": False,
        "auto_complete_config": False,
        "model_config_name": "cpu",
        "log_settings": {"log_verbose_level": 2, "log_info": False, "log_warning": True, "log_error": True},
    }.items()  # fmt: skip


@pytest.mark.parametrize(
    ("flags", "file", "format"),
    [
        ("", "", "default"),
        ("--log-format=default", "", "default"),
        ("--log-format=iso8601 --log-file=logs/a.log", "logs/a.log", "ISO8601"),
        ("--log-style=json", "", "json"),
    ],
)
def test_the_server_is_told_where_and_how_it_logs(serve, flags, file, format):
    made = serve(f"m {flags}")
    assert (made["shown_log_file"], made["shown_log_format"]) == (file, format)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (
            "m --grpc-use-ssl=1 --backend-config a,b=c --id=x",
            1,
            "--grpc-use-ssl, --backend-config, --id: not supported",
        ),
        ("m --allow-http=false", 1, "both HTTP and gRPC are off"),
        ("m --exit-on-error=maybe", 2, "'maybe' is neither true nor false"),
        ("m --log-format=default --log-style=json", 2, "give only one"),
        ("--port 1", 2, "give a folder of models"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(serve, line, status, message):
    got_status, text = serve(line)
    assert (got_status, message in text) == (status, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grpc": ("", 1)}, "the grpc address is empty"),
        ({"http": 8000}, "must be a host and a port"),
        ({"max_connections": 0}, "max_connections is 0"),
        ({"log_settings": {"log_info": 1}}, "log_info is 1"),
    ],
)
def test_a_wrong_option_of_the_server_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        pbbackend.serving.ModelServer("m", **options)
