"""The estimator by its definition, from every entry of the plain model's Jacobians."""

import numpy as np
import torch

from tests.reference.model import Hooks


def compute_jacobians(plain, text, max_tokens, skip_first):
    """[layers below the final one, width, width]"""
    token_ids = plain.tokenizer(text).input_ids[:max_tokens]
    valid_positions = range(skip_first, len(token_ids) - 1)
    width, last_layer = plain.widths["resid"], plain.n_layers - 1
    hooks = Hooks()
    offsets = torch.zeros(last_layer, len(token_ids), width, dtype=plain.dtype, requires_grad=True)
    for layer in range(last_layer):
        hooks.changes["resid", layer].append(lambda state, layer=layer: state.add_(offsets[layer]))
    target = plain.run(token_ids, hooks).states["resid", last_layer]

    total = torch.zeros(last_layer, width, width, dtype=plain.dtype)
    for position in valid_positions:
        for dimension in range(width):
            (gradient,) = torch.autograd.grad(
                target[position, dimension], offsets, retain_graph=True
            )
            total[:, dimension] += gradient[:, skip_first : position + 1].sum(1)
    return (total / len(valid_positions)).numpy()


def compute_agreement(first, second):
    """The cosine between two matrices, each less its multiple of the identity."""
    a, b = (m - np.eye(len(m)) * np.trace(m) / len(m) for m in (first, second))
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
