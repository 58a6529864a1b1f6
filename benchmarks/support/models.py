"""Random models of real shapes, for timings that the weights' values do not change."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from longrein.runtime.accelerator import default_device
from longrein.runtime.processes import torch_environment
from tests.support.models import write_model

SHAPE_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SHAPE_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
SMALL = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 8192}
SMALL |= {"num_attention_heads": 3, "num_key_value_heads": 1}
GPU = default_device().type != "cpu"


def random_llama(folder, shape):
    return write_model(Path(folder), head_dim=64, initializer_range=0.02, **shape)


def apart(function, *arguments):
    """In a process of its own, so that its memory is, with the environment that a rank of the trainer has."""
    os.environ.update(torch_environment(1))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
