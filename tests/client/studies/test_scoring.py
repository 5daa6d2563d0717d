import pandas as pd
import pytest

from stereotax.studies.scoring import format_estimate


@pytest.mark.parametrize(
    ("values", "format_spec", "expected"),
    [
        ((0.31, -0.05, 0.68), "+.2f", "+0.31 [−0.05, +0.68]"),
        ((0.05, 0, 0.12), ".0%", "5% [0%, 12%]"),
        ((1, 1, 1), ".2f", "1.00"),
        ((0.3, 0.3, 0.1 + 0.2), ".2f", "0.30"),
        ((-2, float("nan"), float("nan")), "+.3f", "−2.000"),
        ((2, None, None), ".1f", "2.0"),
    ],
)
def test_an_estimate_is_formatted_with_its_interval_only_if_that_has_width(
    values, format_spec, expected
):
    table = pd.DataFrame([values], columns=["estimate", "low", "high"])
    for row in (table.iloc[0], next(table.itertuples()), table.to_dict("records")[0]):
        assert format_estimate(row, format_spec) == expected
