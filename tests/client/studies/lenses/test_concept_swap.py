"""`concept-swap` against plain hooks, and its scoring on synthetic rows."""

from itertools import product

import pandas as pd
import pytest
import torch

import stereotax as sx
from stereotax.studies.lenses.concept_swap import score
from tests import tiny
from tests.reference.model import Hooks, PlainModel

BANDS = {"early": (0, 1, 2), "workspace": (3, 4, 5, 6)}
ARTICLE = {"text": "What has legs is", "noun": "spider", "article": "a"}
ARTICLE |= {"swap_noun": "river", "swap_article": "the"}


@pytest.fixture(scope="module")
def plain(model):
    return PlainModel(model)


def get_token_id(plain, word):
    return plain.tokenizer.encode(" " + word, add_special_tokens=False)[0]


def compute_swapped_logits(plain, lens, text, source, target, layers):
    """Return logits under h + ⟨h, ŝ⟩(t̂ − ŝ) at every position, with gain-free directions."""
    hooks, matrices = Hooks(), lens.matrices()
    for layer in layers:
        rows = plain.unembedding[[get_token_id(plain, source), get_token_id(plain, target)]]
        s, t = torch.nn.functional.normalize(rows @ torch.tensor(matrices[layer]).double())
        hooks.changes["resid", layer].append(lambda h, s=s, t=t: h.add_((h @ s).outer(t - s)))
    return plain.run(plain.tokenizer.encode(text), hooks).logits[-1]


@pytest.fixture(scope="module")
def questions(plain, lens):
    """Four questions that the tiny model answers correctly. A plain transfer flips the first."""
    words = {get_token_id(plain, word): word for word in tiny.WORDS}
    texts = [f"The {a} {b}" for a, b in product(tiny.WORDS[2:20], tiny.WORDS[2:20])]
    tops = (
        plain.causal_lm(torch.tensor(plain.tokenizer(texts)["input_ids"])).logits[:, -1].argmax(1)
    )
    correct_items = [
        {"text": text, "intermediate": "Italy", "answer": words[top]}
        | {"swap_intermediate": "Japan", "swap_answer": "two" if words[top] == "one" else "one"}
        for text, top in zip(texts, tops.tolist(), strict=True)
        if words.get(top, "Italy") != "Italy"
    ][:4]
    assert len(correct_items) == 4
    for partner, item in product(tiny.WORDS[20:], correct_items):
        logits = compute_swapped_logits(
            plain, lens, item["text"], "Italy", partner, BANDS["workspace"]
        )
        if (answer := words.get(logits.argmax().item(), item["answer"])) != item["answer"]:
            flipping = item | {"swap_intermediate": partner, "swap_answer": answer}
            return [flipping, *(other for other in correct_items if other is not item)]
    pytest.fail("no swap flips an answer of the tiny model")


@pytest.fixture(scope="module")
def study(lab, model, lens, questions):
    multi_token = questions[0] | {"swap_intermediate": "elephant"}
    return sx.studies.concept_swap(
        lab, model, [*questions, multi_token], lens=lens, articles=[ARTICLE], progress=False
    )


def test_margins_and_flips_equal_those_of_plain_hooks(plain, lens, questions, study):
    cells = study.rows["question_cells"].set_index(["swap", "band", "prompt"])
    for (swap, word), band in product([("concept", "intermediate"), ("answer", "answer")], BANDS):
        flips = []
        for row, item in enumerate(questions):
            logits = compute_swapped_logits(
                plain, lens, item["text"], item[word], item[f"swap_{word}"], BANDS[band]
            )
            old, new = get_token_id(plain, item["answer"]), get_token_id(plain, item["swap_answer"])
            margin = (logits[new] - logits[old]).item()
            assert cells["margin"][swap, band, str(row)] == pytest.approx(margin, abs=1e-4)
            flips.append(logits.argmax().item() == new)
        assert study.summary["numbers"][f"two_hop_flip_{band}_{swap}"] == sum(flips) / 4
    assert study.summary["numbers"]["two_hop_flip_workspace_concept"] == 0.25
    assert cells["margin"].groupby("prompt").nunique().eq(7).all()


def test_the_noun_is_read_after_each_forced_article_under_the_edit(plain, lens, study):
    nouns = study.rows["nouns"].query("swap == 'concept' and band == 'workspace'")
    for forced, article in [("answer", "a"), ("swap_answer", "the")]:
        text = f"{ARTICLE['text']} {article}"
        logits = compute_swapped_logits(plain, lens, text, "spider", "river", BANDS["workspace"])
        rows = nouns[nouns["forced"] == forced]
        ids = {logits.argmax().item(), get_token_id(plain, "spider"), get_token_id(plain, "river")}
        assert set(rows["token_id"]) == ids
        assert rows["logit"].tolist() == pytest.approx(logits[rows["token_id"].tolist()], abs=1e-4)


