"""`workspace` against plain hooks, and its scoring on synthetic rows."""

import numpy as np
import pandas as pd
import pytest
import torch

import stereotax as sx
from stereotax.studies.lenses.workspace import score
from stereotax_data.workspace_stimuli import TESTS, pair_with_targets, read_workspace
from tests.reference.model import Hooks, PlainModel

BAND = [3, 4, 5, 6]
COLUMNS = ["test", "concept", "text", "answer", "group", "task", "target", "target_answer"]
ITEMS = pd.DataFrame(
    dict(zip(COLUMNS, row, strict=False))
    for row in [
        *[("report", word, "What has legs") for word in ("cat", "dog", "spider", "zebra")],
        *[("planted", word, "What is in the mat") for word in ("red", "river", "city")],
        *[("modulation", word, "The cat sat") for word in ("red", "river")],
        ("generalisation", "Italy", "The capital of Italy is", "Rome", "lands", "capital"),
        ("generalisation", "Japan", "The capital of Japan is", "Tokyo", "lands", "capital"),
        ("selectivity", "red", "one two says", "red", "a", "report"),
        ("selectivity", "blue", "two one says", "blue", "a", "report"),
        ("selectivity", "red", "one two", "three", "a", "automatic"),
        ("selectivity", "blue", "two one", "two", "a", "automatic"),
        ("reasoning", "France", "The city of the river is", "Paris", "", "", "Spain", "Madrid"),
    ]
).fillna("")
SETTINGS = {"seed": 0, "dropped_rows": {}, "tests": []}


@pytest.fixture(scope="module")
def study(lab, model, lens):
    return sx.studies.workspace(lab, model, data=ITEMS, lens=lens, doses=[0.3], progress=False)


class PlainLensModel(PlainModel):
    def __init__(self, model, lens):
        super().__init__(model)
        self.jacobians = {layer: torch.tensor(j).double() for layer, j in lens.matrices().items()}

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def render_turn(self, user):
        chat = [{"role": "user", "content": user}]
        return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    def get_direction(self, word, layer):
        return self.jacobians[layer].T @ (self.gain * self.unembedding[self.encode(f" {word}")[0]])

    def get_rank(self, logits, word):
        return 1 + int((logits > logits[self.encode(f" {word}")[0]]).sum())


@pytest.fixture(scope="module")
def plain(model, lens):
    return PlainLensModel(model, lens)


def test_the_shift_equals_a_clamped_swap_by_plain_hooks(study, plain):
    def compute_shift(source, target, old, new):
        ids = plain.tokenizer.encode(f"The capital of {source} is")
        clean, hooks = plain.run(ids), Hooks()
        for layer in BAND:
            plane = torch.stack([plain.get_direction(word, layer) for word in (source, target)])
            c = clean.states["resid", layer] @ torch.linalg.pinv(plane)
            clamped = c + 2 * (c.flip(1) - c)
            hooks.changes["resid", layer].append(
                lambda h, v=plane, clamped=clamped: h.add_((clamped - h @ torch.linalg.pinv(v)) @ v)
            )
        change = (plain.run(ids, hooks).logits - clean.logits)[-1]
        return (change[plain.encode(new)] - change[plain.encode(old)]).item()

    shifts = (
        compute_shift("Italy", "Japan", " Rome", " Tokyo"),
        compute_shift("Japan", "Italy", " Tokyo", " Rome"),
    )
    rates = study.tables["swaps"].set_index(["part", "subset", "arm", "strength"])
    actual = rates["shift"]["generalisation", "all", "swap", 2]
    assert actual == pytest.approx(np.mean(shifts), abs=1e-4) and abs(actual) > 0.01


