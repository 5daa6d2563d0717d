"""One hooked forward pass of one sequence."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
import transformers

_LLAMA = {
    "blocks": "model.layers",
    "norm": "model.norm",
    "attention": "self_attn",
    "embed": "",
    "heads": "self_attn.o_proj",
    "attn_out": "self_attn",
    "neurons": "mlp.down_proj",
    "mlp_out": "mlp",
    "resid": "",
    **{site: f"self_attn.{site}_proj" for site in "qkv"},
}
_GEMMA = {**_LLAMA, "attn_out": "post_attention_layernorm", "mlp_out": "post_feedforward_layernorm"}
_MODULES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_moe": {**_LLAMA, "neurons": None},
    "smollm3": _LLAMA,
    "granite": _LLAMA,
    "mixtral": {**_LLAMA, "neurons": None},
    "gpt_oss": {**_LLAMA, "neurons": None},
    "deepseek_v3": {**_LLAMA, **dict.fromkeys(("q", "k", "v", "neurons"))},
    "olmo2": _GEMMA,
    "olmo3": _GEMMA,
    "glm4": {**_LLAMA, "attn_out": "post_self_attn_layernorm", "mlp_out": "post_mlp_layernorm"},
    "phi": {
        **_LLAMA,
        "norm": "model.final_layernorm",
        "heads": "self_attn.dense",
        "neurons": "mlp.fc2",
    },
    "phi3": {**_LLAMA, **dict.fromkeys("qkv", "self_attn.qkv_proj")},
    "opt": {
        **_LLAMA,
        "blocks": "model.decoder.layers",
        "norm": "model.decoder.final_layer_norm",
        "heads": "self_attn.out_proj",
        "neurons": "fc2",
        "mlp_out": "fc2",
    },
    "gptj": {
        **_LLAMA,
        "blocks": "transformer.h",
        "norm": "transformer.ln_f",
        "attention": "attn",
        "heads": "attn.out_proj",
        "attn_out": "attn",
        "neurons": "mlp.fc_out",
        **{site: f"attn.{site}_proj" for site in "qkv"},
    },
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma3": {
        **_GEMMA,
        "blocks": "model.language_model.layers",
        "norm": "model.language_model.norm",
    },
    "gpt2": {
        **_LLAMA,
        "blocks": "transformer.h",
        "norm": "transformer.ln_f",
        "attention": "attn",
        "heads": "attn.c_proj",
        "attn_out": "attn",
        "neurons": "mlp.c_proj",
        **dict.fromkeys("qkv", "attn.c_attn"),
    },
    "gpt_neox": {
        **_LLAMA,
        "blocks": "gpt_neox.layers",
        "norm": "gpt_neox.final_layer_norm",
        "attention": "attention",
        "heads": "attention.dense",
        "attn_out": "attention",
        "neurons": "mlp.dense_4h_to_h",
        **dict.fromkeys("qkv", "attention.query_key_value"),
    },
}
_INPUT_SITES = ("embed", "heads", "neurons")
_OUTPUT_SITES = ("attn_out", "mlp_out", "resid", "q", "k", "v")


@dataclass
class Hooks:
    changes: dict = field(default_factory=lambda: defaultdict(list))
    """(site, layer) -> functions that change a [tokens, width] state in place."""
    blocked: dict = field(default_factory=dict)
    """layer -> [heads, queries, keys], true where attention is masked."""


@dataclass
class ForwardOutput:
    logits: torch.Tensor = None
    states: dict = field(default_factory=dict)
    """(site, layer) -> [tokens, width], after that site's changes."""
    attention: dict = field(default_factory=dict)
    """layer -> [heads, queries, keys]."""


