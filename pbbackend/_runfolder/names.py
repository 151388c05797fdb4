"""The names in a run folder."""

import os
from pathlib import Path

CONFIG = "config.json"
STATUS = "status.json"
ENVIRONMENT = "environment.json"
SUMMARY = "summary.json"
TEXT_LOG = "run.log"
JSON_LOG = "log.jsonl"
METRICS = "metrics.jsonl"
HISTORY = "history.csv"
CLIENTS = "clients.csv"
LABELS = "labels.safetensors"
MODEL = "model.safetensors"
CHECKPOINTS = "checkpoints"
IDENTITY = f"{CHECKPOINTS}/identity.json"
PRIVACY_KEY = f"{CHECKPOINTS}/privacy-key.json"
FROZEN = f"{CHECKPOINTS}/frozen.safetensors"
CLIENT_STATES = f"{CHECKPOINTS}/clients"
LOCAL_MODELS = "local"
SAVED_MODELS = "models"
TENSORBOARD = "tensorboard"
WANDB = "wandb"
REPORT = "report.html"

# In a sweep's folder, beside its runs.
SWEEP = "sweep.json"
SWEEP_TABLE = "sweep.csv"
SWEEP_LOG = "sweep.log"

# What every run that ends leaves at the top of its folder.
WRITTEN_BY_EVERY_RUN = (
    CONFIG,
    STATUS,
    ENVIRONMENT,
    SUMMARY,
    TEXT_LOG,
    JSON_LOG,
    METRICS,
    HISTORY,
    CLIENTS,
    LABELS,
    MODEL,
    CHECKPOINTS,
)


def names_present(folder: Path) -> set[str]:
    return {name for name in WRITTEN_BY_EVERY_RUN if os.path.exists(folder / name)}


def is_sweep(folder: Path) -> bool:
    return os.path.exists(folder / SWEEP)


def is_run(folder: Path) -> bool:
    """Other programs' folders often have a config.json and checkpoints, or a log.jsonl and nothing else of ours."""
    present = names_present(folder)
    return len(present) > 1 and bool(present & {JSON_LOG, HISTORY, CLIENTS})
