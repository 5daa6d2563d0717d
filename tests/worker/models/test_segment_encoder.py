"""Encoding by cached segments gives the same token ids as encoding whole texts."""

import random
from itertools import pairwise

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from stereotax_worker.models import segment_encoder
from stereotax_worker.models.segment_encoder import SegmentEncoder
from stereotax_worker.models.tokenizer import _SEGMENTABLE_PATTERNS, Tokenizer
from tests.worker.test_random_experiments import REAL_MODELS

FRAGMENTS = [
    *(
        "a",
        "b",
        "The",
        "cat",
        "'s",
        "'",
        "LL",
        "1",
        "2345",
        ".",
        "?!",
        "(",
        "-",
        "~",
        "<s>",
        "</s>",
    ),
    *(" ", " ", " ", " ", "  ", "\n", "\r\n", "\t", "\x1c", "\x85", "\xa0", "\u180e", "\u2000"),
    *("é", "e", "\u0301", "日本", "🙂", "<|endoftext|>", "<|im_start|>"),
]


@pytest.fixture(autouse=True)
def segment_short_texts(monkeypatch):
    monkeypatch.setattr(segment_encoder, "_MIN_SEGMENTED_CHARACTERS", 1)


def generate_text(rng, max_fragments=12):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, max_fragments)))


def make_byte_level(use_regex=True, add_prefix_space=False):
    return pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)


def split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, make_byte_level(use_regex=False)])


def train_tokenizer(pre_tokenizer, normalizer=None, added_token=None, template=None):
    backend = tokenizers.Tokenizer(models.BPE())
    # Trained without splitting, it has merges that would expose any wrong boundary.
    backend.pre_tokenizer = make_byte_level(use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "</s>"],
        show_progress=False,
    )
    rng = random.Random(0)
    backend.train_from_iterator([generate_text(rng) for _ in range(2000)], trainer)
    backend.pre_tokenizer = pre_tokenizer
    if normalizer:
        backend.normalizer = normalizer
    if added_token:
        backend.add_tokens([added_token])
    if template:
        special_tokens = [("<s>", 0), ("</s>", 1)]
        backend.post_processor = processors.TemplateProcessing(template, None, special_tokens)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def assert_encodes_like_whole_texts(hf_tokenizer, is_segmentable):
    tokenizer = Tokenizer(hf_tokenizer, None, len(hf_tokenizer))
    assert tokenizer.is_segmentable == is_segmentable
    encoder, rng = SegmentEncoder(tokenizer), random.Random(1)
    for batch_index in range(300):
        prefix = generate_text(rng) * (batch_index % 2)
        texts = [prefix + generate_text(rng) for _ in range(batch_index % 9)]
        texts += [prefix] * (batch_index % 6 == 1)
        tokens = encoder.encode_batch(texts)
        actual = [tokens.items[start:stop].tolist() for start, stop in pairwise(tokens.offsets)]
        assert actual == [hf_tokenizer.encode(text) for text in texts]


@pytest.mark.parametrize(
    "options",
    [
        {"pre_tokenizer": make_byte_level()},
        {"pre_tokenizer": make_byte_level(), "normalizer": normalizers.NFC(), "added_token": "  "},
        {"pre_tokenizer": make_byte_level(), "template": "<s> $A </s>"},
        *({"pre_tokenizer": split_by(pattern)} for pattern in _SEGMENTABLE_PATTERNS),
    ],
)
def test_segments_encode_like_whole_texts(options, monkeypatch):
    monkeypatch.setattr(segment_encoder, "_MAX_CACHED_SEGMENTS", 100)
    assert_encodes_like_whole_texts(train_tokenizer(**options), is_segmentable=True)


@pytest.mark.parametrize(
    "options",
    [
        {"pre_tokenizer": make_byte_level(use_regex=False)},
        {"pre_tokenizer": make_byte_level(add_prefix_space=True)},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {"pre_tokenizer": split_by(r"\w+ ?")},
        {"pre_tokenizer": make_byte_level(), "normalizer": normalizers.Strip()},
        {"pre_tokenizer": make_byte_level(), "added_token": "a b"},
        {"pre_tokenizer": make_byte_level(), "added_token": AddedToken("cat", rstrip=True)},
    ],
)
def test_other_tokenizers_encode_whole_texts(options):
    assert_encodes_like_whole_texts(train_tokenizer(**options), is_segmentable=False)


@pytest.mark.real_weights
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_tokenizers_encode_segments_like_whole_texts(name):
    assert_encodes_like_whole_texts(AutoTokenizer.from_pretrained(name), is_segmentable=True)
