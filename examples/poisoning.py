"""The clients of poisoning.toml."""

from pbbackend.training import Client

STRENGTH = 5


class Poisoner(Client):
    """Every fifth client trains as the others do, and then sends the opposite change, five times as large."""

    def train(self, reg=None):
        start = [parameter.detach().clone() for parameter in self.model.parameters()]
        super().train(reg)
        if self.client_id % 5 == 0:
            for parameter, before in zip(self.model.parameters(), start, strict=True):
                parameter.data.copy_(before - STRENGTH * (parameter.data - before))
