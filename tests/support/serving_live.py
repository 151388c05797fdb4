"""A worker whose answer shows which weights it came from."""

import os

from torch import nn

from pbbackend.serving import load_version


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(200), nn.Linear(200, 200))


class Inspector:
    def __init__(self) -> None:
        self.model = make_model()

    def inspect(self, published: object) -> tuple[int, float, float]:
        """The version, and the least and the greatest of all the weights."""
        version = load_version(self.model, published)
        tensors = self.model.state_dict().values()
        return version, min(float(each.min()) for each in tensors), max(float(each.max()) for each in tensors)

    def arenas(self) -> int:
        return count_arenas()

    def die(self, published: object) -> None:
        os._exit(1)


def count_arenas() -> int:
    """How many arenas this process has open or mapped."""
    with open("/proc/self/maps") as maps:
        inodes = {int(line.split()[4]) for line in maps if "pbbackend-arena" in line}
    with os.scandir("/proc/self/fd") as entries:
        for entry in entries:
            try:
                if "pbbackend-arena" in os.readlink(entry):
                    inodes.add(os.stat(entry).st_ino)
            except FileNotFoundError:
                pass
    return len(inodes)
