"""Makes the parts of a run's server, and joins them up."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

from pbbackend._runfolder.folder import RunFolder
from pbbackend._runfolder.labels import write_labels
from pbbackend._util import seeds
from pbbackend._util.nested_passwords import with_passwords_from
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
from pbbackend.federation._rounds import Rounds
from pbbackend.federation._saved_weights import start_from_weights
from pbbackend.federation._schedule import Schedule
from pbbackend.federation._scorer import Scorer
from pbbackend.federation._selection import Selection
from pbbackend.federation._server import Server
from pbbackend.federation._server_components import make_callbacks, make_selection, make_strategy
from pbbackend.federation._server_events import ServerEvents
from pbbackend.federation._server_part import note_start, overrides, unsaved_attributes
from pbbackend.federation._strategy import Strategy
from pbbackend.federation._tasks import Tasks
from pbbackend.federation.executors import Executor
from pbbackend.federation.privacy import Privacy
from pbbackend.federation.transforms import transforms_for
from pbbackend.log import LogHub
from pbbackend.training.components import Components
from pbbackend.training.exchange import Exchange
from pbbackend.training.task import EngineChoice


class Setup:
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

    def continue_format_1(self) -> None:
        """For a run that the first release began, which is to end with that release's weights and tables."""
        self.exchange.singular_vectors.clear()
        self._counts_bytes = False

    @contextlib.contextmanager
    def open(self, folder: RunFolder, hub: LogHub, *, resume: bool) -> Iterator[Server]:
        """A server that stands at the newest checkpoint, or at the start. Its files are open inside the block."""
        config, model = self._config, self._model
        self._log = log = hub.get_logger("pbbackend.federation")
        self._clients = clients = ClientStore(config.clients.total, folder.path)
        scorer = self._make_scorer()
        checkpoints = Checkpoints(folder.path, config, clients, model, log=log)
        saved = checkpoints.load_newest() if resume else None
        if saved is not None:
            parts = model.strategy, self._selection, *self._callbacks
            saved = with_passwords_from(saved, list(map(vars, parts)))
        if model.keeps_initial:
            self._executor.share_initial()
        with contextlib.closing(model), contextlib.ExitStack() as stack:
            if model.privacy:
                stack.enter_context(model.privacy.running(folder.path, log, has_checkpoint=bool(saved)))
            is_asynchronous, sizes = model.strategy.buffer is not None, saved["tables"] if saved else None
            history = HistoryWriter(
                folder.path, hub, is_asynchronous=is_asynchronous, counts_bytes=self._counts_bytes, sizes=sizes
            )
            stack.callback(history.close)
            self._events.open(folder.path, history)
            server = Server(
                config,
                folder=folder,
                model=model,
                model_info=self._data.model_info,
                clients=clients,
                rounds=self._make_rounds(history, stack),
                schedule=self._schedule,
                scorer=scorer,
                flower_scores=FlowerScores(config, self._executor, clients, log)
                if self._components.has_flower
                else None,
                best=BestModel(config, model, clients, has_validation=self._data.val_rows > 0),
                callbacks=self._callbacks,
                events=self._events,
                history=history,
                checkpoints=checkpoints,
                should_stop=self._executor.should_stop,
                scores_first_weights=self.first_weights is not None,
                began_at=self._began_at,
            )
            after_round = saved["round"] if saved else 0
            record_start(folder.path, model.strategy, after_round=after_round, log=log)
            if saved is not None:
                server.restore(saved)
                self._warn_of_unsaved()
            folder.mark_running()
            if not self._components.has_flower:
                write_labels(folder.path, *label_mix(config, self._data, self._executor.data.view()["train_y"]))
            if resume:
                history.add_resume(after_round)
            self._log_start()
            yield server

    def _make_scorer(self) -> Scorer:
        reader = ScoreReader(self._components.metrics, seed=self._config.seed, log=self._log)
        retries, clients = self._config.clients.retries, self._clients if self.exchange.local_names else None
        return Scorer(self._executor, self._data, reader, clients, retries=retries, engine=self.engine)

    def _make_rounds(self, history: HistoryWriter, stack: contextlib.ExitStack) -> Rounds:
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
            history=history,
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

    def _warn_of_unsaved(self) -> None:
        for part, base in (self._model.strategy, Strategy), (self._selection, Selection):
            if unsaved := unsaved_attributes(part, base):
                self._log.warning(
                    "checkpoints do not hold the %s's %s: override state_dict and load_state_dict to resume exactly",
                    *(base.__name__.lower(), ", ".join(unsaved)),
                )
