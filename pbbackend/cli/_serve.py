"""pbbackend serve"""

import contextlib
import logging
import signal
import socket
from pathlib import Path
from typing import Annotated, cast

import typer

import pbbackend.serving
from pbbackend.errors import ConfigError
from pbbackend.log import ConsoleSink, Handler, LogHub, Style, get_logger
from pbbackend.serving import limits

_DRAIN_S = 30


def serve(
    repository: Annotated[
        Path, typer.Argument(metavar="MODEL_REPOSITORY", help="A folder of Triton-style models, or a run's folder.")
    ],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on. There is no authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    max_body_bytes: Annotated[
        int, typer.Option(metavar="N", help="A larger request is refused.")
    ] = limits.MAX_BODY_BYTES,
    max_queue: Annotated[
        int, typer.Option(metavar="N", help="How many requests may wait for each model.")
    ] = limits.MAX_QUEUE,
    timeout_s: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time for a request, with its wait.")
    ] = limits.TIMEOUT_S,
    log_style: Annotated[
        str, typer.Option(metavar="STYLE", help="text, json, ecs, otel, triton or triton-iso8601.")
    ] = "text",
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the models' verbose records too.")] = False,
) -> None:
    """Serve models over HTTP, by the KServe v2 protocol."""
    hub = LogHub([ConsoleSink(style=cast(Style, log_style))])
    server = pbbackend.serving.ModelServer(
        repository, hub=hub, max_body_bytes=max_body_bytes, max_queue=max_queue, timeout_s=timeout_s, verbose=verbose
    )

    import uvicorn

    config = uvicorn.Config(
        server, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=_DRAIN_S
    )
    logging.getLogger().addHandler(Handler())
    # uvicorn raises a signal again once it has drained, and by default that would end the process before finalize().
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), _listen(host, port) as listener, hub, server:
        address, port = listener.getsockname()[:2]
        shown = f"[{address}]" if ":" in address else address
        get_logger("pbbackend.serving").info("listening on http://%s:%d", shown, port)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    """Called before the models load, so that a port in use is reported at once."""
    if not host:  # The socket would take that for every address.
        raise ConfigError("--host is empty: use 127.0.0.1 for this machine alone, or 0.0.0.0 for every address")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}. Choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own making.
    return listener
