"""`knockout` against plain hooks, and its selection of a window on synthetic rows."""

import pytest
import torch

import stereotax as sx
from stereotax.studies.circuits.knockout import score
from stereotax_data.grids import load_grid
from tests.reference.model import Hooks, PlainModel

OPERANDS = {"Italy": "Rome one", "Japan": "Tokyo two", "Spain": "Madrid red", "red cat": "dog mat"}
GRID = [
    {"operand": operand, "operator": operator, "answer": answer}
    | {"template": "The {operator} of the {operand} in Rome is"}
    for operand, answers in OPERANDS.items()
    for operator, answer in zip(("capital", "river"), answers.split(), strict=True)
]


@pytest.fixture(scope="module")
def plain(model):
    return PlainModel(model)


@pytest.fixture(scope="module")
def study(lab, model):
    return sx.studies.knockout(lab, model, data=GRID, progress=False)


def test_windows_and_keys_follow_the_method(study, reloaded):
    windows = reloaded(study).tables["sweep"].query("keys == 'entity'")
    assert list(zip(windows["width"], windows["start"], strict=True)) == [
        *((1, start) for start in range(8)),
        *((2, start) for start in range(7)),
    ]
    assert windows["depth"].iloc[-1] == pytest.approx(100 * (6 + 1) / 7)
    for keys in study.rows["keys"].to_dict("records"):
        assert len(keys["filler"]) == len(keys["entity"])
        excluded = {0, len(keys["tokens"]) - 1, *keys["entity"], *keys["operator"]}
        assert not excluded & set(keys["filler"])


@pytest.mark.parametrize(
    ("role", "keys"), [("entity", [5, 6]), ("operator", [2]), ("filler", None)]
)
def test_generation_under_a_knockout_equals_plain_hooks(study, plain, role, keys):
    keys = keys or study.rows["keys"]["filler"].iloc[-1]
    ids = plain.tokenizer.encode("The river of the red cat in Rome is")
    query = len(ids) - 1
    for _ in range(8):
        mask = torch.zeros(4, len(ids), len(ids), dtype=torch.bool)
        mask[:, query:, keys] = True
        ids.append(int(plain.run(ids, Hooks(blocked={0: mask, 1: mask})).logits[-1].argmax()))
    generations = study.rows["generations"].query("prompt == 'o3k1'")
    actual = generations.query("keys == @role and start == 0 and width == 2")["token_ids"].item()
    assert actual == ids[-8:] != generations["token_ids"].iloc[0]


def test_the_window_is_selected_on_one_half_and_tested_on_the_other(study):
    grid, cells = load_grid(GRID), study.rows["generations"].copy()
    cells["text"] = [grid[o, k].answer for o, k in cells[["operand", "operator"]].to_numpy()]
    # The first half ties in the windows at 2 and 5; the second half fails far more at 5.
    wrong = {2: ["o0k0", "o1k0", "o2k0"], 5: ["o0k0", "o1k0", "o2k0", "o2k1", "o3k0", "o3k1"]}
    for start, prompts in wrong.items():
        is_in_window = cells.eval("keys == 'entity' and width == 2") & (cells["start"] == start)
        cells.loc[is_in_window & cells["prompt"].isin(prompts), "text"] = "nothing"

    findings = score(study.rows | {"generations": cells}, study.settings)

    assert not findings.uninterpretable
    assert (findings.numbers["held_out_layers"], findings.numbers["all_layers"]) == ("2–3", "5–6")
    assert findings.numbers["held_out_accuracy"] == {
        "none": 1,
        "entity": 0.75,
        "operator": 1,
        "filler": 1,
    }
    test = findings.tables["paired"].set_index(["operands", "against"]).loc[("all", "filler")]
    assert (test["only_a"], test["only_b"], test["estimate"]) == (0, 6, -0.75)
    assert test["p"] == pytest.approx(2 / 2**4)  # the six prompts are of four operands
    published = score(study.rows | {"generations": cells}, study.settings | {"published": True})
    assert published.tables["paired"]["p"].min() == pytest.approx(2 / 2**6)


def test_a_prompt_with_no_filler_and_an_entity_at_the_sink_are_flagged(lab, tiny_model):
    grid = [row | {"template": "{operand} {operator} is"} for row in GRID[:4]]
    study = sx.studies.knockout(lab, tiny_model("qwen2"), data=grid, progress=False)
    assert "4 of 4 prompts have fewer filler" in study.warnings[0]
    assert "entity starts at position 0" in study.warnings[1]
    assert set(study.tables["paired"]["against"]) == {"operator"}


@pytest.mark.parametrize(("published", "filler_size"), [(False, 0), (True, 1)])
def test_a_filler_smaller_than_the_entity_is_used_only_if_published(
    lab, tiny_model, published, filler_size
):
    grid = [row | {"template": "The {operator} {operand} is"} for row in GRID[4:]]
    options = {"data": grid, "published": published, "progress": False}
    study = sx.studies.knockout(lab, tiny_model("llama"), **options)
    # After BOS, "The" is the only filler, and "red cat" is two tokens.
    assert list(study.rows["keys"]["filler"].map(len)) == [1, 1, filler_size, filler_size]
    assert ("weaker on 2" if published else "omits 2 of them.") in study.warnings[0]
