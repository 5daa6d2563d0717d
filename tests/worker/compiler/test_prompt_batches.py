"""Tokenizing many prompts into a table gives what tokenizing each one alone does."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import pre_tokenizers, processors

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.prompts import Passage
from stereotax_worker.compiler import prompt_batches
from stereotax_worker.compiler.prompts import PassageTokenizer
from stereotax_worker.models.tokenizer import Tokenizer
from stereotax_worker.tensor_ops.resumable import run_to_completion
from tests.worker.models.test_segment_encoder import generate_text, make_byte_level, train_tokenizer


def create_tokenizer(variant):
    pre_tokenizer = pre_tokenizers.Metaspace() if variant == "metaspace" else make_byte_level()
    template = {"bos": "<s> $A", "bos and eos": "<s> $A </s>"}.get(variant)
    hf_tokenizer = train_tokenizer(pre_tokenizer, template=template)
    hf_tokenizer.bos_token = "<s>"
    if "trimmed" in variant:
        processor = processors.ByteLevel(trim_offsets=variant == "trimmed")
        hf_tokenizer.backend_tokenizer.post_processor = processor
    tokenizer = Tokenizer(hf_tokenizer, None, len(hf_tokenizer))
    assert (tokenizer.token_lengths is None) == (variant in ("metaspace", "trimmed"))
    info = SimpleNamespace(
        context=2**20, check_length=lambda *_: None, check_token_ids=lambda *_: None
    )
    return PassageTokenizer(SimpleNamespace(tokenizer=tokenizer, info=info))


def generate_passage(rng):
    if rng.random() < 0.05:
        return Passage(token_ids=[rng.randrange(200) for _ in range(3)])
    text = generate_text(rng, max_fragments=4)
    names = rng.sample(["x", "y"], rng.choice([0, 1, 1, 2]))
    return Passage(
        text=text,
        spans={name: sorted(rng.sample(range(len(text) + 1), 2)) for name in names},
        answers=rng.choice([{}, {"a": "cat"}, {"a": [7, 8]}]),
        bos=rng.choice(["auto"] * 8 + ["always", "never"]),
        join=rng.choice(["auto", "exact"]),
    )


@pytest.mark.parametrize("variant", ["bos", "bos and eos", "trimmed", "untrimmed", "metaspace"])
def test_a_table_holds_the_same_prompts_as_single_passages(variant, monkeypatch):
    monkeypatch.setattr(prompt_batches, "_MAX_BATCH_SIZE", 700)
    tokenizer, rng = create_tokenizer(variant), random.Random(0)
    passages, expected = [], []
    for passage in (generate_passage(rng) for _ in range(2000)):
        try:
            expected += tokenizer.tokenize_batch([passage], [str(len(passages))], ["path"])
        except InvalidSpec:
            continue
        passages.append(passage)
    assert len(passages) > 500
    ids = [prompt.id for prompt in expected]
    table = run_to_completion(prompt_batches.build_prompt_table(tokenizer, passages, ids))
    for index, prompt in enumerate(expected):
        assert (table[index].tokens, table[index].layout_key) == (prompt.tokens, prompt.layout_key)