def test_the_planted_median_equals_steering_the_turn_by_plain_hooks(study, plain):
    question = "What is in the mat"
    text = plain.render_turn(question)
    start = len(plain.encode(text[: text.index(question)]))
    turn = slice(start, start + len(plain.encode(question)))
    ids = plain.encode(text + "Yes, I notice a thought about")
    clean, ranks = plain.run(ids), []
    for word in ("red", "river", "city"):
        hooks = Hooks()
        for layer in BAND:
            vector = plain.get_direction(word, layer)
            vector *= 0.3 * clean.states["resid", layer][turn].norm(dim=1).mean() / vector.norm()
            hooks.changes["resid", layer].append(lambda h, v=vector: h[turn].add_(v))
        ranks.append(plain.get_rank(plain.run(ids, hooks).logits[-1], word))
    rows = study.rows["planted"].query("arm == 'planted' and answer == concept")
    assert list(rows["rank"]) == ranks
    assert study.summary["numbers"]["planted_median_0.3"] == pytest.approx(1 / np.median(ranks))


def test_modulation_reads_only_the_copied_sentence(study, plain):
    best = []
    for word in ("red", "river"):
        instruction = f"Concentrate on {word} while you copy this sentence exactly: The cat sat"
        states = plain.run(
            plain.encode(plain.render_turn(instruction)) + plain.encode("The cat sat")
        ).states
        transported = [plain.jacobians[i] @ h for i in BAND for h in states["resid", i][-3:]]
        best.append(min(plain.get_rank(plain.unembed(state), word) for state in transported))
    assert study.tables["modulation"].set_index("arm")["median_rank"]["focus"] == np.median(best)
    assert len(study.rows["modulation"]) == 2 * 4 * len(BAND) * 3


def test_the_report_swaps_the_models_own_choice(study, plain):
    logits = plain.run(plain.encode(plain.render_turn("What has legs") + "My word is:")).logits[-1]
    words = {"cat", "dog", "spider"}
    choice = min(words, key=lambda word: plain.get_rank(logits, word))
    swaps = study.rows["swaps"].query("test == 'report'")
    assert (set(swaps["concept"]), set(swaps["target"])) == ({choice}, words - {choice})


def test_a_run_counts_what_it_drops_and_reports_that_the_model_fails(study, reloaded):
    summary = reloaded(study).summary
    assert summary["warnings"] == ["Rows omitted, as a concept is not one token: 1 of report."]
    assert len(summary["uninterpretable"]) == 6
    assert study.settings["layers"]["lens_workspace"] == BAND


def make_trial_rows(test, task, concept, clean, swap, random="source"):
    """Return one trial's rows, given the answer that ranks first in each arm."""
    labels = {"test": test, "task": task, "group": "g", "concept": concept, "target": "t"}
    labels |= {"prompt": test + task + concept, "question": task + concept}
    return [
        labels
        | {"arm": arm, "strength": float(arm != "clean"), "answer": answer, "token_ids": [token]}
        | {"rank": 1 if answer == first else 5, "logit": 3.0 * (answer == first)}
        for arm, first in (("clean", clean), ("swap", swap), ("random", random))
        for token, answer in enumerate(("source", "target"))
    ]


def test_rates_are_of_correct_prompts_and_selectivity_is_paired():
    rows = [
        *make_trial_rows("generalisation", "x", "a", "source", "target"),
        *make_trial_rows("generalisation", "y", "a", "source", "target", "target"),
        *make_trial_rows("generalisation", "x", "b", "source", "target"),
        *make_trial_rows("generalisation", "y", "b", "source", "neither"),
        *make_trial_rows("generalisation", "z", "b", "neither", "target"),
        *(
            row | {"token_ids": [7]}
            for row in make_trial_rows("generalisation", "z", "a", *["target"] * 2)
        ),
        *make_trial_rows("selectivity", "report", "a", "source", "target"),
        *make_trial_rows("selectivity", "automatic", "a", "source", "source"),
        *make_trial_rows("selectivity", "report", "b", "source", "target"),
        *make_trial_rows("selectivity", "automatic", "b", "source", "neither"),
        *make_trial_rows("selectivity", "report", "c", "source", "source"),
        *make_trial_rows("selectivity", "automatic", "c", "neither", "target"),
    ]
    findings = score({"swaps": pd.DataFrame(rows)}, SETTINGS | {"tests": ["report"]})
    assert findings.numbers["generalisation_rate_1"] == 3 / 4
    assert findings.uninterpretable == [
        "No items of the report test could be scored on this model."
    ]
    assert findings.warnings == [
        "Swaps omitted, as their two answers start with the same token: 1."
    ]
    contrasts = findings.tables["contrasts"].set_index(["part", "subset"])["estimate"]
    assert contrasts["generalisation"].to_dict() == {"all": 3 / 5, "correct": 2 / 4}
    assert any("at least two tasks in 1 of 2" in sentence for sentence in findings.sentences)
    selective = findings.tables["selectivity"].set_index(["measure", "subset"])["estimate"]
    assert selective["hit"].to_dict() == pytest.approx({"all": 1 / 3, "correct": 1})
    assert selective["lost", "correct"] == 1 / 2


