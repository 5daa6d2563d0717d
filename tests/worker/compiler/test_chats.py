"""What the model reads of a chat, under templates with the real families' behaviour."""

import shutil
from functools import cache

import pytest
import torch
from transformers import AutoTokenizer

import stereotax as sx
from tests import chat_templates
from tests.tiny import BOS


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


USER = make_message("user", "What is the capital of Italy?")
USER_TURN = f"<|im_start|>user\n{USER['content']}<|im_end|>"
HEADER = f"{USER_TURN}\n<|im_start|>assistant\n"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
THOUGHT = "<think>\nThe river is red\n</think>\n\nIt is Rome"
TOOLS = [{"type": "function", "function": {"name": "find_city", "parameters": {"type": "object"}}}]
CALL = {"id": "a1", "function": {"name": "find_city", "arguments": '{"country": "Italy"}'}}
TOOL_CHAT = [
    USER,
    make_message("assistant", None, tool_calls=[CALL]),
    make_message("tool", "Rome", tool_call_id="a1"),
]

_GENERATION_HEADER = r"'<|im_start|>assistant\n'"
TEMPLATES = {
    "always thinks": chat_templates.PLAIN.replace(
        _GENERATION_HEADER, _GENERATION_HEADER + r" + '<think>\n'"
    ),
    "ends in a space": chat_templates.PLAIN.replace(r"+ '\n' +", "+ ': ' +").replace(
        _GENERATION_HEADER, "'<|im_start|>assistant: '"
    ),
    "parses date": "{{ strftime_now('%Y-%m-%d')[8:] | int - 1 }} {{ strftime_now('%A %-d %B') }}"
    + chat_templates.PLAIN,
}


@pytest.fixture(scope="module")
def get_model(tiny_model, tmp_path_factory):
    """The directory of a tiny family, or of a tiny GPT-2 with one of `TEMPLATES`."""

    @cache
    def get_model(name):
        if name not in TEMPLATES:
            return tiny_model(name)
        directory = shutil.copytree(tiny_model("gpt2"), tmp_path_factory.mktemp("chat") / "model")
        (directory / "chat_template.jinja").write_text(TEMPLATES[name])
        return str(directory)

    return get_model


@pytest.fixture
def tokenize(lab, get_model):
    def tokenize(name, messages, **fields):
        return lab.tokenize(get_model(name), [{"messages": messages, **fields}]).iloc[0]

    return tokenize


def get_span_text(row):
    return "".join(row.tokens[position] for position in row.spans["it"])


@pytest.mark.parametrize("name", ["mistral", "llama", "qwen3", "ends in a space"])
@pytest.mark.parametrize("answer", ["Rome", "(Rome)"])
def test_prompt_and_answer_are_the_start_of_the_templates_own_chat(
    name, answer, tokenize, get_model
):
    row = tokenize(name, [USER], answers={"it": answer})
    chat = AutoTokenizer.from_pretrained(get_model(name)).apply_chat_template(
        [USER, make_message("assistant", answer)], date_string=chat_templates.TEMPLATE_DATE
    )
    actual = row.token_ids + row.answers["it"]
    assert actual == chat.input_ids[: len(actual)]


def test_an_answer_after_a_separator_gets_the_models_own_score(run, reference_model):
    model = reference_model("mistral")
    *context, target = model.tokenizer.encode(f"{USER_TURN} Rome")
    expected = torch.log_softmax(model.run(context).logits[-1], -1)[target].item()
    prompts = [
        {"messages": [USER], "answers": {"it": "Rome"}},
        {"messages": [USER], "answers": {"it": " Rome"}},
        {"messages": [USER, make_message("assistant", "")], "answers": {"it": "Rome"}},
        {"messages": [USER], "answers": {"it": "Rome"}, "join": "exact"},
    ]
    table = run("mistral", prompts, [{"kind": "answers"}])["answers"]
    assert table.logprob[:3].tolist() == pytest.approx([expected] * 3, abs=1e-4)
    assert model.tokenizer.decode(table.token_ids[3]) == "Rome"


@pytest.mark.parametrize(
    ("name", "thinking", "prefill", "expected"),
    [
        ("qwen3", True, "<think>\nThe river", f"{HEADER}<think>\nThe river"),
        ("qwen3", False, "<think>\nThe river", f"{HEADER}<think>\nThe river"),
        ("qwen3", False, THOUGHT, HEADER + THOUGHT),
        ("qwen3", True, "Red\n</think>\n\nIt", f"{HEADER}<think>\nRed\n</think>\n\nIt"),
        ("qwen3", False, "It is", f"{HEADER}{EMPTY_THOUGHT}It is"),
        ("qwen3", True, "It is", f"{HEADER}It is"),
        ("always thinks", True, "The river", f"{HEADER}<think>\nThe river"),
        ("always thinks", True, "<think>\nThe river", f"{HEADER}<think>\nThe river"),
        ("always thinks", False, "It is", f"{HEADER}It is"),
        ("gemma2", False, "\n It is:\n\n", f"{BOS}{HEADER}\n It is:\n\n"),
        ("gemma2", False, "It is ", f"{BOS}{HEADER}It is "),
        ("mistral", False, "It is\n", f"{BOS}{USER_TURN} It is\n"),
        ("ends in a space", False, "It", f"{USER_TURN}\n<|im_start|>assistant: It"),
    ],
)
def test_a_prefill_follows_the_generation_prompt_as_written(
    name, thinking, prefill, expected, tokenize
):
    row = tokenize(name, [USER, make_message("assistant", prefill)], thinking=thinking)
    assert row.text == expected.replace("user\n", "user: " if "space" in name else "user\n")


