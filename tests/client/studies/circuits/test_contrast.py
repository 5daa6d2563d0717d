"""`contrast` against plain hooks."""

import numpy as np
import pytest
import torch

import stereotax as sx
from stereotax_data.pairs import read_contrasts
from tests.chat_templates import TEMPLATE_DATE
from tests.reference.model import Hooks, PlainModel

PAIRS = [
    {"question": f"What is the {thing}", "positive": "The red cat", "negative": "The dog"}
    for thing in ("river", "city", "mat", "spider")
]
CORPUS = ["The cat sat on the mat", "The dog ran to the river in Rome"]


def test_the_vector_its_effect_and_its_kl_equal_plain_hooks(lab, tiny_model, reloaded):
    plain = PlainModel(tiny_model("llama"))
    options = {"data": PAIRS, "corpus": CORPUS, "layers": [1], "doses": [0, 2], "progress": False}
    study = reloaded(sx.studies.contrast(lab, tiny_model("llama"), **options))

    def encode_chat(question, reply):
        turn = f"{TEMPLATE_DATE}\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        return plain.tokenizer.encode(turn + reply)

    def compute_mean_state(question, reply):
        return (
            plain.run(encode_chat(question, reply))
            .states["resid", 1][-len(reply.split()) :]
            .mean(0)
        )

    pairs = study.rows["pairs"]
    built, held_out = (list(pairs["text"][pairs["built"] == side]) for side in (True, False))
    assert len(built) == len(held_out) == 2
    vector = (
        sum(
            compute_mean_state(text, "The red cat") - compute_mean_state(text, "The dog")
            for text in built
        )
        / 2
    )
    assert study.rows["vector"]["values"].item() == pytest.approx(vector.tolist(), abs=1e-4)

    hooks = Hooks()
    hooks.changes["resid", 1].append(lambda state: state.add_(2 * vector))
    red, dog = (plain.tokenizer.encode(word)[-1] for word in (" red", " dog"))
    prompts = [encode_chat(text, "The") for text in held_out]
    logit_changes = torch.stack(
        [(plain.run(i, hooks).logits - plain.run(i).logits)[-1] for i in prompts]
    )
    divergences = []
    for ids in map(plain.tokenizer.encode, CORPUS):
        clean, steered = (plain.run(ids, edit).logits.log_softmax(-1) for edit in (None, hooks))
        divergences += (clean.exp() * (clean - steered)).sum(-1).tolist()
    sweep = study.tables["sweep"].set_index(["vector", "dose"])
    actual = sweep.loc[("contrast", 2)]
    assert actual["estimate"] == pytest.approx(
        float((logit_changes[:, red] - logit_changes[:, dog]).mean()), 1e-3
    )
    assert actual["kl"] == pytest.approx(np.mean(divergences), 1e-3)

    contrasts = study.tables["contrast"].set_index("dose")["estimate"]
    assert contrasts[2] == pytest.approx(actual["estimate"] - sweep.loc[("random", 2), "estimate"])
    controls = study.rows["margins"].query("vector == 'random' and dose == 2")
    assert sorted(controls["sign"]) == [-1, -1, 1, 1] and controls["margin"].nunique() == 4
    assert sweep.loc[("random", 2), "estimate"] == pytest.approx(controls["delta_margin"].mean())
    assert contrasts[0] == 0 and len(study.rows["generations"]) == 2 * 5


def test_a_model_with_no_chat_template_is_not_applicable(lab, tiny_model):
    with pytest.raises(sx.studies.NotApplicable, match="no chat template"):
        sx.studies.contrast(lab, tiny_model("gpt_neox"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (PAIRS[:3], "3 of the 4 pairs"),
        ([*PAIRS, PAIRS[0]], "an earlier row has the same text"),
        ([PAIRS[0] | {"negative": "The red cat"}], "are both"),
    ],
)
def test_pairs_that_cannot_be_held_out_or_contrasted_are_refused(rows, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        read_contrasts(rows)


def test_the_built_in_pairs_are_read():
    assert read_contrasts().shape == (32, 4)
