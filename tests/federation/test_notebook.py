"""A run in a real Jupyter kernel, on real stubs."""

import pytest
from jupyter_client.manager import KernelManager

DEFINITIONS = """
import torch
from pbbackend.federation import Config, Federation

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, row):
        return {"features": torch.randn(2) + row % 2, "labels": row % 2}

class Net(torch.nn.Linear):
    def forward(self, features):
        return {"logits": super().forward(features)}

def run(executor):
    config = {"clients": {"total": 4}, "train": {"rounds": 3}, "runtime": {"executor": executor, "stubs": 2}}
    return Federation(Config.from_dict(config), out=executor, data=Noisy(), model=lambda: Net(2, 2)).run()
"""


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Returns what the cell showed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel()
    client = manager.client()
    client.start_channels()

    def run_cell(code):
        shown = []
        reply = client.execute_interactive(code, output_hook=lambda message: shown.append(message["content"]))
        assert reply["content"]["status"] == "ok", reply["content"]
        return shown

    try:
        client.wait_for_ready()
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cells_classes_train_on_stubs_as_they_do_inline_under_a_progress_bar(run_cell):
    run_cell(DEFINITIONS)
    trained = run_cell("on_stubs = run('stubs')")
    compared = run_cell("print(on_stubs.weights_sha256 == run('inline').weights_sha256)")
    bars = [each["data"]["text/html"] for each in trained if "data" in each]
    assert bars[0] == '<progress value="0" max="3"></progress> round 0/3'
    assert bars[-1].startswith('<progress value="3" max="3"></progress> round 3/3, accuracy ')
    assert "".join(each["text"] for each in compared if each.get("name") == "stdout") == "True\n"