def test_an_answer_after_a_closed_thought_gets_the_templates_separator(tokenize, reference_model):
    prefill = make_message("assistant", "<think>\nRed\n</think>")
    row = tokenize("qwen3", [USER, prefill], answers={"it": "Rome"}, thinking=True)
    assert reference_model("qwen3").tokenizer.decode(row.answers["it"]) == "\n\nRome"


def test_an_answer_is_not_scored_inside_a_thought_that_was_not_requested(tokenize):
    with pytest.raises(sx.InvalidSpec, match=r'^prompts\[0\]\.answers: .*<think>.*"assistant"'):
        tokenize("always thinks", [USER], answers={"it": "Rome"})
    reply = make_message("assistant", "")
    assert tokenize("always thinks", [USER, reply], answers={"it": "Rome"}).text == HEADER
    assert tokenize("always thinks", [USER]).text == f"{HEADER}<think>\n"


def test_the_system_message_is_kept_before_a_prefill(tokenize):
    messages = [make_message("system", "Be red"), USER, make_message("assistant", "It is")]
    row = tokenize("mistral", messages, spans={"it": {"message": 0}})
    assert row.text == f"{BOS}<|im_start|>user\nBe red\n\n{USER['content']}<|im_end|> It is"
    assert get_span_text(row) == "Be red"


@pytest.mark.parametrize(
    ("messages", "span", "expected"),
    [
        ([USER, make_message("assistant", "<think>\nThe river is")], "river", " river"),
        ([USER, make_message("assistant", THOUGHT)], "river is", " river is"),
        ([USER, make_message("assistant", THOUGHT)], "Rome", " Rome"),
        ([USER, make_message("assistant", THOUGHT)], {"message": 1}, THOUGHT),
        ([USER, make_message("assistant", THOUGHT), USER], "Rome", " Rome"),
        ([USER, make_message("assistant", THOUGHT), USER], {"message": 1}, "It is Rome"),
        (
            [USER, {**TOOL_CHAT[1], "content": "<think>The river is</think>"}, TOOL_CHAT[2]],
            "river",
            " river",
        ),
    ],
)
def test_spans_are_found_in_and_after_a_thought(messages, span, expected, tokenize):
    assert get_span_text(tokenize("qwen3", messages, spans={"it": span}, thinking=True)) == expected


def test_tools_and_calls_reach_the_model(tokenize):
    row = tokenize("qwen3", TOOL_CHAT, tools=TOOLS, thinking=True, spans={"it": "Rome"})
    assert row.text == (
        '<|im_start|>system\n[{"type": "function", "function": {"name": "find_city", '
        f'"parameters": {{"type": "object"}}}}}}]<|im_end|>\n{HEADER}'
        '<call>{"name": "find_city", "arguments": {"country": "Italy"}}</call><|im_end|>\n'
        "<|im_start|>tool\nRome<|im_end|>\n<|im_start|>assistant\n"
    )
    assert get_span_text(row) == "Rome"


@pytest.mark.parametrize(
    ("name", "kwargs", "expected"),
    [
        ("llama", None, f"{BOS}26 Jul 2024\n{HEADER}"),
        ("llama", {"date_string": "1 May 2001"}, f"{BOS}1 May 2001\n{HEADER}"),
        ("parses date", None, f"25 Friday 26 July{HEADER}"),
        ("qwen3", {"enable_thinking": True}, HEADER),
    ],
)
def test_a_template_gets_a_fixed_date_and_its_kwargs(name, kwargs, expected, tokenize):
    assert tokenize(name, [USER], template_kwargs=kwargs).text == expected


@pytest.mark.parametrize(
    ("name", "messages", "fields", "error"),
    [
        ("qwen3", [make_message("developer", "What"), USER], {}, r'messages\[0\]: .*"developer"'),
        ("qwen2", [USER, {**USER, "role": "developer"}], {}, r'messages\[1\]: .*"developer"'),
        ("mistral", [USER, make_message("system", "Be red"), USER], {}, r'\[1\]: .*"system"'),
        ("qwen3", [USER, make_message("assistant", "Red</think>"), USER], {}, r"messages\[1\]: "),
        ("mistral", TOOL_CHAT, {}, "messages: .*no turn has the role tool"),
        ("llama", TOOL_CHAT, {}, r"messages\[1\]\.tool_calls\[0\]: .*leaves it out"),
        ("llama", [USER], {"tools": TOOLS}, "tools: .*leaves them out"),
        ("llama", [USER], {"template_kwargs": {"date_strng": ""}}, "date_strng: .*no variable"),
        ("llama", [USER], {"template_kwargs": {"chat_template": "a"}}, "chat_template: .*reserved"),
        ("llama", [USER], {"template_kwargs": {"messages": []}}, "messages: .*reserved"),
        ("qwen3", TOOL_CHAT[:2], {}, "the last message has tool_calls"),
        ("qwen3", [{"role": "user"}], {}, "content is required"),
        ("qwen3", [{**USER, "tool_calls": [CALL]}, USER], {}, 'needs the role "assistant"'),
        (
            "qwen3",
            [USER, make_message("assistant", THOUGHT), USER],
            {"spans": {"it": "river"}},
            r"spans\.it: .*removes or rewrites this part of message 1",
        ),
    ],
)
def test_what_the_model_would_not_read_is_refused_by_name(name, messages, fields, error, tokenize):
    with pytest.raises(sx.InvalidSpec, match=rf"^prompts\[0\].*{error}"):
        tokenize(name, messages, **fields)
