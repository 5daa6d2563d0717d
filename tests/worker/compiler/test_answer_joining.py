"""An answer is scored as the tokens that follow its prompt in running text."""

import pytest
import torch
import transformers

import stereotax as sx

GPT2 = "openai-community/gpt2"

# Running text. The bar is where the prompt ends; a space after it is not part of the given answer.
RUNNING_TEXTS = [
    *("From 1861 to 18|71", "It is 3|.5", "Pi is 3.|14", "It costs 1,|000", "At 10:|30", "10|-5"),
    *("1,2,3,|4", "He came 2|nd", "In the 1990|s", "It is 20|°C", "It is 5|%", "It is -|5"),
    *("x = -|5", "Number #|1", "3+|4", "2^|8", "(1+2)*|3", "1990\u2013|95", "It costs 5|€"),
    *("Count 1 2 3| 4", "1, 2, 3,| 4", "100, 200,| 300", "On June 5,| 2020", "He has 3| sons"),
    *("It ended in 1945.| Then", "1. 12\n2.| 24", "Answer 1: 42\nAnswer 2:| 17", "7 -| 5"),
    *("The square of 7:| 49", "Add 1 to 3: 4\nAdd 1 to 9:| 10", "Italy - 59\nJapan -| 124"),
    *("It is| -5", "3 - 8 =| -5", "It is| .5", "It is| $5", "It is| #1", "The flag is| --all"),
    *("The answer is| (A)", 'He said| "Stop"', "He said| 'stop'", "It is| **Rome**", "Él:| ¿Qué?"),
    *("Smith| & Sons", "List:\n-| Rome", "It is C#| and", "It is _red_| and", "The cats'| legs"),
    *("John|'s", "John\u2019|s", "I do|n't", "I don'|t", "He said 'red'| and", 'He said "red|"'),
    *("It is well|-known", "Wait|...", "example|.com", "It is red|)", "cafe|\u0301", "Él: ¿|Qué"),
    *("me@|example", "max_|length", "https://|example", "\\|alpha", "Rome\u2014|the"),
    *("Tokyo in Japanese is| 東京", "Chinese:| 花", "我喜欢iPhone|手机", "共有3|个", "Yes|。"),
    *("Q:Italy\nA:Rome\nQ:Japan\nA:|Tokyo", "Q: Italy\nA: Rome\nQ: Japan\nA:| Tokyo"),
    *("Compute 12 + 30.| 42", "Add 3 and 4.| 7", "Born in 1990.| 20 years", "1.5 + 2.|5"),
    *("It costs $1999.|99", "1 + 2 = 3.|0", "hot->cold\nbig->|small", "big ->| small", "1=>|2"),
    *("hot:cold, big:|small", "Q: Is it mailto:me?\nA:| Yes", "a,b,c,|d", "a, b, c,| d"),
    *("x = np.|array", "self.|_items", "os.path.|join", "www.example.|com", "f(config.|width"),
    *("import torch\nx = torch.|zeros", "tree.left = tree.|right", "my_list.|append", "f().|x"),
    *("Name a colour.| red", "See example.com.| yes", "e.g.| red", "In the U.S.| yes"),
    *("It is x = np.| Then", "We import rice.| yes", "It is a cat. It is a cat.| yes"),
]


def test_an_answer_joins_its_prompt_as_in_running_text(lab, tiny_model, reference_model):
    pairs = [text.split("|") for text in RUNNING_TEXTS]
    prompts = [{"text": text, "answers": {"it": rest.removeprefix(" ")}} for text, rest in pairs]
    table = lab.tokenize(tiny_model("qwen3"), prompts)
    decode = reference_model("qwen3").tokenizer.decode
    actual = [f"{row.text}|{decode(row.answers['it'])}" for row in table.itertuples()]
    assert actual == RUNNING_TEXTS


def test_a_year_after_a_number_is_refused_as_ambiguous(lab, tiny_model, reference_model):
    model, prompt = tiny_model("qwen3"), {"text": "Apollo 11", "answers": {"it": "1969"}}
    with pytest.raises(sx.InvalidSpec, match=r"^prompts\[0\]\.answers\.it: '1969' may be a year"):
        lab.tokenize(model, [prompt])
    table = lab.tokenize(model, [prompt | {"join": "exact"}, prompt | {"answers": {"it": " 1969"}}])
    decode = reference_model("qwen3").tokenizer.decode
    assert [decode(answers["it"]) for answers in table.answers] == ["1969", " 1969"]


def test_prompts_of_one_length_with_one_answer_each_get_their_own_separator(lab, tiny_model):
    prompts = [{"text": f"is x{last}", "answers": {"it": "7"}} for last in "1 .\n,($"]
    table = lab.tokenize(tiny_model("qwen3"), prompts)
    assert table.n_tokens.nunique() == 1
    assert [len(answers["it"]) for answers in table.answers] == [1, 1, 2, 1, 2, 1, 1]


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ({"text": "The capital is "}, "Rome"),
        ({"text": "The capital is "}, " Rome"),
        ({"text": "The capital is\n  "}, "Rome"),
        ({"messages": [{"role": "assistant", "content": "It is "}]}, "Rome"),
    ],
)
def test_a_trailing_space_that_belongs_to_the_answer_is_refused(prompt, answer, lab, tiny_model):
    model, prompt = tiny_model("llama"), {**prompt, "answers": {"it": answer}}
    with pytest.raises(sx.InvalidSpec, match=r"^prompts\[1\]\.answers\.it: .*ends in a space"):
        lab.tokenize(model, ["The capital is ", prompt])
    assert lab.tokenize(model, [{**prompt, "join": "exact"}]).text[0].endswith(" ")


def test_a_word_that_a_lens_tracks_after_a_trailing_space_is_refused(lab, tiny_model):
    def run_readout(join="auto", **fields):
        prompts = [{"text": "The capital is ", "join": join}]
        measure = sx.LensReadout(layers=[0], top_k=0, **{"tokens": ["Rome"]} | fields)
        return lab.run({"model": tiny_model("qwen3"), "prompts": prompts, "measures": [measure]})

    with pytest.raises(sx.InvalidSpec, match=r'tokens\[0\]: prompt "0" ends in a space'):
        run_readout()
    for fields in ({"join": "exact"}, {"tokens": ["7"]}, {"positions": -2}):
        assert len(run_readout(**fields)["lens"]) == 1


@pytest.mark.real_weights
def test_gpt2_scores_are_those_of_the_joined_text(lab):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    texts = ["The capital of France?\n\n", "The capital of Germany?\n\n", "From 1732 to 17"]
    answers = ["Paris", "Paris", "45"]
    prompts = [
        {"text": text, "answers": {"it": answer}, "spans": {"end": [len(text) - 2, len(text)]}}
        for text, answer in zip(texts, answers, strict=True)
    ]
    result = lab.run({"model": GPT2, "prompts": prompts, "measures": [{"kind": "answers"}]})
    for index, (text, answer) in enumerate(zip(texts, answers, strict=True)):
        *context, target = tokenizer.encode(text + answer)
        with torch.no_grad():
            expected = model(torch.tensor([context])).logits[0, -1].log_softmax(-1)[target]
        assert result["prompts"].token_ids[index] == context
        assert result["answers"].logprob[index] == pytest.approx(expected.item(), abs=1e-3)
    assert result["prompts"].spans[0] == {"end": [5, 6]}
    assert lab.tokenize(GPT2, texts[0]).token_ids[0] == tokenizer.encode(texts[0])
