"""What the start-up hook runs. Importing pbbackend has already installed it for `logging`."""


def start() -> None:
    pass
