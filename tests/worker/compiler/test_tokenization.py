"""Tokenization of prompts: BOS, chats, spans and answers."""

import shutil

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.tiny import BOS, EOS, WORDS

USER = {"role": "user", "content": "What is the capital of Italy?"}
ASSISTANT_PREFILL = {"role": "assistant", "content": "It is"}


@pytest.fixture
def tokenize(lab, tiny_model):
    return lambda family, prompt: lab.tokenize(tiny_model(family), [prompt]).iloc[0]


@pytest.fixture
def decode(reference_model):
    return lambda family, ids: reference_model(family).tokenizer.decode(list(ids))


@pytest.mark.parametrize(
    ("family", "prompt", "expected"),
    [
        ("llama", {"text": "The cat"}, f"{BOS}The cat"),
        ("llama", {"text": "The cat", "bos": "always"}, f"{BOS}The cat"),
        ("llama", {"text": "The cat", "bos": "never"}, "The cat"),
        ("llama", {"text": f"{BOS}The cat"}, f"{BOS}The cat"),
        ("llama", {"text": f"{BOS}The cat", "bos": "always"}, f"{BOS}The cat"),
        ("gpt2", {"text": "The cat"}, "The cat"),
        ("gpt2", {"text": "The cat", "bos": "always"}, f"{BOS}The cat"),
        ("gpt2", {"text": f"{BOS}The cat", "bos": "always"}, f"{BOS}The cat"),
        ("qwen3", {"text": " The cat \n"}, " The cat \n"),
        ("llama", {"token_ids": [68, 69]}, "ab"),
        ("llama", {"token_ids": [68, 69], "bos": "always"}, f"{BOS}ab"),
        ("llama", {"token_ids": [1, 68], "bos": "always"}, f"{BOS}a"),
    ],
)
def test_bos_is_added_as_requested_and_never_twice(family, prompt, expected, tokenize, decode):
    row = tokenize(family, prompt)
    assert decode(family, row.token_ids) == "".join(row.tokens) == expected
    assert row.n_tokens == len(row.token_ids)


@pytest.mark.parametrize(
    ("family", "prompt", "start", "end"),
    [
        ("gemma2", {"messages": [USER]}, BOS, ""),
        ("gemma2", {"messages": [USER], "bos": "always"}, BOS, ""),
        ("gemma2", {"messages": [USER], "bos": "never"}, "", ""),
        ("gemma2", {"messages": [USER, ASSISTANT_PREFILL]}, BOS, "It is"),
        ("gpt2", {"messages": [USER], "bos": "always"}, BOS, ""),
        ("qwen3", {"messages": [USER]}, "", "<think>\n\n</think>\n\n"),
        ("qwen3", {"messages": [USER], "thinking": True}, "", ""),
    ],
)
def test_a_chat_ends_with_an_open_assistant_turn(family, prompt, start, end, tokenize, decode):
    turns = f"<|im_start|>user\n{USER['content']}<|im_end|>\n<|im_start|>assistant\n"
    assert decode(family, tokenize(family, prompt).token_ids) == start + turns + end


def get_span_text(row, name="it"):
    """The text before a span, and the text of the span."""
    positions = row.spans[name]
    return "".join(row.tokens[: positions[0]]), "".join(row.tokens[i] for i in positions)


@pytest.mark.parametrize(
    ("text", "span", "expected"),
    [
        ("The capital of Italy is", "Italy", ("The capital of", " Italy")),
        ("The capital of Italy is", "The", ("", "The")),
        ("The capital of Italy is", "tal of It", ("The", " capital of Italy")),
        ("The capital of Italy is", [4, 14], ("The", " capital of")),
        ("The capital of Italy is", [11, 12], ("The capital", " of")),
        ("The capital of Italy is", {"tokens": [2, 4]}, ("The", " capital of")),
        ("The spider is a cat", "a", ("The spider is", " a")),
        ("The cats and the cat ran", "cat", ("The cats and the", " cat")),
        ("The cat has 3.5 legs (a+b)", "(a+b)", ("The cat has 3.5 legs ", "(a+b)")),
    ],
)
def test_a_span_is_every_token_that_overlaps_it(text, span, expected, tokenize):
    row = tokenize("llama", {"text": text, "spans": {"it": span}})
    assert get_span_text(row) == (BOS + expected[0], expected[1])


def test_a_span_includes_every_byte_of_a_character(tokenize, decode):
    row = tokenize(
        "llama", {"text": "東京 is 日本 in a city", "spans": {"it": "本", "next": "city"}}
    )
    assert decode("llama", [row.token_ids[i] for i in row.spans["it"]]) == "本"
    assert row.spans["next"] == [row.n_tokens - 1]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"], ids=["as written", "trimmed"])
