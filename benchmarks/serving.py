"""Compares `pbbackend serve` with the real Triton server, on the same models and the same clients."""

import argparse
import contextlib
import shutil
import statistics
import time
from collections.abc import Iterator
from functools import partial

from fedbench.loopback import confine

from common import BenchmarkError, in_child, show_progress
from common.command import Parser, count, existing_folder, invocation
from common.tables import Target, print_table, print_targets, target
from servebench import models
from servebench.kills import Kills, kill_under_load
from servebench.loads import Figures, GrpcLoad, HttpLoad, Load
from servebench.servers import OURS, Server, running, triton_command

_ECHO_16 = HttpLoad("Echo, 16 connections", "echo", (16,), 16)
# Each load, with the least that our rate should be over Triton's, and whether our p99 should be as good too.
LOADS: dict[str, tuple[Load, float, bool]] = {
    "echo-1": (HttpLoad("Echo, 1 connection", "echo", (16,), 1), 1, True),
    "echo-16": (_ECHO_16, 1, True),
    "mlp": (HttpLoad("Batched MLP, 32 connections", "mlp", (1, 16), 32), 1, True),
    "large": (HttpLoad("Echo of 4 MB in binary, 4 connections", "echo", (1_000_000,), 4, is_binary=True), 1, False),
    "logs": (HttpLoad(f"{models.LOG_LINES} log lines a request, 16 connections", "chatty", (16,), 16), 2, False),
    "grpc-1": (GrpcLoad("gRPC, 1 call at a time", "echo", (16,), 1), 0.8, False),
    "grpc-16": (GrpcLoad("gRPC, 16 calls at a time", "echo", (16,), 16), 0.8, False),
    "stream": (GrpcLoad("gRPC stream, 16 requests at a time", "echo", (16,), 16, is_stream=True), 0.8, False),
    "tokens": (GrpcLoad(f"gRPC stream, {models.TOKENS} responses a request", "tokens", (1,), 2, True), 0.8, False),
}

Results = dict[str, dict[str, Figures]]  # Medians, by load and server.


def _measure(servers: list[Server], keys: list[str], seconds: int, repeats: int) -> Results:
    """The servers take turns, so that a change in the machine's load falls on both."""
    results: Results = {}
    for key in keys:
        load = LOADS[key][0]
        trials: dict[str, list[Figures]] = {server.name: [] for server in servers}
        for repeat in range(repeats):
            for server in servers:
                show_progress(f"{load.title}: {server.name}, trial {repeat + 1} of {repeats}")
                trials[server.name].append(in_child(partial(load.run, server, seconds)))
        results[key] = {
            name: Figures(statistics.median(t.per_second for t in each), statistics.median(t.p99_ms for t in each))
            for name, each in trials.items()
        }
    return results


def _check_log(server: Server) -> None:
    deadline = time.monotonic() + 30
    while server.successes("chatty") * models.LOG_LINES > server.log.read_bytes().count(models.LOG_MARK.encode()):
        if time.monotonic() > deadline:
            raise BenchmarkError(f"{server.name} did not write every log line")
        time.sleep(0.1)


def _report(results: Results, names: list[str]) -> None:
    header = ["", *(f"{name}, a second" for name in names), *(f"{name}, p99 in ms" for name in names)]
    rows = (
        [
            LOADS[key][0].title,
            *(f"{row[name].per_second:,.0f}" for name in names),
            *(f"{row[name].p99_ms:,.2f}" for name in names),
        ]
        for key, row in results.items()
    )
    print_table("Responses a second, and the time of a request", header, rows)


def _judge(results: Results, kills: Kills | None) -> Iterator[Target]:
    for key, row in results.items():
        load, least, has_p99 = LOADS[key]
        if (theirs := row.get("Triton")) is not None:
            ours = row["pbbackend"]
            yield target(f"{load.title}: rate over Triton's", "at least", least, ours.per_second / theirs.per_second)
            if has_p99:
                yield target(f"{load.title}: p99 over Triton's", "at most", 1, ours.p99_ms / theirs.p99_ms)
    if kills is not None:
        name = f"Failures of {kills.counts.answered:,} requests, with {kills.kills} stubs killed"
        yield target(name, "at most", kills.kills, kills.counts.failed, unit="")


def _parse_options() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--triton", type=existing_folder, metavar="VENV", help="has nvidia-pytriton; without it only ours runs")
    parser.add_names("--loads", LOADS)
    add("--seconds", type=count(), default=3, metavar="N", help="how long a trial lasts")
    add("--repeats", type=count(), default=3, metavar="N", help="trials of each server under each load")
    add("--kills", type=count(least=0), default=60, metavar="N", help="for how many seconds a stub is killed in each")
    parser.add_json()
    parser.add_quick(seconds=1, repeats=1, kills=3)
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    packages = "grpcio", "httptools", "msgspec", "uvloop", "tritonclient"
    with invocation(*packages) as run, contextlib.ExitStack() as stack:
        if shutil.which("wrk") is None:
            raise BenchmarkError("wrk is not on PATH: install it, as by `apt-get install wrk`")
        commands = {"pbbackend": OURS} | ({"Triton": triton_command(options.triton)} if options.triton else {})
        with contextlib.suppress(OSError):  # Where no namespace is allowed, the servers still listen on loopback only.
            confine(run.folder)
        names = {"echo", *(LOADS[key][0].model for key in options.loads)}
        servers = [stack.enter_context(running(*each, run.folder, names)) for each in commands.items()]
        print("servers:", ", ".join(f"{each.name} {each.ask('/v2')[0]['version']}" for each in servers), flush=True)
        results = _measure(servers, options.loads, options.seconds, options.repeats)
        for server in servers if "chatty" in names else ():
            _check_log(server)
        _report(results, list(commands))
        show_progress("killing a stub every second")
        kills = kill_under_load(_ECHO_16, servers[0], options.kills) if options.kills else None
        targets = list(_judge(results, kills))
        print_targets(targets)
        if kills is not None and (kills.counts.lost or kills.counts.failed > kills.kills):
            raise BenchmarkError(f"requests failed that no killed stub held: {kills}")
        checked = "Every status was checked, with every output over gRPC and two a trial over HTTP."
        run.finish(checked, options.json, results=results, kills=kills, targets=targets)


if __name__ == "__main__":
    main()
