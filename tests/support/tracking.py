"""Reading back what each tracker was sent, with the tracker's own library."""

import contextlib
import io
import json
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Series = dict[tuple[str, str], list[tuple[int, Any]]]  # From site and name to steps and values.


def offline_environment(home: Path) -> dict[str, str]:
    """Keeps the trackers on this machine, and their own files in `home`. To be set before they are imported."""
    return {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(home / kind.lower()) for kind in ("CACHE", "CONFIG", "DATA")},
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
    }


def pixels(png: bytes | Path) -> np.ndarray:
    with Image.open(io.BytesIO(png) if isinstance(png, bytes) else png) as image:
        return np.asarray(image)


def events(folder: Path) -> Any:
    from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator

    # Purging would hide a curve that folds back.
    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE, purge_orphaned_data=False).Reload()


def tensorboard_scalars(folder: Path) -> Series:
    sites = {site.name: events(site) for site in folder.iterdir() if site.is_dir()}
    return {
        (site, tag): [(each.step, each.value) for each in read.Scalars(tag)]
        for site, read in sites.items()
        for tag in read.Tags()["scalars"]
    }


def tensorboard_tensor(read: Any, tag: str) -> np.ndarray:
    from tensorboard.util.tensor_util import make_ndarray

    return make_ndarray(read.Tensors(tag)[-1].tensor_proto)


def client_processes(parent_pid: int) -> list[int]:
    """The ids of the live processes that run MLflow's client for this parent."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_bytes().rstrip(b"\0").endswith(f"_mlflow_client.py\0{parent_pid}".encode()):
                found.append(int(process.name))
    return found


class MLflowRuns:
    """The runs of one name, by site."""

    def __init__(self, uri: str, name: str, *, experiment: str = "pbbackend") -> None:
        import mlflow

        self.client = mlflow.MlflowClient(uri)
        experiment = self.client.get_experiment_by_name(experiment).experiment_id
        runs = self.client.search_runs([experiment], f"attributes.run_name LIKE '{name}%'", max_results=5000)
        self.runs = {run.data.tags["pbbackend.site"]: run for run in runs}
        assert len(self.runs) == len(runs), "a site has two runs"

    def statuses(self) -> dict[str, str]:
        return {site: run.info.status for site, run in self.runs.items()}

    def history(self, site: str, key: str) -> list[Any]:
        found = self.client.get_metric_history(self.runs[site].info.run_id, key)
        return sorted(found, key=lambda each: each.step)

    def scalars(self) -> Series:
        return {
            (site, key): [(each.step, each.value) for each in self.history(site, key)]
            for site, run in self.runs.items()
            for key in run.data.metrics
        }

    def artifact(self, site: str, path: str, into: Path) -> Path:
        return Path(self.client.download_artifacts(self.runs[site].info.run_id, path, str(into)))


def _wandb_records(path: Path) -> Iterator[Any]:
    """W&B has no reader in Python, so this undoes the LevelDB framing and leaves the rest to W&B's protobuf."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces, block = path.read_bytes(), 7, b"", 32 << 10
    while at + 7 <= len(data):
        if (left := block - at % block) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # Whole, or the last piece.
            yield Record.FromString(pieces)
            pieces = b""


def _wandb_items(items: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for item in items:
        *outer, last = item.nested_key or [item.key]
        inner = values
        for key in outer:
            inner = inner.setdefault(key, {})
        inner[last] = json.loads(item.value_json)
    return values


class WandBRun:
    """All that was written offline in a run's folder."""

    def __init__(self, folder: Path) -> None:
        self.folders = sorted((folder / "wandb").glob("offline-run-*"))
        records = [record for each in self.folders for file in each.glob("*.wandb") for record in _wandb_records(file)]
        self.rows = [_wandb_items(each.history.item) for each in records if each.HasField("history")]
        self.config = _wandb_items(item for each in records for item in each.config.update)
        self.ids = [each.name.rpartition("-")[2] for each in self.folders]
        self.exit_codes = [each.exit.exit_code for each in records if each.HasField("exit")]
        self.sweeps = {each.run.sweep_id for each in records if each.HasField("run")}
        self.axes = {each.metric.name: each.metric.step_metric for each in records if each.metric.step_metric}

    def series(self) -> Series:
        found = defaultdict(list)
        for row in self.rows:
            for key in row.keys() & self.axes.keys():
                site, _, name = key.partition("/")
                found[site, name].append((row[self.axes[key]], row[key]))
        return dict(found)

    def file(self, media: dict[str, Any]) -> Path:
        return self.folders[-1] / "files" / media["path"]
