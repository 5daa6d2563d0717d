"""A model whose blocks are compiled with `torch.compile`, for the hand-batched hooks to run on.

A block is two graphs over a dynamic number of tokens, which all layers and batch shapes share.
The cache update, attention and the output projection run between them: they are library kernels
that the compiler would not fuse, and the head screen can hook the projection at no cost.
"""

from functools import partial

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.harness import copy_with_shared_weights


def create_compiled_copy(causal_lm):
    """A copy of a Llama or Qwen3 model that shares its weights. Compiles before it returns."""
    copy = copy_with_shared_weights(causal_lm)
    graphs = [torch.compile(f, fullgraph=True) for f in (_project_inputs, _add_residuals)]
    copy.model.rotary_emb.register_forward_hook(_expand_rotary)
    for block in copy.model.layers:
        inlined = [m for m in block.modules() if m not in (block, block.self_attn.o_proj)]
        block.forward = partial(_run_block, block, inlined, *graphs)
    _compile_graphs(copy, *graphs)
    return copy


@torch.inference_mode()
def _compile_graphs(causal_lm, project_inputs, add_residuals):
    block = causal_lm.model.layers[0]
    token_count = 8191 if causal_lm.device.type == "cuda" else 509  # the kernels are tuned for it

    def create_input(width):
        tensor = torch.zeros(token_count, width, dtype=causal_lm.dtype, device=causal_lm.device)
        torch._dynamo.mark_dynamic(tensor, 0)
        return tensor

    width, head_dim = causal_lm.config.hidden_size, block.self_attn.head_dim
    project_inputs(block, *map(create_input, (width, head_dim, head_dim)))
    add_residuals(block, *map(create_input, (width, width)))


def _expand_rotary(module, args, output):
    """Gives the rotary embeddings a row for each token, once for all layers."""
    return tuple(tensor.expand(*args[0].shape[:2], -1).contiguous() for tensor in output)


def _run_block(block, inlined_modules, project_inputs, add_residuals, hidden_states, **kwargs):
    # Dynamo does not guard on hooks, so the graphs would ignore those on `inlined_modules`.
    if any(module._forward_hooks or module._forward_pre_hooks for module in inlined_modules):
        return type(block).forward(block, hidden_states, **kwargs)
    attention, shape = block.self_attn, hidden_states.shape
    states, cos, sin = (t.flatten(0, 1) for t in (hidden_states, *kwargs["position_embeddings"]))
    query, key, value = (
        tensor.view(*shape[:2], -1, attention.head_dim).transpose(1, 2)
        for tensor in project_inputs(block, states, cos, sin)
    )
    if (cache := kwargs["cache"]) is not None:
        key, value = cache.update(key, value, attention.layer_idx)
    output, _ = sdpa_attention_forward(
        attention, query, key, value, kwargs["attention_mask"], scaling=attention.scaling
    )
    output = attention.o_proj(output.reshape(*shape[:2], -1))
    return add_residuals(block, states, output.flatten(0, 1)).view(shape)


def _project_inputs(block, states, cos, sin):
    """The queries, keys and values, each [tokens, heads, head_dim]."""
    attention, normalized = block.self_attn, block.input_layernorm(states)
    query, key, value = (
        projection(normalized).unflatten(1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    return _rotate(query, cos, sin), _rotate(key, cos, sin), value


def _rotate(heads, cos, sin):
    first, second = heads.chunk(2, dim=-1)
    return heads * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


def _add_residuals(block, states, attention_output):
    states = states + attention_output
    return states + block.mlp(block.post_attention_layernorm(states))
