"""Random weights in the shapes of Qwen3, for a machine that cannot download the real ones."""

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from benchmarks.sweeps import PATCH_TEMPLATE, create_relation_prompts
from stereotax_data.passages import read_reference_passages

SHAPES = {
    "qwen3-1.7b": {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
    | {"num_hidden_layers": 28, "tie_word_embeddings": True},
    "qwen3-8b": {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
    | {"num_hidden_layers": 36, "tie_word_embeddings": False},
}


def save_random_model(shape, directory, device, **overrides):
    """With a tokenizer in which each word of the sweeps is one token, as in real ones."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, **SHAPES[shape]}
    config = Qwen3Config(**sizes | overrides)
    with torch.device(device):
        causal_lm = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # In shards like the real checkpoints, whose files the loader hashes in parallel.
    causal_lm.save_pretrained(directory, max_shard_size="4GB")
    texts = [*read_reference_passages(), *(text for text, _ in create_relation_prompts(1000))]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [*texts, PATCH_TEMPLATE.format("Mary")],
        vocab_size=100_000,
        min_frequency=1,
        show_progress=False,
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(directory)
    return str(directory)
