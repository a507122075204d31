"""Writes a checkpoint of any size with random weights, for timing and for soaks.

The tensors are those that Laneway's graph names, so this cannot check an architecture.
"""

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from laneway_engine.models import graph_for
from tests.support import tiny


def write(config, folder):
    rng, graph, tensors = np.random.default_rng(0), graph_for(config), {}

    def add(name, shape, mean=0):
        values = mean + rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        tensors[name] = values.astype(ml_dtypes.bfloat16)

    for vector in graph.vectors:
        add(vector.name, vector.shape, -3 if "A_log" in vector.name else 1 - vector.offset)
    for matrix in graph.matrices:
        for module, rows in matrix.parts:
            for expert in range(matrix.experts or 1):
                name = module.replace(".experts.", f".experts.{expert}.")
                add(f"{name}.weight", (rows, matrix.columns))
                if matrix.bias:
                    add(f"{name}.bias", (rows,))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    tiny.write_json(folder / "config.json", config)
    return folder
