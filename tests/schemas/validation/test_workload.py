"""The sizes that a server computes without a tokenizer are lower bounds on the real ones."""

import pytest

import stereotax as sx
from stereotax_schemas.validation.workload import compute_min_result_size

TOKEN_COUNTS = (6, 9)


@pytest.fixture(scope="module")
def lab():
    return sx.local()


@pytest.mark.parametrize(
    ("measure", "is_exact"),
    [
        (sx.LensReadout(top_k=3), True),
        (sx.LensReadout(layers=[0, -4], positions="prompt"), True),
        (sx.LensReadout(positions="all", continuation="generate"), True),
        (sx.LensReadout(positions="generated"), True),
        (sx.LensReadout(positions=sx.Range(start=1, stop=-1)), True),
        (sx.LensReadout(positions=sx.Range(start=-3)), True),
        (sx.LensReadout(positions=sx.Range(start=-6, stop=5)), False),
        (sx.LensReadout(positions=[0, 5, -1, "last"]), False),
        (sx.Probe(vectors=[sx.Random(), sx.Random(seed=1)], positions="all"), True),
        (sx.KL(positions="all"), True),
        (sx.Attention(keys=0, queries="all"), True),
        (sx.Capture(positions="all"), True),
        (sx.Capture(positions="all", reduce="gram"), True),
        (sx.Capture(reduce="mean", over="prompts"), False),
        (sx.Loss(), True),
    ],
)
def test_the_lower_bound_does_not_exceed_the_rows_of_a_result(lab, tiny_model, measure, is_exact):
    model = tiny_model("llama")
    measures = [measure, sx.Generate(max_new_tokens=3, samples=2, temperature=1, ignore_eos=True)]
    prompts = [{"token_ids": [9] * count} for count in TOKEN_COUNTS]
    result = lab.run({"model": model, "prompts": prompts, "measures": measures})
    row_count = sum(len(result[each.table]) for each in measures)
    min_row_count, _ = compute_min_result_size(
        measures, lab.model(model), len(prompts), lambda: sum(TOKEN_COUNTS), has_fitted_lens=False
    )
    assert min_row_count == row_count if is_exact else min_row_count < row_count
