"""The soak test's comparison of tables."""

import pandas as pd

from benchmarks.soak import count_wrong_rows


def test_changed_missing_and_duplicated_rows_count_as_wrong_but_rounding_does_not():
    table = pd.DataFrame({"prompt": ["a", "b"], "ids": [[1], [2, 3]], "nll": [1.0, float("nan")]})
    assert count_wrong_rows(table.assign(nll=table["nll"] + 1e-5), table) == 0
    assert count_wrong_rows(table.assign(nll=table["nll"] + 0.01), table) == 1
    assert count_wrong_rows(table.assign(ids=[[1], [2]]), table) == 1
    assert count_wrong_rows(table.iloc[[0]], table) == 1
    assert count_wrong_rows(table.iloc[[0, 1, 1]], table) == 1
