"""The keys of a config.

A new key is a field here and a row in docs/config.md; a new section is also a field of `Config`. Overrides, relative
paths and error messages all follow from the annotation. A validator raises ValueError: one on a field with words that
follow the key's name ("is 3, but ..."), one on a section with a whole sentence that names its keys.
"""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pbbackend._util.addresses import without_password
from pbbackend._util.wording import show
from pbbackend.config._schema import Section
from pbbackend.config._values import (
    MOST_SAMPLES,
    BelowOne,
    Callbacks,
    Cells,
    Column,
    Columns,
    Count,
    CountRange,
    Encoding,
    HeaderLine,
    ImageSize,
    Name,
    NotNegative,
    Paths,
    Patterns,
    Positive,
    Separator,
    Share,
    Table,
)
from pbbackend.config.paths import Code, FileOrFolder, Source

_TOTAL_CLIENTS = 100
_CLIENTS_PER_ROUND = 10
_MOST_CLIENTS = 10_000_000
_MOST_WORKERS = 4096
_COMPRESSION_OPTIONS = {"topk": ("share", 0.01), "quantize": ("bits", 8)}
_PARTITION_OPTIONS = dict.fromkeys(("primary", "secondary", "label_distribution"), "bias")
_PARTITION_OPTIONS |= {"shards_per_client": "shard", "alpha": "dirichlet"}
_SCHEDULES = ("constant", "exponential", "cosine")
_SELECTIONS = (
    *("random", "short_latency_first", "high_loss_first", "short_latency_high_loss_first"),
    *("kmeans", "kcenter", "directed", "strategy"),
)


def _half_rounded_up(count: int) -> int:
    return (count + 1) // 2


class DataSection(Section):
    source: Annotated[str, Source(builtins=("digits",))] = "digits"
    label: Column | None = None
    client: Column | None = None
    ignore: Columns = ()
    categories: Columns = ()
    numbers: Columns = ()
    missing: Cells = ()
    test: Annotated[str, Source()] | None = None
    encoding: Encoding | None = None
    separator: Separator | None = None
    decimal: Literal[".", ","] | None = None
    header: HeaderLine | None = None
    sheet: Column | None = None
    image_size: ImageSize | None = None
    channels_last: bool | None = None
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    validation_share: BelowOne | None = None
    seed: Annotated[int, Field(ge=0)] = 1
    collate: Annotated[str, Code(example="my_collate")] | None = None
    scale: Positive | None = None
    partition: Literal["auto", "iid", "bias", "shard", "dirichlet", "natural"] = "auto"
    size: Annotated[Count, Field(le=MOST_SAMPLES)] | None = None
    size_range: CountRange | None = None
    loading: Literal["static", "dynamic"] = "static"
    primary: Share = 0.8
    secondary: bool = False
    label_distribution: Literal["uniform", "normal"] = "uniform"
    shards_per_client: Count = 2
    alpha: Positive = 0.5

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.size is not None and self.size_range is not None:
            raise ValueError("data.size and data.size_range are both set; remove one")
        return self

    @model_validator(mode="after")
    def _check_partition(self) -> Self:
        """A partition that is named may leave the options of others unused, so that one config can compare them."""
        for option, partition in _PARTITION_OPTIONS.items():
            if self.partition == "auto" and getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f'data.{option} is set, but only data.partition = "{partition}" uses it')
        return self


class ModelSection(Section):
    name: Annotated[str, Code(example="Net", builtins=("2nn", "cnn"))] = "2nn"
    args: Table = Table()
    local: Patterns = ()
    unfrozen: Patterns = ()
    weights: Annotated[str, FileOrFolder()] | None = None
    fresh: Patterns = ()

    @model_validator(mode="after")
    def _check_fresh(self) -> Self:
        if self.fresh and self.weights is None:
            raise ValueError("model.fresh is set, but only model.weights uses it")
        return self


