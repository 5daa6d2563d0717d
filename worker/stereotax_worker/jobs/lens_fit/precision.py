"""Selects the dtype of a fit: the model's own, unless its gradients are inaccurate in it.

With very large attention scores, as in Pythia-70m, a Jacobian in 16 bits is mostly rounding error.
"""

import numpy as np
import torch

from stereotax_data.passages import read_reference_passages
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.overflow import StateOverflowError
from stereotax_worker.jobs.lens_fit.jacobian import compute_jacobian_rows
from stereotax_worker.tensor_ops.resumable import Resumable

_MAX_ERROR = 0.1
"""Of one text's Jacobian, relative to its norm. Those of two texts differ by about 1."""
_TOKEN_COUNT = 48
_ROW_COUNT = 4


def select_fit_dtype(model: LanguageModel) -> Resumable[str]:
    """The dtype is selected once for a loaded model, and does not depend on a fit's texts."""
    if model.fit_dtype is None:
        is_accurate = model.info.dtype == "float32" or (yield from _is_accurate(model))
        model.fit_dtype = model.info.dtype if is_accurate else "float32"
    return model.fit_dtype


def _is_accurate(model: LanguageModel) -> Resumable[bool]:
    """Compare a few rows of every layer's Jacobian, in the model's dtype and in float32."""
    encoding = model.tokenizer.encode(read_reference_passages()[0], add_special_tokens=True)
    token_ids = np.array(encoding.ids[: min(_TOKEN_COUNT, model.info.context)])
    layers, rows = range(model.info.n_layers - 1), range(_ROW_COUNT)
    arguments = model, token_ids % model.info.vocab_size, len(token_ids) // 3, layers, rows
    try:
        actual = yield from compute_jacobian_rows(*arguments, model.adapter.dtype)
        expected = yield from compute_jacobian_rows(*arguments, torch.float32)
    except StateOverflowError:
        return False
    errors = (actual - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
    return bool(errors.max() <= _MAX_ERROR)
