"""All that differs between model architectures. A type without a row here is inspected."""

from dataclasses import dataclass, replace
from typing import Literal


class UnsupportedArchitectureError(Exception):
    """Its message continues "the model is not supported, since …"."""


@dataclass(frozen=True)
class Architecture:
    """Names of modules: the first group within the decoder, the second within a block."""

    name: str
    blocks: str = "layers"
    norm: str = "norm"
    rotary: str | None = "rotary_emb"
    learned_positions: str | None = None

    q: str | None = "self_attn.q_proj"
    k: str | None = "self_attn.k_proj"
    v: str | None = "self_attn.v_proj"
    fused: Literal["by_site", "by_head"] | None = None
    """Where one module makes all three: whether its output is q, k, v, or that for each head."""
    heads: str | None = "self_attn.o_proj"
    """Its input is the site `heads`."""
    attn_out: str = "self_attn.o_proj"
    """Its output is what attention adds to the residual stream."""
    neurons: str | None = "mlp.down_proj"
    """Its input is the site `neurons`."""
    mlp_out: str = "mlp"

    gain_offset: float = 0.0
    """The final norm's gain is its weight plus this."""
    rotary_per_layer_type: bool = False
    residual_multiplier: float = 1.0
    """The block scales the outputs of `attn_out` and `mlp_out` by this before it adds them."""
    logit_scale: float = 1.0
    returns_tuple: bool = False
    """Whether a block returns its hidden states as the first item of a tuple."""
    is_inspected: bool = False
    """If so, nothing is known about its modules, so none is replaced by a faster equivalent."""


_GEMMA2 = Architecture(
    "Gemma-2",
    attn_out="post_attention_layernorm",
    mlp_out="post_feedforward_layernorm",
    gain_offset=1.0,
)
_GEMMA3 = replace(_GEMMA2, name="Gemma-3", rotary_per_layer_type=True)

ARCHITECTURES = {
    "qwen3": Architecture("Qwen3"),
    "qwen3_moe": Architecture("Qwen3-MoE", neurons=None),
    "qwen2": Architecture("Qwen2"),
    "llama": Architecture("Llama"),
    "mistral": Architecture("Mistral"),
    "ministral": Architecture("Mistral"),
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt2": Architecture(
        "GPT-2",
        blocks="h",
        norm="ln_f",
        rotary=None,
        learned_positions="wpe",
        q="attn.c_attn",
        k="attn.c_attn",
        v="attn.c_attn",
        fused="by_site",
        heads="attn.c_proj",
        attn_out="attn.c_proj",
        neurons="mlp.c_proj",
    ),
    "gpt_neox": Architecture(
        "GPT-NeoX",
        norm="final_layer_norm",
        q="attention.query_key_value",
        k="attention.query_key_value",
        v="attention.query_key_value",
        fused="by_head",
        heads="attention.dense",
        attn_out="attention.dense",
        neurons="mlp.dense_4h_to_h",
    ),
}
"""By the `model_type` of a checkpoint's configuration."""
