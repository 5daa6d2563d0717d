"""One sequence's attention in one layer, and its gradient for many output gradients at once.

Batched autograd would copy the keys, values and weights for each gradient and multiply many small
matrices. Here the gradients are folded into an axis of four large products.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stereotax_worker.models.instrumentation import (
    AttentionOptions,
    LocalCallbacks,
    compute_attention_weights,
)


class DifferentiableAttention(LocalCallbacks):
    """Cuts a block's autograd graph in two: `inputs` end one part and `output` starts another."""

    inputs: tuple[Tensor, Tensor, Tensor]
    output: Tensor

    def __init__(
        self,
        keys: Tensor,
        values: Tensor,
        is_hidden: Tensor,
        scale: Tensor,
        options: AttentionOptions,
        bmm: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """`keys` and `values` are [kv_heads, length, head_dim], and `is_hidden` [queries, length].

        The queries are the last positions.
        """
        self._keys, self._values, self._is_hidden = keys, values, is_hidden
        self._scale, self._bmm = scale, bmm
        self._soft_cap, self._sinks = options.soft_cap, options.sinks

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.inputs = query, key, value
        (query_count, _, head_dim), kv_heads = query.shape, key.shape[1]
        # Heads that share a key are folded into the axis of queries.
        grouped = query.detach().reshape(query_count, kv_heads, -1).transpose(0, 1)
        self._queries = grouped.reshape(kv_heads, -1, head_dim)

        scores, slope = self._queries.float() @ self._keys.float().mT * self._scale, self._scale
        if self._soft_cap:
            squashed = torch.tanh(scores / self._soft_cap)
            scores, slope = squashed * self._soft_cap, slope * (1 - squashed.square())
        is_hidden = self._is_hidden.repeat_interleave(query.shape[1] // kv_heads, dim=0)
        weights = compute_attention_weights(scores.masked_fill_(is_hidden, -torch.inf), self._sinks)
        self._weights, self._slopes = weights.to(value.dtype), (weights * slope).to(value.dtype)

        mixed = (self._weights @ self._values).view(kv_heads, query_count, -1).transpose(0, 1)
        self.output = mixed.reshape(query.shape).requires_grad_()
        return self.output

    def backpropagate(self, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From gradients on `output` to those on `inputs`, all with a leading batch axis."""
        bmm, weights = self._bmm, self._weights
        batch, query_count, head_count, head_dim = gradient.shape
        kv_heads, folded_count, length = weights.shape
        first_query = length - query_count
        on_mixed = gradient.reshape(batch, query_count, kv_heads, -1, head_dim).permute(
            2, 1, 3, 0, 4
        )
        on_mixed = on_mixed.reshape(kv_heads, folded_count, batch, head_dim).contiguous()
        on_scores = bmm(on_mixed.flatten(1, 2), self._values.mT).view(
            kv_heads, folded_count, batch, length
        )
        on_scores.sub_(on_scores @ weights[..., None]).mul_(self._slopes[:, :, None])

        on_query = bmm(on_scores.flatten(1, 2), self._keys).view(
            kv_heads, query_count, -1, batch, head_dim
        )
        on_key = bmm(self._queries.mT, on_scores.flatten(2)).view(kv_heads, head_dim, batch, length)
        on_value = bmm(weights.narrow(2, first_query, query_count).mT, on_mixed.flatten(2))
        return (
            on_query.permute(3, 1, 0, 2, 4).reshape(batch, query_count, head_count, head_dim),
            on_key.narrow(3, first_query, query_count).permute(2, 3, 0, 1).contiguous(),
            on_value.view(kv_heads, query_count, batch, head_dim).permute(2, 1, 0, 3),
        )
