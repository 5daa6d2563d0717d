"""A tiny random encoder and autoencoder, whose tokenizers cover the templates' words."""

from itertools import islice

import pytest

import stereotax as sx


@pytest.fixture(scope="package")
def lab():
    with sx.local(device="cpu") as lab:
        yield lab


@pytest.fixture(scope="package")
def corpus():
    from examples.train_autoencoder import generate_sentences

    return list(islice(generate_sentences(0), 2000))


@pytest.fixture(scope="package")
def encoder(corpus, tmp_path_factory):
    """Has a context of 24 tokens, a default prompt, a Dense layer of width 16, and Normalize."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
    from transformers import BertConfig, BertModel, BertTokenizer

    from stereotax.studies.embeddings.judges import split_tokens

    bert_directory, encoder_directory = (
        tmp_path_factory.mktemp("bert"),
        tmp_path_factory.mktemp("encoder"),
    )
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted({*split_tokens(" ".join(corpus).lower())})]
    tokenizer = BertTokenizer({word: i for i, word in enumerate(words)})
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = BertConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.2, **shape
    )
    torch.manual_seed(0)
    BertModel(config).save_pretrained(bert_directory)
    tokenizer.save_pretrained(bert_directory)
    pipeline = [
        modules.Transformer(str(bert_directory), max_seq_length=24),
        modules.Pooling(32, include_prompt=False),
        modules.Dense(32, 16),
        modules.Normalize(),
    ]
    prompt = {"prompts": {"text": "by "}, "default_prompt_name": "text"}
    SentenceTransformer(modules=pipeline, device="cpu", **prompt).save(
        str(encoder_directory), create_model_card=False
    )
    return str(encoder_directory)


@pytest.fixture(scope="package")
def autoencoder(corpus, tmp_path_factory):
    """Trained until it reconstructs the first four sentences of the corpus."""
    from itertools import cycle

    import torch

    from examples import train_autoencoder as script

    torch.manual_seed(0)
    tokenizer = script.train_tokenizer(corpus)
    model = script.create_model(tokenizer, 32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script, "BATCH_SIZE", 4)
        script.train_model(model, tokenizer, cycle(corpus[:4]), 100)
    model.generation_config.do_sample = True
    return script.save_model(model, tokenizer, tmp_path_factory.mktemp("autoencoder"))
