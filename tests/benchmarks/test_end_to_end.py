"""The end-to-end benchmark's cases and studies run, and its check of equal tables can fail."""

import re

import pandas as pd
import pytest

import stereotax as sx
from benchmarks.end_to_end.cases import (
    CASES,
    LONG_PROMPT_TOKENS,
    SHORT_PROMPT_TOKENS,
    Size,
    assert_tables_equal,
    create_experiment,
    get_texts,
    read_tables,
    save_long_context_model,
)
from benchmarks.end_to_end.studies import time_studies
from stereotax_schemas.specs.edits import AnyEdit
from stereotax_schemas.validation.prompts import TABLE_COLUMNS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_long_context_model(tmp_path_factory.mktemp("end-to-end"))


@pytest.fixture(scope="module")
def lab():
    with sx.local("cpu") as lab:
        yield lab


def test_there_is_a_case_for_every_edit_and_measure():
    assert {type(case.create_edit(0)) for case in CASES.values()} == set(AnyEdit.__args__)
    assert {case.measure.kind for case in CASES.values()} == TABLE_COLUMNS.keys() - {"prompts"}


@pytest.mark.parametrize("name", CASES)
def test_each_case_has_its_cells_and_no_edit_twice(name, lab, model):
    tables = read_tables(
        lab.run(create_experiment(name, model, Size(3, 4, SHORT_PROMPT_TOKENS)), progress=False)
    )
    assert len(tables[CASES[name].measure.kind].groupby(["prompt", "condition"])) == 12
    assert len({CASES[name].create_edit(i).model_dump_json() for i in range(200)}) == 200


@pytest.mark.parametrize("tokens", [SHORT_PROMPT_TOKENS, LONG_PROMPT_TOKENS])
def test_prompts_have_mixed_lengths_up_to_the_size(tokens, lab, model):
    lengths = lab.tokenize(model, get_texts(20, tokens))["n_tokens"]
    assert tokens - 18 <= lengths.min() < lengths.max() <= tokens


@pytest.mark.parametrize("change", [{"logit": [1.01]}, {"token_ids": [[4]]}, {"answer": ["b"]}])
def test_tables_that_differ_by_more_than_rounding_stop_the_run(change):
    table = pd.DataFrame({"answer": ["a"], "token_ids": [[3]], "logit": [1.0]})
    assert_tables_equal({"answers": table}, {"answers": table.assign(logit=1.00001)})
    with pytest.raises(AssertionError):
        assert_tables_equal({"answers": table}, {"answers": table.assign(**change)})


def test_a_study_that_takes_a_lens_is_timed(model, tmp_path, capsys):
    time_studies([model], ["readout"], ["python"], tmp_path, quick=True)
    row = capsys.readouterr().out.splitlines()[-1]
    assert re.fullmatch(r"\| readout \| \S+ \| [\d,]+ \| [\d.]+ \(\d+%\) \|", row)
