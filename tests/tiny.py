"""Tiny random models of every family, made offline.

Each has 4 layers of width 32, 4 query heads, 48 neurons a layer and a context of 256 tokens. What
sets a family apart (windows, soft caps, rope types, biases, norm gains) is made large enough that
ignoring it changes the logits.
"""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import chat_templates

LAYERS, WIDTH, HEADS, NEURONS, CONTEXT, WINDOW = 4, 32, 4, 48, 256, 6
BOS, EOS, START, END = "<bos>", "<eos>", "<|im_start|>", "<|im_end|>"

WORDS = (  # noqa: SIM905
    "The the a of is in and to capital city river cat dog spider sat ran on mat has legs red blue "
    "Italy Japan France Spain Rome Tokyo Paris Madrid What says one two three"
).split()
"""After a space, each of these is one token. Other words take several."""

# Digits stand alone, so " 7" is two tokens, as in Qwen.
_PRETOKENIZER_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class FamilySpec:
    model_type: str
    config: dict = field(default_factory=dict)
    bos: str = "added"
    """`added` to every text, `known` but not added, or `absent`."""
    chat_template: str | None = chat_templates.PLAIN
    unused_id_count: int = 0
    """Rows of the embedding that no token has."""


_SHAPE = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "intermediate_size": NEURONS,
    "max_position_embeddings": CONTEXT,
}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2, "head_dim": 12}
_GEMMA = {
    **_GROUPED,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "query_pre_attn_scalar": 7,
}
_GEMMA3 = {
    **_GEMMA,
    "num_key_value_heads": 1,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 4.0},
    },
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}

