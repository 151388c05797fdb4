"""Lets a command that owns its process import torch once, for itself and its stubs."""

import contextlib

from pbbackend._util.stub_variables import stub_variables
from pbbackend.config import Config
from pbbackend.config.paths import names_code
from pbbackend.federation.executors import PoolSettings
from pbbackend.pool.early_fork import forking_early


def can_share(config: Config) -> bool:
    """Not if the server runs users' code, which would find numpy and torch with one thread, and give other bits."""
    sources = filter(None, [config.data.source, config.data.test])
    names = config.strategy.name, config.clients.selection, config.train.lr_schedule, *config.train.callbacks
    return config.runtime.executor == "stubs" and not any(map(names_code, sources)) and ":" not in "".join(names)


def sharing_imports(config: Config) -> contextlib.AbstractContextManager[None]:
    """Inside, the stubs of a run of this config descend from a fork of this process.

    The process must have started with `stub_variables`, and have run no user's code.
    """
    return forking_early(PoolSettings.of(config, {}).preload, stub_variables())
