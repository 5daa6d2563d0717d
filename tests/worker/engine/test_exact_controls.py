"""No-op edits equal the clean cell bit for bit, regardless of the job's other conditions."""

import numpy as np
import pytest

from tests.worker.comparison import get_tables
from tests.worker.specs import (
    EVERY_MEASURE,
    PROMPTS,
    knockout,
    make_vector,
    patch,
    select_rows,
    steer,
)

NOOP_EDITS = {
    "empty lesion": [{"kind": "lesion"}],
    "empty resample": [{"kind": "lesion", "fill": "resample", "heads": [], "neurons": []}],
    "zero strength": [steer(strength=0)],
    "zero and capped": [steer(strength=-0.0, scale="relative", cap=0.1, positions="entity")],
}
EFFECTIVE_EDITS = [steer(layers=2, positions=["entity", "generated"], vector=make_vector(1))]


def assert_identical(tables, condition, other):
    for name, table in tables.items():
        left, right = (
            [{**row, "condition": None} for row in table if row["condition"] == selected]
            for selected in (condition, other)
        )
        assert left, name
        np.testing.assert_equal(left, right, err_msg=f"{name} under {condition}")


@pytest.mark.parametrize("budget", [1, 150_000, None])
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("gemma2", "float32"),
        ("qwen3_moe", "bfloat16"),
        ("gemma3", "bfloat16"),
        ("gpt2", "float16"),
    ],
)
def test_empty_lesions_and_zero_strengths_equal_clean_exactly(
    family, dtype, budget, run, create_lab
):
    conditions = {
        "clean": [],
        "effective": EFFECTIVE_EDITS,
        "knockout": [knockout()],
        "patched": [patch()],
        **NOOP_EDITS,
        "effective among no-ops": [
            *NOOP_EDITS["zero strength"],
            *EFFECTIVE_EDITS,
            *NOOP_EDITS["empty lesion"],
        ],
    }
    lab = create_lab(dtype, budget)
    result = run(family, PROMPTS, EVERY_MEASURE, conditions, lab=lab)
    tables = get_tables(result)
    for name in NOOP_EDITS:
        assert_identical(tables, name, "clean")
        assert (select_rows(result, "kl", condition=name).kl == 0).all()
    assert_identical(tables, "effective among no-ops", "effective")
    assert (select_rows(result, "kl", condition="effective").kl > 0).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_zero_strength_stays_exact_in_a_sweep_of_many_chunks(dtype, run, create_lab):
    strength_sweep = {
        f"strength {i}": [steer(strength=i / 100, positions="prompt")] for i in range(-150, 151)
    }
    measures = [{"kind": "answers"}, {"kind": "loss"}]
    result = run("qwen3", PROMPTS, measures, {"clean": [], **strength_sweep}, lab=create_lab(dtype))
    assert_identical(get_tables(result), "strength 0", "clean")


@pytest.mark.parametrize("edits", NOOP_EDITS.values(), ids=NOOP_EDITS)
def test_a_control_may_be_the_only_condition(edits, run_and_compare):
    edits = [{**edit, "fill": "mean"} if "fill" in edit else edit for edit in edits]
    assert (
        run_and_compare("llama", PROMPTS[:1], [{"kind": "kl"}], {"control": edits})["kl"].kl[0] == 0
    )


def test_edit_size_is_measured_after_rounding(run, create_lab):
    conditions = {"rounded away": [steer(strength=1e-12)], "unit": [steer(scale="unit")]}
    result = run(
        "qwen3", PROMPTS[:1], [{"kind": "edit_size"}], conditions, lab=create_lab("bfloat16")
    )
    assert (select_rows(result, "edit_size", condition="rounded away").delta_norm == 0).all()
    error = (select_rows(result, "edit_size", condition="unit").delta_norm - 1).abs()
    assert 1e-5 < error.max() < 0.03
