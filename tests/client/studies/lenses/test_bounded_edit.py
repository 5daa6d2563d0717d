"""`bounded-edit` against plain hooks, and its rules on synthetic rows."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch

import stereotax as sx
from stereotax.studies.lenses import bounded_edit_rules as rules
from stereotax.studies.lenses.bounded_edit import score
from stereotax_data.cities import CURRENCY_CODES, assign_targets, read_cities
from tests.reference.model import Hooks, PlainModel

CITIES = pd.DataFrame(
    [
        ("development", "Rome", "Italy", "EUR"),
        ("development", "Tokyo", "Japan", "JPY"),
        ("evaluation", "Paris", "France", "XPF"),
        ("evaluation", "Old Lyon", "France", "XPF"),
        ("evaluation", "Oslo", "Norway", "NOK"),
        ("evaluation", "Madrid", "Spain", "XOF"),
    ],
    columns=["split", "city", "country", "currency"],
)
WORDINGS = ["What {city} has", "{city} says"]


@pytest.fixture(scope="module")
def study(lab, model, lens):
    return sx.studies.bounded_edit(
        lab, model, data=CITIES, lens=lens, wordings=WORDINGS, max_new_tokens=3, progress=False
    )


def test_the_gain_equals_a_capped_swap_by_plain_hooks(study, model, lens):
    plain, choice = PlainModel(model), study.settings["choice"]
    jacobian = torch.tensor(lens.matrices()[choice["block"]]).double()

    def encode(text):
        return plain.tokenizer.encode(text, add_special_tokens=False)

    def compute_gain(city, wording, countries, codes):
        chat = [{"role": "user", "content": wording.format(city=city)}]
        text = plain.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        prefix = text if choice["at"] == "query" else text[: text.index(city) + len(city)]
        prompt, position = encode(text), len(encode(prefix)) - 1
        rows = plain.unembedding[[encode(f" {country}")[0] for country in countries]]
        plane = jacobian.T @ (plain.gain * rows).T

        def apply_swap(state):
            c = torch.linalg.pinv(plane) @ state[position]
            delta = plane @ (c.flip(0) - c)
            state[position] += delta * min(1, choice["cap"] * state[position].norm() / delta.norm())

        def compute_logprob(code, hooks):
            logits = plain.run(prompt + encode(code), hooks).logits[len(prompt) - 1 : -1]
            return (
                logits.log_softmax(-1).gather(1, torch.tensor(encode(code))[:, None]).sum().item()
            )

        edited = Hooks()
        edited.changes["resid", choice["block"]].append(apply_swap)
        source, target = (
            compute_logprob(code, edited) - compute_logprob(code, None) for code in codes
        )
        return target - source

    forward, backward = (("France", "Spain"), ("XPF", "XOF")), (("Spain", "France"), ("XOF", "XPF"))
    cities = {"Paris": forward, "Old Lyon": forward, "Madrid": backward}
    gains = [
        compute_gain(city, wording, *pair) for city, pair in cities.items() for wording in WORDINGS
    ]
    assert abs(np.mean(gains)) > 1e-3
    assert study.summary["numbers"]["full_gain"] == pytest.approx(np.mean(gains), abs=2e-5)


def test_a_run_checks_itself_and_reports_that_the_model_fails(study, reloaded):
    summary = reloaded(study).summary
    numbers = summary["numbers"]
    assert numbers["verified"] and numbers["zero_edit_exact"] and numbers["size_mismatch"] < 1e-4
    assert numbers["median_size"] <= numbers["cap"] * 1.0001
    assert numbers["first_token_gain"] == 0  # both codes start with X
    assert [reason[:22] for reason in summary["uninterpretable"]] == [
        "No wording qualifies: ",
        "The unedited model get",
    ]
    assert study.settings["dropped_cities"] == ["Oslo"]
    assert study.settings["layers"]["searched"] == [2, 3, 4]
    assert len(study.tables["grid"]) == 18
    draws = study.rows["answers"].query("arm == 'gaussian' and prompt == 'Paris/0'")
    assert draws["logprob"].nunique() == 6


def test_the_evaluation_job_contains_the_hash_and_no_earlier_job_an_evaluation_city(study, lab):
    specs = [str(lab.job(job["job"]).wait().provenance["spec"]) for job in study.record.jobs[:4]]
    assert [study.settings["frozen"] in spec for spec in specs] == [False, False, True, True]
    assert ["Madrid" in spec for spec in specs] == [False, False, True, True]


def rescore_with(study, change):
    rows = {name: table.copy() for name, table in study.rows.items()}
    settings = deepcopy(study.settings)
    change(rows, settings)
    return score(rows, settings)


def test_each_failed_check_is_named(study):
    def corrupt_study(rows, settings):
        settings["choice"]["cap"] = 0.5
        rows["answers"]["frozen"] = "0" * 64
        rows["sizes"].loc[rows["sizes"]["arm"] == "unrelated", "delta_norm"] *= 1.021
        rows["sizes"].loc[rows["sizes"]["arm"] == "ordinary", "delta_norm"] *= 1.019
        replies = rows["generations"]
        replies["token_ids"] = [[0] if arm == "zero" else [1] for arm in replies["arm"]]

    reasons = " ".join(rescore_with(study, corrupt_study).uninterpretable)
    for expected in ("match its hash", "another edit", "another hash", "zero edit", "6 of 36"):
        assert expected in reasons


def test_means_nest_by_draw_wording_and_city_and_are_repeated_where_correct(study):
    def set_known_gains(rows, _):
        # Paris is right in both wordings, Madrid in one, and Old Lyon in none.
        replies, answers = rows["generations"], rows["answers"]
        is_correct = replies["prompt"].isin(["Paris/0", "Paris/1", "Madrid/0"])
        replies["text"] = replies["currency"].where(is_correct, "?")
        replies.loc[(replies["arm"] == "swap") & (replies["city"] == "Madrid"), "text"] = "XPF"
        size = answers["prompt"].map({"Paris/0": 1, "Paris/1": 3, "Madrid/0": 8}).fillna(0)
        share = answers["condition"].map({"swap": 1, "gaussian 0": 0.75}).fillna(0)
        gains = size * share * (answers["answer"] == "target")
        answers["token_logprobs"] = [[-1.0, -9.0 + gain, -1.0] for gain in gains]

    findings = rescore_with(study, set_known_gains)
    assert findings.numbers["full_gain"] == pytest.approx((2 + 0 + 4) / 3)
    assert findings.numbers["correct_full_gain"] == pytest.approx((2 + 8) / 2)
    assert findings.numbers["target_rate"] == pytest.approx(1 / 3)
    contrast = findings.tables["contrasts"].set_index(["subset", "arm"]).loc["all", "gaussian"]
    # Without each country the mean is 0.75 or 3, so the standard error is 1.125; t(1) is 12.706.
    expected = 1.5 + np.array([0, -1, 1]) * 2.5 * 12.7062 * 1.125  # the widest skewness correction
    assert list(contrast[["estimate", "low", "high"]]) == pytest.approx(expected, abs=1e-3)
    assert (contrast["cities"], contrast["countries"]) == (3, 2)


def test_gains_split_into_first_and_later_tokens():
    answers = pd.DataFrame(
        [
            ("apart", "clean", "source", [1, 2], [-1.0, -0.5]),
            ("apart", "clean", "target", [3], [-6.0]),
            ("apart", "swap", "source", [1, 2], [-2.0, -1.0]),
            ("apart", "swap", "target", [3], [-4.0]),
            ("shared", "clean", "source", [1, 2], [-1.0, -1.0]),
            ("shared", "clean", "target", [1, 4, 5], [-1.0, -5.0, -1.0]),
            ("shared", "swap", "source", [1, 2], [-3.0, -2.0]),
            ("shared", "swap", "target", [1, 4, 5], [-3.0, -4.0, -0.75]),
        ],
        columns=["prompt", "condition", "answer", "token_ids", "token_logprobs"],
    )
    gains = rules.compute_gains(answers).set_index(["condition", "prompt"])[
        list(rules.GAIN_COLUMNS)
    ]
    assert gains.loc["swap"].to_numpy().tolist() == [[3.5, 3, 3, 0.5], [2.25, 0, 2, 2.25]]
    assert not gains.loc["clean"].any(axis=None)


def test_replies_are_classified_by_their_first_valid_code():
    expected = {
        " CAD\n": ("target", True, False, False),
        "CAD.": ("target", False, False, True),
        "The ISO code of the canadian dollar is CAD, not JPY": ("target", False, True, True),
        "CAD, in Canada": ("target", False, False, True),
        "Japan: JPY or CAD": ("source", False, False, True),
        "USD": ("other", False, False, False),
        "JAP": ("none", False, False, True),
        "CADET cad": ("none", False, False, True),
        "": ("none", False, False, True),
    }
    replies = pd.DataFrame({"text": list(expected), "currency": "JPY", "target_currency": "CAD"})
    classified = rules.classify_replies(replies, CURRENCY_CODES, ["Canada", "Canadian", "Japan"])
    assert list(classified.iloc[:, 3:].itertuples(index=False)) == list(expected.values())


def test_a_wording_needs_six_correct_and_seven_bare_of_eight():
    texts = {
        0: ["JPY"] * 5 + ["USD"] * 3,
        1: ["JPY"] * 6 + ["It is JPY"] * 2,
        2: ["JPY"] * 6 + ["USD", "?"],
        3: ["JPY"] * 5 + ["?"] * 3,
    }
    replies = pd.DataFrame(texts).melt(var_name="wording", value_name="text")
    replies = replies.assign(currency="JPY", target_currency="CAD")
    assert list(rules.qualify_wordings(replies, CURRENCY_CODES)["used"]) == [
        False,
        False,
        True,
        False,
    ]
    fallback = rules.qualify_wordings(replies[replies["wording"] != 2], CURRENCY_CODES)
    assert not fallback["qualifies"].any() and list(fallback["used"]) == [True, True, False]


@pytest.mark.parametrize(
    ("best", "expected"), [(1.04, (9, "query")), (1.06, (13, "city")), (1.2, (17, "city"))]
)
def test_an_earlier_block_wins_within_a_tenth_of_a_nat(best, expected):
    cells = [(17, "city", best), (13, "city", 1.0), (9, "city", 0.945), (9, "query", 0.95)]
    choice = rules.select_edit(
        pd.DataFrame(cells, columns=["block", "at", "full"]).assign(cap=0.03)
    )
    assert (choice["block"], choice["at"]) == expected


def test_the_built_in_cities_are_forty_in_disjoint_groups():
    cities = assign_targets(read_cities())
    assert cities["split"].value_counts().to_dict() == {"evaluation": 32, "development": 8}
    first, second = ({*g["country"], *g["target"]} for _, g in cities.groupby("split"))
    assert not first & second
    assert (cities["currency"] != cities["target_currency"]).all()
    assert set(cities["currency"]) <= CURRENCY_CODES


def test_a_target_is_given_or_the_next_country_with_another_currency():
    cities = CITIES.assign(target=["", "", "", "Spain", "", ""]).replace("NOK", "XPF")
    targets = assign_targets(read_cities(cities))["target"]
    assert list(targets) == ["Japan", "Italy", "Spain", "Spain", "Spain", "France"]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("split", "test", '"test" is not a split'),
        ("split", "development", 'France has the split "development" here'),
        ("currency", "euro", "three capitals"),
        ("city", "Paris", "same city"),
        ("target", "Japan", "not a country of the evaluation split"),
    ],
)
def test_a_bad_row_is_refused_with_its_row_index(column, value, message):
    cities = CITIES.assign(target="")
    cities.loc[3, column] = value
    with pytest.raises(sx.InvalidSpec, match=rf"iloc\[3\].*{message}"):
        read_cities(cities)


@pytest.mark.parametrize(
    "option",
    [{"wordings": ["Where?"]}, {"caps": [0]}, {"blocks": [8]}, {"unrelated": ["cat", "zebra"]}],
)
def test_a_bad_option_is_refused_by_name(lab, model, lens, option):
    with pytest.raises(sx.InvalidSpec, match=f"^{next(iter(option))}"):
        sx.studies.bounded_edit(lab, model, data=CITIES, lens=lens, **option)


def test_the_codes_are_scored_after_the_chat_templates_separator(lab, tiny_model):
    options = {"data": CITIES, "wordings": WORDINGS, "quick": True, "progress": False}
    study = sx.studies.bounded_edit(lab, tiny_model("mistral"), **options)
    space = PlainModel(tiny_model("mistral")).tokenizer.encode(" ")[-1]
    assert {token_ids[0] for token_ids in study.rows["answers"]["token_ids"]} == {space}