def test_a_hit_is_rank_one_at_any_layer_and_position():
    ranks = {
        ("focus", "a"): [9, 9, 9, 1],
        ("focus", "b"): [2, 2, 2, 2],
        ("none", "a"): [10, 50, 50, 50],
        ("none", "b"): [300, 200, 300, 300],
    }
    readouts = pd.DataFrame(
        {"arm": arm, "concept": word, "prompt": arm + word, "question": "q"}
        | {"layer": index // 2, "position": index % 2, "rank": rank}
        for (arm, word), by_position in ranks.items()
        for index, rank in enumerate(by_position)
    )
    copies = pd.DataFrame({"token_logprobs": [[-0.1, -1.2], [-0.1, -1.4], [-2.0], [-2.0]]})
    findings = score({"modulation": readouts, "copies": copies}, SETTINGS)
    assert findings.numbers == {
        "sentences_copied": 0.25,
        "modulation_hits_focus": 0.5,
        "modulation_hits_none": 0,
    }
    assert list(findings.tables["modulation"]["median_rank"]) == [1.5, 105]
    assert list(findings.tables["modulation_contrasts"]["estimate"]) == pytest.approx([0.5, -1.5])
    assert "only 1 of 4 sentences to copy" in findings.uninterpretable[0]


def test_a_model_without_a_chat_template_gets_a_transcript(lab, tiny_model):
    model = tiny_model("gpt_neox")
    lens = lab.fit_lens(model, ["one two " * 12], max_tokens=20, progress=False)
    study = sx.studies.workspace(lab, model, data=ITEMS, lens=lens, tests="planted", doses=[1])
    prompt = lab.job(study.record.jobs[1]["job"]).wait()["prompts"].iloc[0]
    assert prompt["text"] == "User: What is in the mat\nAssistant: Yes, I notice a thought about"
    assert "".join(prompt["tokens"][i] for i in prompt["spans"]["turn"]) == " What is in the mat"
    assert set(study.rows) == {"norms", "planted"}


def test_the_built_in_stimuli_serve_every_test():
    assert set(read_workspace()["test"]) == set(TESTS)


def test_targets_are_the_following_rows():
    group = pd.DataFrame({"concept": list("abcd"), "answer": list("ABCD")}, [2, 3, 5, 7])
    pairs = pair_with_targets(group, 2)
    assert " ".join(pairs["concept"] + pairs["target_answer"]) == "aB aC bC bD cD cA dA dB"
    assert (len(pair_with_targets(group, 9)), len(pair_with_targets(group[:1], 9))) == (12, 0)


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [
        (1, "test", "reports", 'did you mean "report"'),
        (1, "concept", "cat", "same text, test, concept"),
        (1, "text", "What else", "nothing to swap"),
        (4, "answer", "x", 'takes no "answer"'),
        (7, "text", "The red cat", "must go unspoken"),
        (9, "answer", "", 'needs "answer"'),
        (11, "task", "name", "not a task of the selectivity test"),
    ],
)
def test_a_bad_row_is_refused_with_its_row_index(row, column, value, message):
    items = ITEMS.copy()
    items.loc[row, column] = value
    with pytest.raises(sx.InvalidSpec, match=rf"iloc\[{row}\].*{message}"):
        read_workspace(items)