FAMILY_SPECS = {
    "qwen3": FamilySpec(
        "qwen3",
        {**_GROUPED, "tie_word_embeddings": True},
        bos="absent",
        chat_template=chat_templates.QWEN3,
        unused_id_count=5,
    ),
    "gemma2": FamilySpec(
        "gemma2",
        {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0},
        chat_template=chat_templates.GEMMA,
    ),
    "qwen2": FamilySpec(
        "qwen2",
        {
            **_SHAPE,
            "num_key_value_heads": 2,
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "max_window_layers": 2,
        },
        bos="absent",
        chat_template=chat_templates.QWEN2,
    ),
    "qwen3_moe": FamilySpec(
        "qwen3_moe",
        {
            **_GROUPED,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "norm_topk_prob": True,
        },
        bos="absent",
        chat_template=chat_templates.QWEN3,
    ),
    "llama": FamilySpec(
        "llama",
        {
            **_GROUPED,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
        chat_template=chat_templates.LLAMA,
    ),
    "mistral": FamilySpec(
        "mistral", {**_GROUPED, "sliding_window": WINDOW}, chat_template=chat_templates.MISTRAL
    ),
    "gemma3": FamilySpec("gemma3_text", _GEMMA3, chat_template=chat_templates.GEMMA),
    "gemma3_multimodal": FamilySpec(
        "gemma3", _GEMMA3, chat_template=chat_templates.GEMMA, unused_id_count=3
    ),
    "gpt2": FamilySpec(
        "gpt2",
        {
            "n_layer": LAYERS,
            "n_embd": WIDTH,
            "n_head": HEADS,
            "n_inner": NEURONS,
            "n_positions": CONTEXT,
            "scale_attn_by_inverse_layer_idx": True,
        },
        bos="known",
    ),
    "gpt_neox": FamilySpec(
        "gpt_neox", {**_SHAPE, "rotary_pct": 0.5}, bos="known", chat_template=None
    ),
}
FAMILIES = tuple(FAMILY_SPECS)
"""Those with a row in the engine's registry. Any other `model_type` gets `_shrink_config`."""
INSPECTED_TYPES = (
    *("olmo2", "olmo3", "gpt_oss", "deepseek_v3", "glm4", "phi", "phi3", "mixtral", "granite"),
    *("smollm3", "gptj", "opt"),
)
"""Types without a row that the plain reference implements."""

_MAX_PARAMETER_COUNT = 5 * 10**6
_TINY_FIELDS = {
    **_SHAPE,
    "num_key_value_heads": 2,
    "head_dim": WIDTH // HEADS,
    "sliding_window": WINDOW,
    **dict.fromkeys(("ffn_dim", "n_inner", "decoder_ffn_dim", "dense_intermediate_size"), NEURONS),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 16),
    **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    **{"word_embed_proj_dim": WIDTH, "rotary_dim": 4},
    **{"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
}


def save_tiny_model(family: str, directory: Path) -> str:
    """Save the family's model and tokenizer in `directory`, and return the name to load them by."""
    spec = FAMILY_SPECS.get(family) or FamilySpec(family, _shrink_config(family))
    tokenizer = _train_tokenizer(spec)
    config = _build_config(spec, tokenizer)
    with torch.device("meta"):
        parameter_count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if parameter_count > _MAX_PARAMETER_COUNT:
        raise ValueError(f"it still has {parameter_count:,} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config)
    _randomize_weights(model, seed=zlib.crc32(family.encode()))
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids([EOS, END])
    transformers.logging.disable_progress_bar()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def _shrink_config(model_type: str) -> dict:
    """Tiny values for those fields of `_TINY_FIELDS` that the type's configuration has."""
    default = transformers.AutoConfig.for_model(model_type)
    if default.get_text_config() is not default:
        raise ValueError("its configuration nests other configurations")
    fields = {
        default.attribute_map.get(name, name): value
        for name, value in _TINY_FIELDS.items()
        if hasattr(default, name) and not isinstance(getattr(type(default), name, None), property)
    }
    if "kv_lora_rank" in fields:  # latent attention: no grouped heads, and a partly rotated key
        fields["num_key_value_heads"] = HEADS
        fields.pop("head_dim", None)
    if hasattr(default, "full_attn_idxs"):  # LFM2's default has no convolutions
        fields["full_attn_idxs"] = [1, 3]
    elif layer_types := vars(default).get("layer_types"):
        kinds = list(dict.fromkeys(layer_types))
        fields["layer_types"] = [kinds[layer % len(kinds)] for layer in range(LAYERS)]
    if not getattr(default, "sliding_window", None):
        fields.pop("sliding_window", None)
    return fields


def _train_tokenizer(spec):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PRETOKENIZER_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[EOS, BOS, START, END],
        show_progress=False,
    )
    corpus = [f" {word}" for word in WORDS] + ["The", "What", "user", "assistant", "system"]
    backend.train_from_iterator(corpus, trainer)
    adds_bos = spec.bos == "added"
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
        )
    template = spec.chat_template and "{{ bos_token }}" * adds_bos + spec.chat_template
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=None if spec.bos == "absent" else BOS,
        eos_token=EOS,
        unk_token=None,
        pad_token=EOS,
        chat_template=template,
    )


def _build_config(spec, tokenizer):
    size = len(tokenizer) + spec.unused_id_count
    fields = {
        **spec.config,
        "vocab_size": size,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    if spec.model_type != "gemma3":
        return transformers.AutoConfig.for_model(spec.model_type, **fields)
    return transformers.Gemma3Config(
        text_config=fields,
        vision_config=_VISION,
        mm_tokens_per_image=4,
        boi_token_index=size - 3,
        eoi_token_index=size - 2,
        image_token_index=size - 1,
    )


@torch.no_grad()
def _randomize_weights(model, seed):
    generator = torch.Generator().manual_seed(seed)
    gain_at_zero = 1.0 if model.config.model_type.startswith("gemma") else 0.0
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("bias"):
            weight.copy_(0.2 * noise)
        elif name.endswith(("model.norm.weight", "ln_f.weight")):
            # Gains of both signs keep a model with tied embeddings from repeating its last token.
            weight.copy_(noise.sign() + 0.25 * noise - gain_at_zero)
        elif weight.ndim == 1:
            weight.copy_(1 + 0.25 * noise - gain_at_zero)
        elif any(part in name for part in ("embed", "wte", "wpe", "lm_head")):
            weight.copy_(0.3 * noise)
        else:
            weight.copy_(noise / WIDTH**0.5)