def test_multi_token_words_are_counted_and_the_study_reloads(study, reloaded):
    summary = reloaded(study).summary
    assert summary["interpretable"]
    assert summary["warnings"][0].startswith("1 of 5 two-hop questions are dropped")
    assert summary["settings"]["split_words"] == ["elephant"]


def test_a_model_that_splits_every_item_is_not_interpretable(lab, model, lens):
    study = sx.studies.concept_swap(lab, model, lens=lens, parts=["articles"], progress=False)
    assert study.summary["uninterpretable"] == ["No a/an items could be scored on this model."]


def make_synthetic_rows(tops):
    """Return items and cells. The answer is token 1, the swap's is 2, and the concepts 3 and 4."""
    items = pd.DataFrame(
        {"prompt": list("0123"), "concept": list("wxyz"), "answer": ["a", "an"] * 2}
    )
    cells = pd.DataFrame(
        {"prompt": str(row), "swap": swap, "band": "none" if swap == "clean" else "workspace"}
        | {"token_id": top, "answer_rank": 1 + (top != 1), "swap_answer_rank": 1 + (top != 2)}
        | {"margin": {1: -3.0, 2: 3.0}.get(top, 0.0)}
        for swap, top_tokens in tops.items()
        for row, top in enumerate(top_tokens)
    )
    return items.assign(usable=True, relation=list("ppqq"), concept_id=3, swap_concept_id=4), cells


def score_rows(parts, **rows):
    return score(rows, {"parts": parts, "seed": 0, "layers": {"lens_workspace": [1]}})


def test_the_flip_rate_counts_only_questions_that_were_answered_correctly():
    tops = {"clean": [1, 1, 1, 2], "concept": [2, 2, 4, 2], "random": [1, 9, 1, 2]}
    items, cells = make_synthetic_rows(tops | {"answer": [2, 1, 1, 2]})
    findings = score_rows(["two-hop"], questions=items, question_cells=cells)
    assert findings.tables["two_hop_flips"]["hits"].tolist() == [2, 0, 1]
    assert list(findings.numbers.values()) == pytest.approx([3 / 4, 2 / 3, 0, 1 / 3])
    assert findings.tables["two_hop_leads"]["estimate"].tolist() == pytest.approx([2 / 3, 1 / 3])
    assert findings.tables["two_hop_margins"]["estimate"].tolist() == [5, 1, 2]
    assert findings.tables["two_hop_outcomes"].iloc[0, 2:].tolist() == [2 / 3, 0, 1 / 3, 0]
    assert findings.tables["two_hop_flips_by_relation"]["estimate"].tolist() == [1, 0, 0, 0, 0.5, 0]
    assert not findings.uninterpretable


def test_a_model_that_fails_the_questions_is_not_interpretable():
    items, cells = make_synthetic_rows(
        {"clean": [1, 9, 9, 9], "concept": [2] * 4, "random": [1] * 4}
    )
    findings = score_rows(["two-hop"], questions=items, question_cells=cells)
    assert "only 1 of 4 two-hop questions" in findings.uninterpretable[0]


def test_always_predicting_a_fails_the_article_test_and_nouns_have_their_own_baseline():
    items, cells = make_synthetic_rows(
        {"clean": [1, 2, 1, 2], "concept": [2, 2, 1, 2], "random": [1] * 4}
    )
    tops = {
        "answer": {"clean": [3, 3, 9, 3], "concept": [4, 3, 4, 3], "random": [3] * 4},
        "swap_answer": {"clean": [4, 9, 4, 9], "concept": [4] * 4, "random": [9] * 4},
    }
    nouns = pd.concat(
        make_synthetic_rows(tops_by_swap)[1].assign(
            forced=forced, rank=lambda c, t=t: 1 + (c["token_id"] != t), token_id=t
        )
        for forced, tops_by_swap in tops.items()
        for t in (3, 4)
    )
    findings = score_rows(["articles"], articles=items, article_cells=cells, nouns=nouns)
    assert len(findings.uninterpretable) == 1
    assert 'only 0 of 2 a/an items with "an"' in findings.uninterpretable[0]
    assert findings.numbers["article_flip_workspace_concept"] == 0.5
    flips = findings.tables["noun_flips"]["estimate"]
    assert flips.tolist() == pytest.approx([0, 1 / 3, 0, 1 / 3, 1, 0])
    assert findings.figures["article_flips"].axes