class PlainModel:
    def __init__(self, name, dtype=torch.float64):
        self.name, self.dtype = name, dtype
        self.means = {}  # reference texts -> (site, layer) -> [width]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.causal_lm = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        ).requires_grad_(False)
        self.paths = _MODULES[self.causal_lm.config.model_type]
        self.blocks = self.causal_lm.get_submodule(self.paths["blocks"])
        self.norm = self.causal_lm.get_submodule(self.paths["norm"])
        self.unembedding = self.causal_lm.get_output_embeddings().weight
        config = self.causal_lm.config.get_text_config()
        self.gain = self.norm.weight + config.model_type.startswith("gemma")
        self.soft_cap = getattr(config, "final_logit_softcapping", None)
        self.n_layers, self.n_heads = len(self.blocks), config.num_attention_heads
        self.context = config.max_position_embeddings
        self.widths = {site: state.shape[1] for (site, _), state in self.run([0]).states.items()}
        self.head_dim = self.widths["heads"] // self.n_heads
        eos = self.causal_lm.generation_config.eos_token_id
        self.eos = {self.tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])}

    def module(self, part, layer):
        return self.blocks[layer].get_submodule(self.paths[part])

    def get_head_columns(self, heads):
        return [h * self.head_dim + i for h in sorted(set(heads)) for i in range(self.head_dim)]

    def _get_site_columns(self, site, width):
        """A site's part of its module's output. GPT-NeoX fuses q, k and v head by head."""
        if site not in ("q", "k", "v") or self.paths["q"] != self.paths["k"]:
            return slice(None)
        config, columns = self.causal_lm.config, torch.arange(width)
        if config.model_type == "gpt_neox":
            return columns.view(self.n_heads, 3, -1)[:, "qkv".index(site)].flatten()
        kv_width = (width - config.hidden_size) // 2
        return columns.split([config.hidden_size, kv_width, kv_width])["qkv".index(site)]

    def unembed(self, state):
        logits = self.causal_lm.get_output_embeddings()(self.norm(state))
        logits = logits / getattr(self.causal_lm.config, "logits_scaling", 1)
        return self.soft_cap * torch.tanh(logits / self.soft_cap) if self.soft_cap else logits

    def run(self, ids, hooks=None):
        output = ForwardOutput()
        with ExitStack() as handles:
            for layer in range(self.n_layers):
                for handle in self._register_hooks(layer, hooks or Hooks(), output):
                    handles.enter_context(handle)
            output.logits = self.causal_lm(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        return output

    def _register_hooks(self, layer, hooks, output):
        def apply_hooks(site, value):
            if isinstance(value, tuple):
                return (apply_hooks(site, value[0]), *value[1:])
            if value.ndim == 2:  # OPT's MLP has no batch axis
                return apply_hooks(site, value[None])[0]
            columns, scale = self._get_site_columns(site, value.shape[-1]), 1
            if site in ("attn_out", "mlp_out"):  # Granite scales what it adds to the stream
                scale = getattr(self.causal_lm.config, "residual_multiplier", 1)
            state = output.states[site, layer] = value[0, :, columns] * scale
            for change in hooks.changes[site, layer]:
                change(state)
                value = value.clone()
                value[0, :, columns] = state / scale
            return value

        def mask(_module, args, kwargs):
            lowest = torch.finfo(self.dtype).min
            masked = torch.where(hooks.blocked[layer], lowest, kwargs["attention_mask"])
            return args, {**kwargs, "attention_mask": masked}

        def record_weights(_module, _args, result):
            output.attention[layer] = result[1][0]

        for site in _INPUT_SITES:
            if self.paths[site] is not None and (site != "embed" or layer == 0):
                yield self.module(site, layer).register_forward_pre_hook(
                    lambda _module, args, site=site: apply_hooks(site, args)
                )
        for site in (site for site in _OUTPUT_SITES if self.paths[site] is not None):
            yield self.module(site, layer).register_forward_hook(
                lambda _module, _args, result, site=site: apply_hooks(site, result)
            )
        attention = self.module("attention", layer)
        yield attention.register_forward_hook(record_weights)
        if layer in hooks.blocked:
            yield attention.register_forward_pre_hook(mask, with_kwargs=True)
