"""A config is the same whether it comes from the file or from `auto_complete_config`."""

import json

import pytest

from pbbackend.serving.triton._model_config import ModelConfig, with_defaults
from pbbackend.serving.triton.config import parse_config


@pytest.mark.parametrize("in_file", ["", "dynamic_batching {}", 'input { name: "x" }'])
def test_what_a_model_adds_has_every_default(in_file):
    config = ModelConfig(json.dumps(parse_config(in_file, name="m")))
    config.set_dynamic_batching()
    config.set_max_batch_size(4)
    config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [2], "optional": True})
    config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [3]})
    written = """
        max_batch_size: 4 dynamic_batching {}
        input { name: "x" data_type: TYPE_FP32 dims: 2 optional: true }
        output { name: "y" data_type: TYPE_FP32 dims: 3 }
    """
    assert with_defaults(config.as_dict()) == parse_config(written, name="m")