class ClientsSection(Section):
    total: Annotated[Count, Field(le=_MOST_CLIENTS)] = _TOTAL_CLIENTS
    per_round: Count = _CLIENTS_PER_ROUND
    min_reports: Count = _half_rounded_up(_CLIENTS_PER_ROUND)
    class_: Annotated[str, Code(example="MyClient")] | None = Field(default=None, alias="class")
    selection: Annotated[str, Code(example="MySelection", builtins=_SELECTIONS)] = "random"
    do_test: bool = False
    test_partition: BelowOne = 0.2
    dropout: BelowOne = 0.0
    retries: Annotated[int, Field(ge=0)] = 2
    timeout_s: Positive | None = None
    callbacks: Callbacks = ()

    @model_validator(mode="before")
    @classmethod
    def _derive_defaults(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        # Nothing is derived from a bad value, so that it is reported once and under its own name.
        values = dict(given)
        if type(total := values.get("total", _TOTAL_CLIENTS)) is int and total > 0:
            values.setdefault("per_round", min(_CLIENTS_PER_ROUND, total))
        if type(per_round := values.get("per_round")) is int and per_round > 0:
            values.setdefault("min_reports", _half_rounded_up(per_round))
        return values

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.per_round > self.total:
            raise ValueError(f"clients.per_round is {self.per_round}, but clients.total is only {self.total}")
        if self.min_reports > self.per_round:
            raise ValueError(
                f"clients.min_reports is {self.min_reports}, but clients.per_round is only {self.per_round}"
            )
        if self.do_test and not self.test_partition:
            raise ValueError(
                "clients.do_test is true, but clients.test_partition is 0, which leaves nothing to test on"
            )
        return self


class LinkSection(Section):
    min_speed: Positive = 200.0
    max_speed: Positive = 5000.0
    std: NotNegative = 100.0
    download_share: NotNegative = 1.0
    model_kb: Positive | None = None
    model_only: bool = False
    min_compute: Positive | None = None
    max_compute: Positive | None = None

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if (self.min_compute is None) != (self.max_compute is None):
            raise ValueError("only one of link.min_compute and link.max_compute is set; set both or neither")
        ranges = {"speed": (self.min_speed, self.max_speed), "compute": (self.min_compute, self.max_compute)}
        for name, (low, high) in ranges.items():
            if low and high and low > high:
                raise ValueError(f"link.min_{name} is {low:g}, but link.max_{name} is only {high:g}")
        return self


class TrainSection(Section):
    rounds: Count = 30
    epochs: Count = 1
    batch_size: Count = 50
    loss: Annotated[str, Code(example="my_loss", builtins=("cross_entropy", "mse"))] = "cross_entropy"
    optimizer: Annotated[str, Code(example="my_optimizer", builtins=("sgd", "adam", "adamw"))] = "sgd"
    lr: Positive = 0.1
    lr_schedule: Annotated[str, Code(example="my_schedule", builtins=_SCHEDULES)] = "constant"
    lr_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    lr_decay_every: Count = 1
    warmup_rounds: Annotated[int, Field(ge=0)] = 0
    momentum: BelowOne = 0.0
    weight_decay: NotNegative = 0.0
    eval_every: Count = 1
    target_accuracy: Share | None = None
    patience: Count | None = None
    select_by: Literal["loss", "accuracy"] = "loss"
    deadline_s: Positive | None = None
    callbacks: Callbacks = ()

    @property
    def lr_varies(self) -> bool:
        return self.lr_schedule != "constant" or self.warmup_rounds > 0

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        schedule = show(self.lr_schedule)
        if self.lr_schedule == "exponential" and self.lr_decay is None:
            raise ValueError(f"train.lr_schedule is {schedule}, which needs train.lr_decay")
        if self.lr_schedule != "exponential" and (self.lr_decay is not None or self.lr_decay_every != 1):
            key = "lr_decay_every" if self.lr_decay is None else "lr_decay"
            raise ValueError(f'train.{key} is set, but train.lr_schedule is {schedule} and not "exponential"')
        if self.lr_schedule == "cosine" and self.warmup_rounds >= self.rounds:
            raise ValueError(
                f"train.warmup_rounds is {self.warmup_rounds}, which leaves no round for train.lr_schedule {schedule}"
            )
        return self


class CompressionSection(Section):
    name: Literal["topk", "quantize"] | None = None
    share: Annotated[float, Field(gt=0, le=1)] | None = None
    bits: Annotated[Count, Field(le=16)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_default(cls, given: object) -> object:
        for name, (option, default) in _COMPRESSION_OPTIONS.items():
            if isinstance(given, dict) and given.get("name") == name and given.get(option) is None:
                return given | {option: default}
        return given

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for name, (option, _) in _COMPRESSION_OPTIONS.items():
            if self.name != name and getattr(self, option) is not None:
                raise ValueError(f'compression.{option} is set, but only compression.name = "{name}" uses it')
        return self


class RuntimeSection(Section):
    executor: Literal["stubs", "inline", "ray"] = "stubs"
    stubs: Annotated[Count, Field(le=_MOST_WORKERS)] | None = None
    threads: Annotated[Count, Field(le=_MOST_WORKERS)] = 1
    device: Literal["cpu", "cuda", "auto"] = "cpu"
    engine: Literal["auto", "reference"] = "auto"
    address: Name | None = None
    wait_s: Positive = 30.0
    files: Paths = ()

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if "@" in (self.address or ""):
            raise ValueError("runtime.address holds a user or a password, but Ray takes only a host and a port")
        host, _, port = (self.address or "").rpartition(":")
        if self.address not in (None, "auto") and not (
            host and "/" not in host and port.isdecimal() and int(port) < 65536
        ):
            raise ValueError(
                f'runtime.address is {show(self.address)}, but must be "auto", or the host and port of Ray\'s head, '
                'such as "10.0.0.1:6379"'
            )
        return self


class CheckpointSection(Section):
    every: Count | None = None
    keep: Count = 2


class TrackingSection(Section):
    tensorboard: bool = False
    mlflow: Name | None = None
    mlflow_experiment: Name = "pbbackend"
    wandb: Name | None = None
    images: bool = False

    def __repr_args__(self) -> Iterator[tuple[str | None, object]]:
        for name, value in super().__repr_args__():
            yield name, without_password(value) if isinstance(value, str) else value


class LogSection(Section):
    level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = "INFO"
