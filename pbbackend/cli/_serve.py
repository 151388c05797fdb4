"""pbbackend serve"""

import contextlib
import gc
import logging
import resource
import signal
import time
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import pbbackend.serving
from pbbackend.cli._triton_flags import ServeCommand as ServeCommand
from pbbackend.cli._triton_flags import switch
from pbbackend.errors import ConfigError
from pbbackend.log import ConsoleSink, FileSink, Handler, LogHub, Style
from pbbackend.serving import limits

_LOG_FORMATS = {"default": "triton", "iso8601": "triton-iso8601"}
_SHOWN_FORMATS = {"text": "default", "triton": "default", "triton-iso8601": "ISO8601"}


def _port(help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar="N", min=0, max=65535, help=help)


def _number(help: str) -> Any:
    return typer.Option(metavar="N", help=help)


def _address(help: str) -> Any:
    return typer.Option(metavar="ADDRESS", help=help)


def _switch(help: str) -> Any:
    return typer.Option(metavar="BOOL", help=help)


def serve(
    repository: Annotated[
        Path | None,
        typer.Argument(metavar="MODEL_REPOSITORY", help="A folder of Triton-style models, or a run's folder."),
    ] = None,
    model_repository: Annotated[
        list[Path] | None,
        typer.Option("--model-repository", "--model-store", metavar="DIR", help="The same, and repeatable."),
    ] = None,
    host: Annotated[str, _address("The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, _port("For HTTP. 0 takes any free port.", "--port", "--http-port")] = 8000,
    grpc_port: Annotated[int | None, _port("For gRPC, which this turns on. Otherwise 8001.")] = None,
    metrics_port: Annotated[int | None, _port("For /metrics alone, besides the HTTP port. Otherwise 8002.")] = None,
    http_address: Annotated[str | None, _address("In place of --host, for HTTP.")] = None,
    grpc_address: Annotated[str | None, _address("In place of --host, for gRPC.")] = None,
    metrics_address: Annotated[str | None, _address("In place of --host, for the metrics' port.")] = None,
    allow_http: Annotated[str, _switch("Whether to listen for HTTP.")] = "true",
    allow_grpc: Annotated[str | None, _switch("Whether to listen for gRPC. On with --model-repository.")] = None,
    allow_metrics: Annotated[str | None, _switch("true opens the metrics' port, false removes the page.")] = None,
    max_body_bytes: Annotated[int, _number("A larger request is refused.")] = limits.MAX_BODY_BYTES,
    max_queue: Annotated[int, _number("How many requests may wait for each model.")] = limits.MAX_QUEUE,
    max_connections: Annotated[int, _number("For each port.")] = limits.MAX_CONNECTIONS,
    timeout_s: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time for a request, with its wait.")
    ] = limits.TIMEOUT_S,
    exit_timeout_secs: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="The time to finish requests and finalize at the end.")
    ] = 30,
    model_control_mode: Annotated[
        str, typer.Option(metavar="MODE", help="none, or explicit to let clients load and unload models.")
    ] = "none",
    load_model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="To load at the start in explicit mode. * is all.")
    ] = None,
    exit_on_error: Annotated[str, _switch("Whether a model that cannot load at the start ends the server.")] = "true",
    strict_readiness: Annotated[str, _switch("Whether the server is ready only while all models are.")] = "true",
    model_config_name: Annotated[
        str, typer.Option(metavar="NAME", help="Use a model's configs/NAME.pbtxt, if it has one.")
    ] = "",
    disable_auto_complete_config: Annotated[
        bool, typer.Option("--disable-auto-complete-config", help="Do not call auto_complete_config.")
    ] = False,
    strict_model_config: Annotated[str, _switch("true does the same.")] = "false",
    log_style: Annotated[
        str | None, typer.Option(metavar="STYLE", help="text (the default), json, ecs, otel, triton or triton-iso8601.")
    ] = None,
    log_format: Annotated[str | None, typer.Option(metavar="FORMAT", help="Triton's default or ISO8601.")] = None,
    log_file: Annotated[Path | None, typer.Option(metavar="PATH", help="In place of standard error.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the models' verbose records too.")] = False,
    log_verbose: Annotated[int, _number("From 1 up, the same.")] = 0,
    log_info: Annotated[str, _switch("Whether to show the models' log_info records.")] = "true",
    log_warning: Annotated[str, _switch("The same for log_warn.")] = "true",
    log_error: Annotated[str, _switch("The same for log_error.")] = "true",
) -> None:
    """Serve models over HTTP and gRPC, by the KServe v2 protocol. It takes tritonserver's flags where they apply."""
    repositories = [*([] if repository is None else [repository]), *(model_repository or ())]
    if not repositories:
        raise typer.BadParameter("give a folder of models, or --model-repository", param_hint="MODEL_REPOSITORY")

    def listening(allowed: bool | None, address: str | None, port: int | None, usual: int) -> tuple[str, int] | None:
        is_on = (address, port) != (None, None) if allowed is None else allowed
        return (host if address is None else address, usual if port is None else port) if is_on else None

    # A launch script of Triton's expects its three ports. A command line of our own gets only those it asks for.
    usually = "true" if model_repository else None
    has_grpc = switch("--allow-grpc", allow_grpc or usually)
    has_metrics = switch("--allow-metrics", allow_metrics or usually)
    http = listening(switch("--allow-http", allow_http), http_address, port, 8000)
    grpc = listening(has_grpc, grpc_address, grpc_port, 8001)
    if http is None and grpc is None:
        raise ConfigError("both HTTP and gRPC are off: use --allow-http=true or --allow-grpc=true")

    style = _style(log_style, log_format)
    hub = LogHub([ConsoleSink(style=style) if log_file is None else FileSink(log_file, style=style)])
    server = pbbackend.serving.ModelServer(
        repositories,
        hub=hub,
        http=http,
        grpc=grpc,
        metrics=listening(has_metrics, metrics_address, metrics_port, 8002) or has_metrics is None,
        max_body_bytes=max_body_bytes,
        max_queue=max_queue,
        max_connections=max_connections,
        timeout_s=timeout_s,
        log_settings={
            "log_verbose_level": log_verbose or int(verbose),
            "log_info": switch("--log-info", log_info),
            "log_warning": switch("--log-warning", log_warning),
            "log_error": switch("--log-error", log_error),
        },
        shown_log_file="" if log_file is None else str(log_file),
        shown_log_format=_SHOWN_FORMATS.get(style, style),
        model_control_mode=model_control_mode.lower(),
        load_models=load_model or (),
        exit_on_error=bool(switch("--exit-on-error", exit_on_error)),
        strict_readiness=bool(switch("--strict-readiness", strict_readiness)),
        model_config_name=model_config_name,
        auto_complete_config=not (switch("--strict-model-config", strict_model_config) or disable_auto_complete_config),
    )
    _allow_descriptors(4 * max_connections)
    logging.getLogger().addHandler(Handler())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), hub, contextlib.ExitStack() as stack:
        stack.callback(server.close, timeout_s=exit_timeout_secs)
        server.start()
        gc.freeze()  # A full collection of all that has been imported would hold up a request for tens of milliseconds.
        while True:
            time.sleep(1)  # Not for ever: another thread may get the signal, which then interrupts no wait here.


def _style(log_style: str | None, log_format: str | None) -> Style:
    if log_format is None:
        return cast(Style, "text" if log_style is None else log_style)
    if log_style is not None:
        raise typer.BadParameter("--log-style also chooses the lines: give only one", param_hint="--log-format")
    if log_format.lower() not in _LOG_FORMATS:
        raise typer.BadParameter(f"{log_format!r} is neither default nor ISO8601", param_hint="--log-format")
    return cast(Style, _LOG_FORMATS[log_format.lower()])


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
