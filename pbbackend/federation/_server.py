"""The server's loop: rounds, evaluation, callbacks and checkpoints, and the files that end a run."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from pbbackend._runfolder.checkpoints import Checkpoint
from pbbackend._runfolder.folder import RunFolder
from pbbackend._runfolder.model_file import ModelInfo, write_local, write_model
from pbbackend._runfolder.tables import HISTORY, MEASURES, RoundRow
from pbbackend._util.addresses import hide_in_text
from pbbackend._util.nested_passwords import with_hidden_passwords
from pbbackend.config import Config
from pbbackend.federation._best_model import BestModel
from pbbackend.federation._checkpoints import Checkpoints
from pbbackend.federation._client_store import ClientStore
from pbbackend.federation._flower_scores import FlowerScores
from pbbackend.federation._global_model import GlobalModel
from pbbackend.federation._history_writer import HistoryWriter
from pbbackend.federation._result import Result
from pbbackend.federation._rounds import Rounds
from pbbackend.federation._schedule import Schedule
from pbbackend.federation._scorer import Scorer
from pbbackend.federation._server_events import ServerEvents
from pbbackend.federation._unused import check_own_optimizers
from pbbackend.federation.executors import Stopped
from pbbackend.federation.observer import Observer
from pbbackend.training import Event
from pbbackend.training.callbacks import Callbacks
from pbbackend.training.metrics import reported_numbers


class Server:
    """`Setup.open` makes one."""

    def __init__(
        self,
        config: Config,
        *,
        folder: RunFolder,
        model: GlobalModel,
        model_info: ModelInfo,
        clients: ClientStore,
        rounds: Rounds,
        schedule: Schedule,
        scorer: Scorer,
        flower_scores: FlowerScores | None,
        best: BestModel,
        callbacks: Callbacks,
        events: ServerEvents,
        history: HistoryWriter,
        checkpoints: Checkpoints,
        should_stop: Callable[[], bool],
        scores_first_weights: bool,
        began_at: float,
    ) -> None:
        self._config, self._folder, self._model, self._model_info = config, folder, model, model_info
        self._clients, self._rounds, self._schedule = clients, rounds, schedule
        self._scorer, self._flower_scores, self._best = scorer, flower_scores, best
        self._callbacks, self._events = callbacks, events
        self._history, self._log, self._checkpoints = history, history.log, checkpoints
        self._should_stop, self._scores_first_weights, self._began_at = should_stop, scores_first_weights, began_at
        self._round = 0
        self._metrics: dict[str, float] = {}
        self._end_reason: str | None = None  # Set if the run is to end before its last round.
        self._saved_callbacks: dict[str, Any] | None = None

    def run(self, observer: Observer) -> Result:
        try:
            finished = self._train(observer)
        except BaseException as error:
            self._events.context.exception = error
            self._events.fire(Event.ON_EXCEPTION)
            raise
        self._events.context.metrics = dict(self._metrics)
        self._events.fire(Event.ON_TRAIN_END)
        return self._write_results(finished=finished)

    def _train(self, observer: Observer) -> bool:
        """False if it was stopped."""
        self._events.start_training(self._round, self._saved_callbacks)
        while self._round < self._config.train.rounds and self._end_reason is None:
            if self._should_stop():
                self._checkpoint()
                return False
            try:
                if self._round == 0 and self._scores_first_weights:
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
        if self._flower_scores is not None:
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

    def restore(self, saved: Checkpoint) -> None:
        self._round, self._metrics, self._end_reason = saved["round"], saved["metrics"], saved["end_reason"]
        self._best.state, self._best.waited = saved.get("best"), saved.get("waited", 0)
        self._began_at -= saved["wall_s"]
        self._saved_callbacks = saved["callbacks"]
        self._model.load_state_dict(saved["model"])
        self._rounds.load_state_dict(saved["rounds"])

    def _write_results(self, *, finished: bool) -> Result:
        folder = self._folder
        if kept := folder.keep_later_model(self._round, finished=finished):
            self._log.warning("the model from before the resume may have trained longer, and is kept as %s", str(kept))
        if self._model.exchange.local_names:
            write_local(folder.path, self._clients.local_values())
        sha256 = write_model(folder.path, self._best.tensors(), self._model_info)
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
