"""An LSTM that predicts the next character. Each client has a topic of Python's help text, and its own test set."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import TensorDataset

from pbbackend.federation import Config, Federation

CLIENTS, WINDOW = ("assignment", "calls", "class", "import"), 32
CONFIG = Config.from_dict(
    {
        "clients": {"total": len(CLIENTS), "do_test": True},
        "train": {"rounds": 20, "batch_size": 16, "optimizer": "adam", "lr": 0.01},
    }
)


class CharLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(128, 16), nn.LSTM(16, 64, batch_first=True), nn.Linear(64, 128)

    def forward(self, characters):
        states, _ = self.lstm(self.embed(characters))
        return self.head(states).transpose(1, 2)  # Cross-entropy wants the classes second.


def windows(text):
    codes = torch.tensor(list(" ".join(text.split()).encode("ascii", "ignore")), dtype=torch.uint8)
    pieces = codes.unfold(0, WINDOW + 1, WINDOW)
    return TensorDataset(pieces[:, :-1], pieces[:, 1:])


def texts():
    cuts = {name: len(topics[name]) * 4 // 5 for name in CLIENTS}
    train = {name: windows(topics[name][:cut]) for name, cut in cuts.items()}
    return train, {name: windows(topics[name][cut:]) for name, cut in cuts.items()}


def run(config=CONFIG, out="runs/char_lstm"):
    return Federation(config, out=out, data=texts, model=CharLstm).run()


if __name__ == "__main__":
    print(f"accuracy {run().accuracy:.3f}")
