"""`Result.margin`, on tables with known values and on tiny models."""

import pyarrow as pa
import pytest

import stereotax as sx
from stereotax.margins import compute_margins

SPACE_TOKEN = 5


def create_answers(*rows):
    """Each row: prompt, condition, answer, token ids, their log-probabilities, forced ids."""
    names = ("prompt", "condition", "answer", "token_ids", "token_logprobs", "forced_ids")
    answers = pa.Table.from_pylist([dict(zip(names, row, strict=False)) for row in rows])
    is_space = [[token == SPACE_TOKEN for token in row[3]] for row in rows]
    return answers.append_column("token_is_space", pa.array(is_space))


def test_the_margin_is_read_at_the_first_token_that_differs():
    answers = create_answers(
        ("p", "edited", "b", [7, 2, 9], [-1, -2, -50]),
        ("q", "clean", "a", [3], [-1]),
        ("p", "clean", "a", [7, 1], [-1, -5]),
        ("p", "clean", "b", [7, 2, 9], [-1, -1, -50]),
        ("p", "edited", "a", [7, 1], [-1, -0.5]),
        ("q", "clean", "b", [4, 3], [-4, -9]),
        ("donor", "clean", "other", [4], [-4]),
    )
    assert compute_margins(answers, "a", "b", "clean").to_dict("list") == {
        "prompt": ["q", "p", "p"],
        "condition": ["clean", "clean", "edited"],
        "margin": [3, -4, 1.5],
        "baseline_margin": [3, -4, -4],
        "delta_margin": [0, 0, 5.5],
    }


def test_whitespace_that_differs_is_read_with_the_token_after_it():
    answers = create_answers(
        ("spaced", "clean", "a", [5, 7, 9], [-1, -2, -50]),
        ("spaced", "clean", "b", [6, 9], [-0.5, -50]),
        ("both", "clean", "a", [5, 7], [-1, -2]),
        ("both", "clean", "b", [5, 8], [-1, -6]),
        ("later", "clean", "a", [3, 5, 7], [-9, -1, -2]),
        ("later", "clean", "b", [3, 6], [-9, -4]),
    )
    assert compute_margins(answers, "a", "b", None)["margin"].tolist() == [-2.5, 4, 1]
    assert compute_margins(answers, "b", "a", None)["margin"].tolist() == [2.5, -4, -1]


def test_a_digit_counts_against_a_word(tiny_model):
    prompt = sx.Prompt(text="The cat is", answers={"digit": "7", "word": "Rome"})
    spec = sx.Experiment(model=tiny_model("qwen3"), prompts=[prompt], measures=[sx.Answers()])
    result = sx.local(device="cpu").run(spec)
    digit, word = result["answers"]["token_logprobs"]
    assert (len(digit), len(word)) == (2, 1)
    assert result.margin("digit", "word")["margin"][0] == pytest.approx(sum(digit) - sum(word))


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (([1, 2], [-1, -1]), ([1, 2], [-1, -1]), "same tokens"),
        (([1], [-1]), ([1, 2], [-1, -1]), "start of the other"),
        (([1], [-1], []), ([1], [-1], []), '"tokens": "all"'),
        (([1], [-1], [5]), ([2], [-1], []), "different whitespace"),
    ],
)
def test_answers_with_no_comparable_token_are_refused(a, b, reason):
    with pytest.raises(sx.InvalidSpec, match=f'prompt "p".*{reason}'):
        compute_margins(
            create_answers(("p", "clean", "a", *a), ("p", "clean", "b", *b)), "a", "b", None
        )


def test_missing_answers_and_baselines_are_named():
    cell = [("a", [1], [-1]), ("b", [2], [-2])]
    answers = create_answers(
        *((p, c, *row) for p, c in [("p", "clean"), ("q", "cut")] for row in cell)
    )
    for arguments, message in [
        ((answers, "a", "c", None), 'no prompt has an answer named "c"'),
        ((answers.slice(0, 3), "a", "b", None), 'prompt "q" has no answer "b"'),
        ((answers, "a", "b", "claen"), 'did you mean "clean"'),
        ((answers, "a", "b", "clean"), 'not run on prompt "q"'),
    ]:
        with pytest.raises(sx.InvalidSpec, match=message):
            compute_margins(*arguments)


@pytest.mark.parametrize("tokens", ["all", "first"])
def test_the_margin_is_the_logit_difference(tiny_model, tokens):
    prompt = sx.Prompt(text="The cat is", answers={"a": "7", "b": "8"}, labels={"set": "digits"})
    result = sx.local(device="cpu").run(
        sx.Experiment(
            model=tiny_model("qwen3"),
            prompts=[prompt],
            measures=[sx.Answers(name="scores", tokens=tokens)],
        )
    )
    a, b = result["scores"]["logit"]
    assert result.margin("a", "b").to_dict("records") == [
        {
            "prompt": "0",
            "condition": "clean",
            "set": "digits",
            "margin": pytest.approx(a - b, abs=1e-5),
        }
    ]
    assert "answers" not in result
    with pytest.raises(sx.NotFound, match='"scores"'):
        result["score"]
    with pytest.raises(sx.InvalidSpec, match='an "answers" measure'):
        result.margin("a", "b", table="prompts")
