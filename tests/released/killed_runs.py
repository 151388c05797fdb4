"""Runs that a release began and was killed in, and the results that it would have ended on.

    python killed_runs.py store DIR     with the release installed: writes DIR/CASE/killed and DIR/CASE/unbroken
    python killed_runs.py check DIR     resumes each DIR/CASE/killed in place, and runs DIR/CASE/anew from the start

It uses only names that the manual shows, so that it runs on every release.
"""

import gc
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

# The kernels that give the same bits on every x86-64 CPU. torch reads these when it is imported.
PORTABLE_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}
ENVIRONMENT = PORTABLE_KERNELS | {"PYTHONPATH": str(Path(__file__).parent)}
KILLED_IN_ROUND = 4
RESULTS = "model.safetensors", "history.csv", "clients.csv", "summary.json"

_PLAIN = {
    "model.args": {"hidden": 4},
    "clients.total": 6,
    "clients.per_round": 4,
    "data.size": 21,
    "train.rounds": 6,
    "train.batch_size": 10,
    "checkpoint.every": 2,
    "checkpoint.keep": 1,
    "runtime.stubs": 2,
}
_STATEFUL = _PLAIN | {
    "model.name": "released_parts:Net",
    "model.args": {},
    "clients.class": "released_parts:Tiring",
    "clients.callbacks": ["released_parts:Jitter"],
    "train.callbacks": ["released_parts:patient"],
    "clients.dropout": 0.1,
}
CASES = {
    "fedavg": _PLAIN | {"clients.do_test": True, "train.deadline_s": 0.001, "data.partition": "bias"},
    "fedprox": _PLAIN | {"strategy.name": "fedprox", "strategy.mu": 0.5, "train.momentum": 0.5, "train.epochs": 2},
    "fedavgm": _PLAIN | {"strategy.name": "fedavgm", "train.loss": "mse", "train.weight_decay": 0.01},
    "fedyogi": _PLAIN | {"strategy.name": "fedyogi", "train.optimizer": "adam", "train.lr": 0.01},
    "fedadam": _STATEFUL | {"strategy.name": "fedadam", "clients.selection": "high_loss_first"},
    "scaffold": _PLAIN | {"strategy.name": "scaffold"},
    "scaffold-own-client": _STATEFUL | {"strategy.name": "scaffold"},
    "fedasync": _STATEFUL | {"strategy.name": "fedasync", "data.loading": "dynamic"},
    "fedbuff": _STATEFUL | {"strategy.name": "fedbuff", "strategy.buffer": 3},
    "own-strategy": _STATEFUL | {"strategy.name": "released_parts:Shaken"},
    "passed-strategy": _PLAIN,
}


def arithmetic():
    """Changes with the torch build or the kind of CPU, and with nothing of pbbackend's."""
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.2))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(20):
        torch.nn.functional.cross_entropy(model(torch.randn(10, 64)), torch.arange(10)).backward()
        optimizer.step()
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values())).hexdigest()


def drops_the_same():
    """Some builds of torch draw dropout's masks from another generator."""
    import torch

    torch.manual_seed(0)
    return (torch.nn.functional.dropout(torch.ones(12), 0.2) == 0).nonzero().flatten().tolist() == [0, 3]


def run(case, out, *, overrides=(), **arguments):
    from pbbackend.federation import Config, Federation
    from pbbackend.federation.strategies import FedBuff

    sections = {}
    for key, value in CASES[case].items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    if case == "passed-strategy":
        arguments["strategy"] = FedBuff(buffer=5, server_lr=0.5)
    Federation(Config.from_dict(sections, overrides), out=out, **arguments).run()


def run_until_killed(case, out):
    from pbbackend.training import Callback

    class Kill(Callback):
        def on_round_end(self, context):
            if context.round == KILLED_IN_ROUND:
                os.kill(os.getpid(), signal.SIGKILL)

    run(case, out, callbacks=[Kill()])


def store(folder):
    for case in CASES:
        killed = subprocess.run([sys.executable, __file__, "kill", case, folder / case / "killed"], check=False)
        assert killed.returncode == -signal.SIGKILL
        subprocess.run([sys.executable, "-m", "pbbackend", "recover"], check=True)
        run(case, whole := folder / case / "whole")
        (folder / case / "unbroken").mkdir()
        for name in RESULTS:
            shutil.copy(whole / name, folder / case / "unbroken")
        shutil.rmtree(whole)
    (folder / "arithmetic.json").write_text(json.dumps(arithmetic()) + "\n")


def check(folder):
    inline = ["runtime.executor=inline"]
    gc.set_threshold(100_000)  # The collector would add a third to the time of importing torch.
    for case in CASES:
        run(case, folder / case / "killed", resume=True, overrides=[] if case == "scaffold-own-client" else inline)
        # In the release, frozen parameters travelled: they took virtual time, and a strategy could move them.
        # A strategy's own tensors took none.
        as_then = ['model.unfrozen=["*"]', "link.model_only=true", "runtime.engine=reference"]
        run(case, folder / case / "anew", overrides=[*inline, *as_then])
    print(drops_the_same(), arithmetic())
    gc.freeze()  # And as much again at exit.


if __name__ == "__main__":
    if not os.environ.items() >= ENVIRONMENT.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ENVIRONMENT)
    command, *words, path = sys.argv[1:]
    {"store": store, "check": check, "kill": run_until_killed}[command](*words, Path(path).absolute())
