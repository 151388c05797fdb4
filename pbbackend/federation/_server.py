"""The server's loop: rounds, evaluation, callbacks and checkpoints, and the files that end a run."""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from pbbackend._util import seeds, user_code
from pbbackend._util.wording import shorten
from pbbackend.config import Config
from pbbackend.errors import ConfigError, RunError, StubDied, StubError
from pbbackend.federation import strategies
from pbbackend.federation._checkpoints import Checkpoints
from pbbackend.federation._facts import DataFacts
from pbbackend.federation._folder import FORMAT, RunFolder, write_json
from pbbackend.federation._global_model import GlobalModel
from pbbackend.federation._journal import Journal
from pbbackend.federation._label_mix import write_label_mix
from pbbackend.federation._ledger import Ledger
from pbbackend.federation._result import Result
from pbbackend.federation._rounds import Rounds
from pbbackend.federation._selection import Selection
from pbbackend.federation._strategy import Strategy
from pbbackend.federation._tasks import Tasks
from pbbackend.federation.executors import Executor, Stopped, Version
from pbbackend.log import LogHub
from pbbackend.tracking import TBWriter
from pbbackend.training import Context, EarlyStopping, Event, Samples, _storage
from pbbackend.training._callbacks import Callbacks
from pbbackend.training._layout import Layout
from pbbackend.training._links import Links
from pbbackend.training.components import Components

_EVALUATION_ROWS = 2500  # Fixed, so that the sums do not depend on the number of stubs.

Progress = Callable[[Mapping[str, Any]], None]


def make_strategy(config: Config, given: object) -> Strategy:
    built_in = {name.lower(): getattr(strategies, name) for name in strategies.__all__}
    name = config.strategy.name
    chosen = given or built_in.get(name) or user_code.load(name)
    strategy = chosen if isinstance(chosen, Strategy) or not callable(chosen) else chosen(**config.strategy.options())
    if not isinstance(strategy, Strategy):
        raise ConfigError(f"the strategy must be a pbbackend.federation.Strategy, not {type(strategy).__name__}")
    if strategy.buffer is not None and not (isinstance(strategy.buffer, int) and strategy.buffer >= 1):
        raise ConfigError(f"the strategy's buffer is {strategy.buffer!r}, but must be None or a whole number from 1 up")
    if strategy.buffer is not None and config.train.deadline_s is not None:
        raise ConfigError(
            f"train.deadline_s is set, but {type(strategy).__name__} is asynchronous and waits for nobody"
        )
    strategy._sum, strategy._total_weight = None, 0.0  # An earlier run may have left it half a buffer.
    return strategy


def make_callbacks(config: Config, given: list[Any]) -> Callbacks:
    callbacks = [*map(user_code.load, config.train.callbacks), *given]
    if config.train.patience is not None:
        callbacks.append(EarlyStopping(patience=config.train.patience, name="train.patience"))
    return Callbacks(callbacks)