@pytest.mark.parametrize(
    ("span", "expected_before", "expected"),
    [
        ("Italy", "is in", " Italy"),
        ("user", "The ", "user"),
        ({"message": 1}, "assistant\n", "assistant"),
        ({"message": -1}, "user\n", "The cat is red"),
        ({"message": 0, "text": "cat"}, "user", " cat"),
        ({"message": 2, "text": "cat"}, "\nThe", " cat"),
        ({"message": 0, "text": [11, 14]}, "user", " cat"),
    ],
)
def test_a_chats_spans_search_its_messages_and_not_the_template(
    family, span, expected_before, expected, tokenize
):
    contents = ["  The user cat is in Italy ", "assistant", "The cat is red"]
    roles = ["user", "assistant", "user"]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
    before, span_text = get_span_text(
        tokenize(family, {"messages": messages, "spans": {"it": span}})
    )
    assert before.endswith(expected_before)
    assert span_text == expected


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ({"text": "The capital is"}, "Rome", " Rome"),
        ({"text": "The capital is:"}, "Rome", " Rome"),
        ({"text": "The cat sat."}, "The", " The"),
        ({"text": 'He says "red"'}, "and", " and"),
        ({"text": "The cats'"}, "legs", " legs"),
        ({"text": "3 + 4 ="}, "7", " 7"),
        ({"text": "The city is"}, "Århus", " Århus"),
        ({"text": "Это"}, "Рим", " Рим"),
        ({"text": "3+4="}, "7", "7"),
        ({"text": "The capital is ", "join": "exact"}, "Rome", "Rome"),
        ({"text": "3 + 4 = "}, "7", "7"),
        ({"text": "The capital is\n"}, "Rome", "Rome"),
        ({"text": 'He says "'}, "Rome", "Rome"),
        ({"text": "He says “"}, "Rome", "Rome"),
        ({"text": "The capital ("}, "Rome", "Rome"),
        ({"text": "It is $"}, "7", "7"),
        ({"text": "日本の首都は"}, "東京", "東京"),
        ({"text": "他说“你好”"}, "后", "后"),
        ({"text": "答:"}, "东京", "东京"),
        ({"text": "It costs £"}, "5", "5"),
        ({"text": "It costs 5€"}, "and", " and"),
        ({"text": "It is well-"}, "known", "known"),
        ({"text": "It is **"}, "Rome", "Rome"),
        ({"text": "It is **red**"}, "and", " and"),
        ({"text": "<answer>"}, "Rome", "Rome"),
        ({"text": 'A 12" pipe says "Stop."'}, "The", " The"),
        ({"text": "The capital is"}, " Rome", " Rome"),
        ({"text": "The capital is"}, "\nRome", "\nRome"),
        ({"text": "The capital is"}, ", and", ", and"),
        ({"text": "The capital is"}, [68, 69], "ab"),
        ({"text": "The cat", "join": "exact"}, "s", "s"),
        ({"messages": [USER]}, "Rome", "Rome"),
        ({"messages": [USER, ASSISTANT_PREFILL]}, "Rome", " Rome"),
    ],
)
def test_an_answer_gets_the_leading_space_that_prose_would_have(
    prompt, answer, expected, tokenize, decode
):
    row = tokenize("llama", {**prompt, "answers": {"it": answer}})
    assert decode("llama", row.answers["it"]) == expected


def test_a_first_token_skips_and_forces_whitespace(run_and_compare, reference_model):
    space, four, two = reference_model("qwen3").tokenizer.encode(" 42")
    prompts = [{"text": "The cat is", "answers": {"age": "42"}}, "The dog has no answers"]
    measures = [
        {"kind": "answers", "name": "whole"},
        {"kind": "answers", "name": "first", "tokens": "first"},
        {"kind": "lens", "layers": -1, "top_k": 0, "tokens": ["4", {"exact": " "}]},
    ]
    result = run_and_compare("qwen3", prompts, measures)
    assert result["whole"].token_ids.tolist() == [[space, four, two]]
    assert result["first"][["token_ids", "forced_ids"]].to_numpy().tolist() == [[[four], [space]]]
    assert set(result["lens"].token_id) == {space, four}


@pytest.fixture(scope="module")
def sentencepiece(tiny_model, tmp_path_factory):
    """A model whose tokenizer, like Mistral's, marks the start of any text as a new word."""
    directory = tmp_path_factory.mktemp("sentencepiece") / "model"
    shutil.copytree(tiny_model("llama"), directory)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=[EOS, BOS], show_progress=False)
    backend.train_from_iterator([*WORDS, '"', ",", "\n"], trainer)
    backend.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=EOS
    )
    tokenizer.save_pretrained(directory)
    return str(directory), tokenizer


@pytest.mark.parametrize(
    ("text", "answer", "joined_text"),
    [
        ("The capital is", "Rome", "The capital is Rome"),
        ("The capital is", " Rome", "The capital is Rome"),
        ("The capital is", ", and", "The capital is, and"),
        ('The cat says "', "Rome", 'The cat says "Rome'),
        ("The capital is\n", "Rome", "The capital is\nRome"),
    ],
)
def test_sentencepiece_answers_are_tokenized_as_in_the_joined_text(
    text, answer, joined_text, sentencepiece, lab
):
    model, tokenizer = sentencepiece
    row = lab.tokenize(model, [{"text": text, "answers": {"it": answer}}]).iloc[0]
    assert row.token_ids + row.answers["it"] == tokenizer.encode(joined_text)


def test_sentencepiece_text_and_tokens_keep_their_leading_space(sentencepiece, lab):
    cat_patch = {"kind": "patch", "layers": -1, "positions": "all"}
    cat_patch["vector"] = {"kind": "token", "token": "cat"}
    experiment = {
        "model": sentencepiece[0],
        "prompts": ["The dog and the"],
        "conditions": [{"name": "cat", "edits": [cat_patch]}],
        "measures": [{"kind": "generate", "max_new_tokens": 2}, {"kind": "lens", "top_k": 1}],
    }
    result = lab.run(experiment, progress=False)
    assert result["generate"].text[0] == " cat cat"
    assert result["lens"].token.iloc[-1] == " cat"
