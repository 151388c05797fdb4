"""The server's loop: rounds, evaluation, callbacks and checkpoints, and the files that end a run."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from pbbackend._runfolder.checkpoints import Checkpoint
from pbbackend._runfolder.folder import RunFolder
from pbbackend._runfolder.labels import write_labels
from pbbackend._runfolder.model_file import write_local, write_model
from pbbackend._runfolder.tables import HISTORY, MEASURES, RoundRow
from pbbackend._util import seeds
from pbbackend._util.addresses import hide_in_text
from pbbackend._util.nested_passwords import with_hidden_passwords, with_passwords_from
from pbbackend._util.wording import shorten
from pbbackend.config import Config
from pbbackend.federation._assignments import Assigner
from pbbackend.federation._best_model import BestModel
from pbbackend.federation._checkpoints import Checkpoints
from pbbackend.federation._chooser import Chooser
from pbbackend.federation._client_store import ClientStore
from pbbackend.federation._clock import Links, Population
from pbbackend.federation._data_info import DataInfo
from pbbackend.federation._environment import record_start
from pbbackend.federation._evaluation import ScoreReader
from pbbackend.federation._flower_scores import FlowerScores
from pbbackend.federation._global_model import GlobalModel
from pbbackend.federation._history_writer import HistoryWriter
from pbbackend.federation._label_mix import label_mix
from pbbackend.federation._result import Result
from pbbackend.federation._rounds import Rounds
from pbbackend.federation._saved_weights import start_from_weights
from pbbackend.federation._schedule import Schedule
from pbbackend.federation._scorer import Scorer
from pbbackend.federation._selection import Selection
from pbbackend.federation._server_components import make_callbacks, make_selection, make_strategy
from pbbackend.federation._server_events import ServerEvents
from pbbackend.federation._server_part import note_start, overrides, unsaved_attributes
from pbbackend.federation._strategy import Strategy
from pbbackend.federation._tasks import Tasks
from pbbackend.federation._unused import check_own_optimizers
from pbbackend.federation.executors import Executor, Stopped
from pbbackend.federation.observer import Observer
from pbbackend.federation.privacy import Privacy
from pbbackend.federation.transforms import transforms_for
from pbbackend.log import LogHub
from pbbackend.training import Event
from pbbackend.training.components import Components
from pbbackend.training.exchange import Exchange
from pbbackend.training.metrics import reported_numbers
from pbbackend.training.task import EngineChoice


class Server:
    """Whatever can fail for a bad setting happens in `__init__`, while the run's folder can still be removed."""

    def __init__(
        self,
        config: Config,
        given: Mapping[str, Any],
        *,
        executor: Executor,
        data: DataInfo,
        built: Callable[[], Any],
        began_at: float,
    ) -> None:
        """`built` waits until a stub has built the model, and returns what `Runner.build` does."""
        self._config = config
        self._executor = executor
        self._data = data
        self._began_at = began_at
        self._components = Components(config, given)
        with seeds.seeded(config.seed, "server"):
            self._callbacks = make_callbacks(config, list(given.get("callbacks", ())), has_validation=data.val_rows > 0)
            if not self._components.began_in_format_1:
                self._callbacks.check_side(in_clients=False)
            strategy = make_strategy(
                config, given.get("strategy"), began_in_format_1=self._components.began_in_format_1
            )
            self._selection = make_selection(config, given.get("selection"), strategy)
        self.strategy_chooses = overrides(strategy, Strategy, "choose_clients")
        self._schedule = Schedule(config)
        executor.start()
        exchange, engine, takes_float64 = built()
        self._data = data.for_float64_model() if takes_float64 else data
        self.exchange, self.engine = Exchange.from_message(exchange), EngineChoice(*engine)
        self.first_weights = start_from_weights(config, executor.initial, self.exchange, data.model_info)
        self._model = GlobalModel(executor.initial, self.exchange, strategy, seed=config.seed)
        self._events = ServerEvents(
            config, self._callbacks, components=self._components, data=self._data, model=self._model
        )
        strategy._run_exchange = self.exchange
        with self._model.seeded("strategy.start", 0):
            strategy.start(self._model.weights.parameters, config)
        if config.privacy.is_on:  # After `start`, which may set what is checked.
            self._selection = self._model.privacy = Privacy(
                config,
                given,
                strategy=strategy,
                callbacks=self._callbacks,
                exchange=self.exchange,
                data=data.model_info,
            )
        with seeds.seeded(config.seed, "selection.start"):
            self._selection.start(self._model.weights.parameters, config)
        for part in strategy, self._selection:
            note_start(part, self._model.weights.parameters)
        self._counts_bytes = True
        self._round = 0
        self._metrics: dict[str, float] = {}
        self._end_reason: str | None = None  # Set if the run is to end before its last round.

    def continue_format_1(self) -> None:
        """For a run that the first release began, which is to end with that release's weights and tables."""
        self.exchange.singular_vectors.clear()
        self._counts_bytes = False

    def run(self, folder: RunFolder, hub: LogHub, observer: Observer, *, resume: bool) -> Result:
        config = self._config
        self._log = hub.get_logger("pbbackend.federation")
        self._clients = ClientStore(config.clients.total, folder.path)
        self._scorer = self._make_scorer()
        self._flower_scores = FlowerScores(config, self._executor, self._clients, self._log)
        self._best = BestModel(config, self._model, self._clients, has_validation=self._data.val_rows > 0)
        self._checkpoints = Checkpoints(folder.path, config, self._clients, self._model, log=self._log)
        saved = self._checkpoints.load_newest() if resume else None
        if saved is not None:
            parts = self._model.strategy, self._selection, *self._callbacks
            saved = with_passwords_from(saved, list(map(vars, parts)))
        if self._model.keeps_initial:
            self._executor.share_initial()
        with contextlib.closing(self._model), contextlib.ExitStack() as stack:
            if self._model.privacy:
                stack.enter_context(self._model.privacy.running(folder.path, self._log, has_checkpoint=bool(saved)))
            is_asynchronous, sizes = self._model.strategy.buffer is not None, saved["tables"] if saved else None
            self._history = HistoryWriter(
                folder.path, hub, is_asynchronous=is_asynchronous, counts_bytes=self._counts_bytes, sizes=sizes
            )
            stack.callback(self._history.close)
            self._events.open(folder.path, self._history)
            self._rounds = self._make_rounds(stack)
            record_start(folder.path, self._model.strategy, after_round=saved["round"] if saved else 0, log=self._log)
            if saved is not None:
                self._restore(saved)
            folder.mark_running()
            if not self._components.has_flower:
                write_labels(folder.path, *label_mix(config, self._data, self._executor.data.view()["train_y"]))
            if resume:
                self._history.add_resume(self._round)
            self._log_start()
            try:
                finished = self._train(saved, observer)
            except BaseException as error:
                self._events.context.exception = error
                self._events.fire(Event.ON_EXCEPTION)
                raise
            self._events.context.metrics = dict(self._metrics)
            self._events.fire(Event.ON_TRAIN_END)
            return self._write_results(folder, finished=finished)

    def _make_scorer(self) -> Scorer:
        reader = ScoreReader(self._components.metrics, seed=self._config.seed, log=self._log)
        retries, clients = self._config.clients.retries, self._clients if self.exchange.local_names else None
        return Scorer(self._executor, self._data, reader, clients, retries=retries, engine=self.engine)

    def _make_rounds(self, stack: contextlib.ExitStack) -> Rounds:
        config, split, model_bytes = self._config, self._data.split, self.exchange.model_bytes
        transforms = transforms_for(config)
        if self._model.privacy:
            transforms.append(self._model.privacy.clip)  # Last, since compression can lengthen an update.
        upload_bytes = reduce(lambda size, each: each.upload_bytes(size, self.exchange), transforms, model_bytes)
        links = Links(config, model_bytes=model_bytes, upload_bytes=upload_bytes)
        assigner = Assigner(
            config,
            executor=self._executor,
            model=self._model,
            split=split,
            links=links,
            schedule=self._schedule,
            clients=self._clients,
            transforms=transforms,
            upload_bytes=upload_bytes,
            cohort_size=self.engine.cohort_size,
            log=self._log,
        )
        stack.callback(assigner.close)
        chooser = Chooser(
            config,
            self._selection,
            model=self._model,
            clients=self._clients,
            population=Population(config.clients.total, split, links),
            outputs=self._data.model_info.outputs,
        )
        tasks = Tasks(config, model=self._model, split=split, links=links)
        return Rounds(
            config,
            model=self._model,
            tasks=tasks,
            assigner=assigner,
            chooser=chooser,
            clients=self._clients,
            history=self._history,
        )

    def _log_start(self) -> None:
        clients = self._config.clients
        self._log.info(
            "%s on %d clients, %d a round, with %d parameters and %d workers",
            *(type(self._model.strategy).__name__, clients.total, clients.per_round),
            *(self._model.weights.parameters.numel(), self._executor.workers),
        )
        self._log.info("%s", self.engine.describe())
        if names := self._data.model_info.class_names:
            self._log.info("the %d classes are %s", len(names), shorten(", ".join(names)))
        self._callbacks.warn_of_unused(self._log, in_clients=False)

    def _train(self, saved: Checkpoint | None, observer: Observer) -> bool:
        """False if it was stopped."""
        self._events.start_training(self._round, None if saved is None else saved["callbacks"])
        while self._round < self._config.train.rounds and self._end_reason is None:
            if self._executor.should_stop():
                self._checkpoint()
                return False
            try:
                if self._round == 0 and self.first_weights is not None:
                    observer.on_round(self._score_first_weights())
                observer.on_round(self._run_round(self._round + 1))
            except Stopped:
                return False
            if self._checkpoints.is_due(self._round):
                self._checkpoint()
        self._checkpoint()
        return True

    def _score_first_weights(self) -> RoundRow:
        self._metrics = self._evaluate()
        self._best.consider(0, self._metrics)
        return self._add_row(0, 0)

    def _run_round(self, round: int) -> RoundRow:
        train, context = self._config.train, self._events.context
        context.round = context.global_step = round
        context.metrics = {}
        self._events.fire(Event.ON_ROUND_START)
        from_callbacks = context.metrics
        version = self._model.version
        try:
            totals = self._rounds.run(round)
            self._schedule.check_followed(totals.rates)
            if round == 1:
                check_own_optimizers(self._config, totals.dropped)
            self._round = round
            evaluated = round % train.eval_every == 0 or round == train.rounds
            scores = self._start_evaluation() if evaluated else dict
            if self._is_sure_to_go_on(evaluated=evaluated) and self._rounds.can_begin_early:
                self._rounds.begin_early(round + 1)
        finally:
            self._rounds.record(round)
            if self._model.version != version:
                self._metrics = {}  # They were those of other weights.
        metrics = ({} if totals.train_loss is None else {"train_loss": totals.train_loss}) | scores()
        self._end_reason = self._best.reason_to_end(metrics)
        metrics |= self._history.take_client_spreads()
        if privacy := self._model.privacy:
            metrics = privacy.with_epsilon(metrics, self._model.version)
        context.metrics = {**from_callbacks, **metrics}
        self._events.fire(Event.ON_ROUND_END)
        added = {name: value for name, value in context.metrics.items() if value is not metrics.get(name)}
        added = HISTORY.with_free_names(reported_numbers(added, source="context.metrics", log=self._log))
        metrics |= self._scorer.with_free_names(added)
        if privacy:
            privacy.refuse_stop(context.stop_reason)
            metrics = privacy.with_epsilon(metrics, self._model.version)  # A callback may have set the name.
        self._end_reason = self._end_reason or context.stop_reason
        if self._end_reason is not None and not evaluated:
            metrics |= self._evaluate()
        self._metrics = metrics
        if evaluated or self._end_reason is not None:
            out_of_patience = self._best.consider(round, metrics)
            self._end_reason = self._end_reason or out_of_patience
        return self._add_row(totals.reports, totals.failed)

    def _is_sure_to_go_on(self, *, evaluated: bool) -> bool:
        """Whether the next round follows this one, with no callback and no promised checkpoint between them."""
        train = self._config.train
        may_end = evaluated and (train.target_accuracy is not None or train.patience is not None)
        every = self._config.checkpoint.every
        is_between = self._callbacks or (every is not None and self._round % every == 0)
        return self._round < train.rounds and not may_end and not is_between

    def _add_row(self, reports: int, failed: int) -> RoundRow:
        accuracy, loss, train_loss = map(self._metrics.get, MEASURES)
        counts = reports, failed, self._model.version
        row = RoundRow(self._round, self._wall_s(), self._rounds.clock_s, accuracy, loss, train_loss, *counts)
        row = row._replace(metrics=_without_fixed_columns(self._metrics))
        self._history.add_round(row, of=self._config.train.rounds)
        return row

    def _wall_s(self) -> float:
        return round(time.monotonic() - self._began_at, 4)

    def _evaluate(self) -> dict[str, float]:
        return self._start_evaluation()()

    def _start_evaluation(self) -> Callable[[], dict[str, float]]:
        version = self._model.versions.shared(self._model.version)
        if self._components.has_flower:
            return self._flower_scores.evaluate(version, self._round, self._rounds.busy).copy
        return self._scorer.start(version)

    def _checkpoint(self) -> None:
        if self._checkpoints.last_round == self._round:
            return
        began_at = time.monotonic()
        checkpoint = Checkpoint(
            round=self._round,
            wall_s=self._wall_s(),
            metrics=self._metrics,
            end_reason=self._end_reason,
            tables=self._history.sync(),
            model=self._model.state_dict(),
            rounds=self._rounds.state_dict(),
            callbacks=self._callbacks.state_dict(),
            ledger=self._clients.state_dict(),
            best=self._best.state,
            waited=self._best.waited,
        )
        self._checkpoints.save(with_hidden_passwords(checkpoint), began_at=began_at)

    def _restore(self, saved: Checkpoint) -> None:
        self._round, self._metrics, self._end_reason = saved["round"], saved["metrics"], saved["end_reason"]
        self._best.state, self._best.waited = saved.get("best"), saved.get("waited", 0)
        self._began_at -= saved["wall_s"]
        self._model.load_state_dict(saved["model"])
        self._rounds.load_state_dict(saved["rounds"])
        for part, base in (self._model.strategy, Strategy), (self._selection, Selection):
            if unsaved := unsaved_attributes(part, base):
                self._log.warning(
                    "checkpoints do not hold the %s's %s: override state_dict and load_state_dict to resume exactly",
                    *(base.__name__.lower(), ", ".join(unsaved)),
                )

    def _write_results(self, folder: RunFolder, *, finished: bool) -> Result:
        if kept := folder.keep_later_model(self._round, finished=finished):
            self._log.warning("the model from before the resume may have trained longer, and is kept as %s", str(kept))
        if self.exchange.local_names:
            write_local(folder.path, self._clients.local_values())
        sha256 = write_model(folder.path, self._best.tensors(), self._data.model_info)
        best = self._best.state
        metrics = self._metrics if best is None else best["metrics"]
        loss = metrics.get("loss")
        result = Result(
            out=folder.path,
            rounds=self._round,
            accuracy=metrics.get("accuracy"),
            loss=loss if loss is not None and math.isfinite(loss) else None,
            metrics=_without_fixed_columns(metrics),
            best_round=None if best is None else best["round"],
            epsilon=self._model.privacy.accountant.epsilon(self._model.version) if self._model.privacy else None,
            weights_sha256=sha256,
            virtual_s=self._rounds.clock_s,
            wall_s=self._wall_s(),
            finished=finished,
            reason=hide_in_text(self._end_reason or "ran every round") if finished else "was asked to stop",
        )
        folder.mark_ended(result)
        self._history.add_end(finished=finished)
        self._log.info("the run %s after round %d: %s", "ended" if finished else "stopped", self._round, result.reason)
        return result


def _without_fixed_columns(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if name not in MEASURES}