class Server:
    """Made in two steps: what can fail for a bad setting comes first, while the folder can still be undone."""

    def __init__(
        self,
        config: Config,
        given: Mapping[str, Any],
        *,
        executor: Executor,
        data: DataFacts,
        layout: Callable[[], Any],
        began_at: float,
    ) -> None:
        self._config = config
        self._executor = executor
        self._data = data
        self._began_at = began_at
        self._parts = Components(config, given)
        with seeds.seeded(config.seed, "server"):
            self._callbacks = make_callbacks(config, list(given.get("callbacks", ())))
            strategy = make_strategy(config, given.get("strategy"))
        executor.start()
        self._layout = Layout.from_data(layout())
        self._model = GlobalModel(executor.initial_weights, strategy, seed=config.seed)
        with self._model.seeded("strategy.start", 0):
            strategy.start(self._model.weights.parameters, config)
        self._round = 0
        self._metrics: dict[str, float] = {}
        self._end_reason: str | None = None  # For ending before the last round.
        self._copy: nn.Module | None = None

    def run(self, folder: RunFolder, hub: LogHub, *, resume: bool, progress: Progress | None) -> Result:
        config, log = self._config, hub.get_logger("pbbackend.federation")
        self._checkpoints = Checkpoints(folder.checkpoints, config, model_bytes=self._layout.model_bytes, log=log)
        self._ledger = Ledger(config.clients.total, folder.checkpoints / "clients")
        self._context = Context(self._model_copy, out=folder.path)
        saved = self._checkpoints.load_newest() if resume else None
        with contextlib.closing(self._model), contextlib.ExitStack() as stack:
            asynchronous = self._model.strategy.buffer is not None
            journal = Journal(folder.path, hub, asynchronous=asynchronous, sizes=saved["tables"] if saved else {})
            self._journal = stack.enter_context(contextlib.closing(journal))
            self._rounds = self._make_rounds(stack)
            if saved is not None:
                self._restore(saved)
            folder.remove_results()
            write_label_mix(folder.path, config, self._data, self._executor.data.view()["train_y"])
            if resume:
                journal.resumed(self._round)
                log.info("resuming after round %d", self._round)
            log.info(
                "%s on %d clients, %d a round, with %d parameters and %d workers",
                *(type(self._model.strategy).__name__, config.clients.total, config.clients.per_round),
                *(self._model.weights.parameters.numel(), self._executor.workers),
            )
            if names := self._data.class_names:
                log.info("the %d classes are %s", len(names), shorten(", ".join(names)))
            self._callbacks.warn_of_idle(log, in_clients=False)
            try:
                finished = self._train(saved, progress)
            except BaseException as error:
                self._context.exception = error
                self._fire(Event.ON_EXCEPTION)
                raise
            self._context.metrics = dict(self._metrics)
            self._fire(Event.ON_TRAIN_END)
            return self._conclude(folder, finished=finished)

    def _make_rounds(self, stack: contextlib.ExitStack) -> Rounds:
        config, split = self._config, self._data.split
        links = Links(config, self._layout.model_bytes)
        shared: dict[str, Any] = {"model": self._model, "ledger": self._ledger}
        tasks = Tasks(config, executor=self._executor, split=split, links=links, log=self._journal.log, **shared)
        stack.callback(tasks.close)
        sizes = map(split.size, range(config.clients.total))
        selection = Selection(config, lambda: links.est_delays(np.fromiter(sizes, np.int64)))
        return Rounds(config, tasks=tasks, selection=selection, journal=self._journal, **shared)

    def _train(self, saved: Mapping[str, Any] | None, progress: Progress | None) -> bool:
        """False if it was stopped."""
        x, y = map(torch.from_numpy, self._data.first_batch)
        self._context.batch = Samples(x, y, scale=self._data.scale)[:]
        self._context.round = self._context.global_step = self._round
        if self._config.tracking.images and saved is None and x.ndim in (3, 4):
            with self._journal.scope(0):
                # A border keeps small images from running together.
                images = self._context.batch[0].float()
                framed = nn.functional.pad(images, (1, 1, 1, 1), value=float(images.min()))
                TBWriter().add_images("inputs", framed.unsqueeze(1) if x.ndim == 3 else framed, 0)
        self._fire(Event.ON_TRAIN_START)
        if saved is not None:  # After the start, so that nothing that it resets or counts differs from an unbroken run.
            self._callbacks.load_state_dict(saved["callbacks"])
        self._model.on_version = self._announce
        self._announce()
        while self._round < self._config.train.rounds and self._end_reason is None:
            if self._executor.should_stop():
                self._checkpoint()
                return False
            try:
                row = self._play(self._round + 1)
            except Stopped:
                return False
            if progress is not None:
                progress(row)
            if self._checkpoints.is_due(self._round):
                self._checkpoint()
        self._checkpoint()
        return True

    def _play(self, round: int) -> dict[str, Any]:
        train, context = self._config.train, self._context
        context.round = context.global_step = round
        context.metrics = {}
        self._fire(Event.ON_ROUND_START)
        version = self._model.version
        try:
            tally = self._rounds.play(round)
        finally:
            if self._model.version != version:
                self._metrics = {}  # They were those of other weights.
        self._round = round
        metrics = {} if tally.train_loss is None else {"train_loss": tally.train_loss}
        evaluated = round % train.eval_every == 0 or round == train.rounds
        if evaluated:
            metrics |= self._evaluate()
        if train.target_accuracy is not None and metrics.get("accuracy", -1) >= train.target_accuracy:
            self._end_reason = f"reached the target accuracy of {train.target_accuracy:g}"
        context.metrics = dict(metrics)
        self._fire(Event.ON_ROUND_END)
        self._end_reason = self._end_reason or context._stop_reason
        if self._end_reason is not None and not evaluated:
            metrics |= self._evaluate()
        self._metrics = metrics
        counts = {"reports": tally.reports, "failed": tally.failed, "version": self._model.version}
        row = {"round": round, "wall_s": self._wall_s(), "virtual_s": self._rounds.clock_s, **metrics, **counts}
        with self._journal.scope(round):
            self._journal.round(row, of=train.rounds)
        return row

    def _wall_s(self) -> float:
        return round(time.monotonic() - self._began_at, 4)

    def _fire(self, event: Event) -> None:
        if self._callbacks:
            round = self._context.round
            with self._journal.scope(round), seeds.seeded(self._config.seed, event.value, round):
                self._callbacks.fire(event, self._context)

    def _announce(self) -> None:
        self._callbacks.announce(self._model.version, lambda: self._layout.state_dict(self._model.weights))

    def _evaluate(self) -> dict[str, float]:
        version, rows = self._model.published(self._model.version), self._data.test_rows
        spans = [(start, min(start + _EVALUATION_ROWS, rows)) for start in range(0, rows, _EVALUATION_ROWS)]
        waits = [self._executor.evaluate(version, *span) for span in spans]
        sums = [self._await_evaluation(wait, version, span) for wait, span in zip(waits, spans, strict=True)]
        if not sums:
            return {}
        metrics = {"loss": sum(loss for loss, _ in sums) / rows}
        return metrics if sums[0][1] is None else {"accuracy": sum(right for _, right in sums) / rows} | metrics

    def _await_evaluation(self, wait: Callable[[], Any], version: Version, span: tuple[int, int]) -> Any:
        for retries_left in range(self._config.clients.retries, -1, -1):
            try:
                return wait()
            except StubError as error:
                if not retries_left or not isinstance(error, StubDied):
                    raise RunError(f"the model cannot be evaluated: {error}") from error
                wait = self._executor.evaluate(version, *span)

    def _model_copy(self) -> nn.Module:
        if self._copy is None:
            with seeds.borrowed():  # So that a callback's draws do not depend on whether it is the first to look.
                self._copy = self._parts.model(self._data.first_batch[0].shape[1:], self._data.outputs)
        self._copy.load_state_dict(self._layout.state_dict(self._model.weights))
        return self._copy

    def _checkpoint(self) -> None:
        if self._checkpoints.last_round == self._round:
            return
        began_at = time.monotonic()
        state = {
            "round": self._round,
            "wall_s": self._wall_s(),
            "metrics": self._metrics,
            "end_reason": self._end_reason,
            "tables": self._journal.sync(),
            "model": self._model.state_dict(),
            "rounds": self._rounds.state_dict(),
            "callbacks": self._callbacks.state_dict(),
        }
        self._checkpoints.save(self._round, state, self._ledger, began_at=began_at)

    def _restore(self, saved: Mapping[str, Any]) -> None:
        self._round, self._metrics, self._end_reason = saved["round"], saved["metrics"], saved["end_reason"]
        self._began_at -= saved["wall_s"]
        self._model.load_state_dict(saved["model"])
        self._rounds.load_state_dict(saved["rounds"])
        self._ledger.load_state_dict(saved["ledger"])
        if unsaved := self._model.strategy._unsaved():
            self._journal.log.warning(
                "checkpoints do not hold the strategy's %s: override state_dict and load_state_dict to resume exactly",
                ", ".join(unsaved),
            )

    def _conclude(self, folder: RunFolder, *, finished: bool) -> Result:
        path = folder.path / "model.safetensors"
        x, data = self._data.first_batch[0], self._data
        facts = {"input_shape": x.shape[1:], "input_dtype": x.dtype.name, "scale": data.scale, "outputs": data.outputs}
        names = {"class_names": data.class_names, "feature_names": data.feature_names}
        facts |= data.scalings | {key: value for key, value in names.items() if value}
        _storage.save_weights(path, self._layout.state_dict(self._model.weights), facts)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        loss = self._metrics.get("loss")
        result = Result(
            out=folder.path,
            rounds=self._round,
            accuracy=self._metrics.get("accuracy"),
            loss=loss if loss is not None and math.isfinite(loss) else None,
            weights_sha256=digest,
            virtual_s=self._rounds.clock_s,
            wall_s=self._wall_s(),
            finished=finished,
            reason=(self._end_reason or "ran every round") if finished else "was asked to stop",
        )
        summary = {name: value for name, value in asdict(result).items() if name != "out"}
        write_json(folder.path / "summary.json", {"format": FORMAT, **summary})
        self._journal.log.info(
            "the run %s after round %d: %s", "ended" if finished else "stopped", result.rounds, result.reason
        )
        return result
