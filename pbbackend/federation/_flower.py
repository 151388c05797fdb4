"""The settings of a run whose clients are Flower's. They bring their own data and their own training loop."""

from collections.abc import Collection

from pbbackend._runfolder.settings import by_dotted_key
from pbbackend.config import Config
from pbbackend.config.paths import FROM_FLOWER
from pbbackend.errors import ConfigError

_LOADS = "loads its own data. For a test set on the server, score context.model in a callback"
_TRAINS = "has its own training loop. Give it settings in flower.run_config or flower.fit_config"
_SCORES = "scores itself, in its evaluate"
# What has no effect with Flower clients, and why: arguments of Federation, and config keys by how they start.
_UNUSED = {
    _LOADS: ("data=", "collate=", "data.", "tracking.images", "link.min_compute", "link.max_compute"),
    _TRAINS: (
        *("client=", "loss=", "optimizer=", "client_callbacks=", "clients.class", "clients.callbacks"),
        *("train.epochs", "train.batch_size", "train.loss", "train.optimizer", "train.lr", "train.warmup_rounds"),
        *("train.momentum", "train.weight_decay", "runtime.device"),
    ),
    _SCORES: ("metrics=", "clients.do_test", "clients.test_partition"),
}
_CORRECTIONS = {
    "fedprox": 'use "fedavg", and send mu to a client that adds the term, as flower.fit_config = {proximal_mu = 0.01}',
    "fedasync": "set strategy.rho = 0",
    "scaffold": "use a pbbackend.training.Client",
}


def is_flower(config: Config, passed: Collection[str]) -> bool:
    return "flower" in passed or config.flower.client is not None


def settle_config(config: Config, passed: Collection[str]) -> Config:
    """Names the Flower clients as the source of what they bring. Raises ConfigError for a setting without effect."""
    defaults, settings = by_dotted_key(Config().to_dict()), by_dotted_key(config.to_dict())
    given = [key for key, value in settings.items() if value not in (defaults.get(key), FROM_FLOWER)]
    given += [f"{name}=" for name in passed]
    if not is_flower(config, passed):
        for key in (key for key in given if key.startswith(("flower.", "on_fit_config_fn=", "on_evaluate_config_fn="))):
            raise ConfigError(f"{key} is set, but there is no Flower client: set flower.client, or pass flower=")
        return config
    for why, starts in _UNUSED.items():
        for key in (key for key in given if key.startswith(starts)):
            raise ConfigError(f"{key} is set, but a Flower client {why}")
    _check_strategy(config, passed)
    if not config.flower.fraction_evaluate:
        wanted = "train.target_accuracy", "train.patience", "flower.evaluate_config", "flower.on_evaluate_config_fn"
        for key in (key for key in given if key in (*wanted, "on_evaluate_config_fn=")):
            raise ConfigError(f"{key} is set, but flower.fraction_evaluate is 0, so no client evaluates")
    update = {"data": config.data.model_copy(update={"source": FROM_FLOWER})}
    if "model" in passed or ":" in config.model.name:
        return config.model_copy(update=update)
    if config.privacy.is_on:
        raise ConfigError("[privacy] needs model= or model.name: a client's get_parameters may depend on its data")
    for key in (key for key in given if key in ("model.name", "model.args")):
        raise ConfigError(f"{key} is set, but a Flower client's model is its own: set model.name to its code, or unset")
    return config.model_copy(update=update | {"model": config.model.model_copy(update={"name": FROM_FLOWER})})


def _check_strategy(config: Config, passed: Collection[str]) -> None:
    """Any other strategy that corrects gradients is refused at its first task."""
    strategy = config.strategy
    if "strategy" not in passed and strategy.name in _CORRECTIONS and 0 not in (strategy.mu, strategy.rho):
        raise ConfigError(
            f'strategy.name is "{strategy.name}", whose term in the gradients cannot reach a Flower client\'s own '
            f"loop: {_CORRECTIONS[strategy.name]}"
        )
