"""Random lenses, in the layout of a lens artifact."""

import json
import tempfile

import numpy as np
from safetensors.numpy import save_file

from tests.tiny import WIDTH


def make_lens_arrays(layers, seed=0, width=WIDTH, bias=False, vocabulary=0):
    """Strongly asymmetric matrices and, given a `vocabulary` size, a permutation of tokens."""
    rng, arrays = np.random.default_rng(seed), {}
    for layer in layers:
        matrix = 0.6 * np.eye(width) + rng.normal(0, 0.7 / width**0.5, (width, width))
        arrays[f"J/{layer}"] = matrix.astype(np.float32)
        if bias:
            arrays[f"bias/{layer}"] = rng.normal(0, 0.5, width).astype(np.float32)
    return arrays | ({"permutation": rng.permutation(vocabulary)} if vocabulary else {})


def upload_lens(upload, arrays, **info):
    """Store the lens with `upload`, which is `lab.upload`, and return its artifact id."""
    layers = sorted(int(key[2:]) for key in arrays if key.startswith("J/"))
    info = {"layers": layers, "width": len(arrays[f"J/{layers[0]}"]), **info}
    with tempfile.TemporaryDirectory() as directory:
        save_file(arrays, f"{directory}/lens.safetensors", {"lens": json.dumps(info)})
        return upload(f"{directory}/lens.safetensors")
