"""Tensors that share memory, in the files that hold state and weights."""

import safetensors.torch
import torch

from pbbackend._runfolder import state_files


def test_views_of_one_vector_are_saved_whole_and_copied_only_where_they_overlap(tmp_path, monkeypatch):
    vector = torch.arange(12.0)
    apart = {"first": vector[:4].view(2, 2), "second": vector[4:10], "last": vector[11]}
    others = {"tied": vector[:4], "inside": vector[5:7], "across": vector[8:], "empty": vector[3:3], "odd": vector[::2]}
    written = {}
    save_file = safetensors.torch.save_file
    monkeypatch.setattr(
        safetensors.torch, "save_file", lambda tensors, *rest: (written.update(tensors), save_file(tensors, *rest))
    )
    state_files.save_weights(tmp_path / "weights", apart | others)
    assert [written[name].data_ptr() for name in apart] == [tensor.data_ptr() for tensor in apart.values()]

    state_files.save(tmp_path / "state", apart | others)
    for loaded in state_files.load_weights(tmp_path / "weights"), state_files.load(tmp_path / "state")[0]:
        torch.testing.assert_close(loaded, apart | others, rtol=0, atol=0)
