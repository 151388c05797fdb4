"""A stub runs its own `atexit` functions, and not those that it inherits from the fork server."""

import atexit

# Their exit functions flush the handlers and end the children of whichever process runs them.
_PER_PROCESS_MODULES = ("logging", "multiprocessing.util")


class _AnySharedCleanup:
    """Equal to every other exit function. `atexit.unregister` removes all that are equal to its argument."""

    def __eq__(self, function: object) -> bool:
        return getattr(function, "__module__", None) not in _PER_PROCESS_MODULES

    def __call__(self) -> None:
        """`atexit.unregister` is declared to take a callable."""


def drop_inherited() -> None:
    """A preloaded module's exit function could destroy what the other stubs still use."""
    atexit.unregister(_AnySharedCleanup())


def run() -> None:
    # No public function does this. The interpreter's own exit does, but first waits for every thread that is not a
    # daemon, so one such thread in a worker would hold `close` until its deadline and the functions would never run.
    atexit._run_exitfuncs()
