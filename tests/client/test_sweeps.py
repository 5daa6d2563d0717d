"""`sx.sweep`"""

import numpy as np
import pytest

import stereotax as sx


def create_steer(block, dose=1):
    return sx.Steer(layers=block, strength=dose, vector="v")


def test_each_combination_is_a_labelled_condition():
    conditions = sx.sweep(create_steer, block=range(2), dose=np.array([0.5, 2]))
    assert [c.name for c in conditions] == [
        *("block=0,dose=0.5", "block=0,dose=2.0", "block=1,dose=0.5", "block=1,dose=2.0")
    ]
    assert conditions[2].labels == {"block": 1, "dose": 0.5}
    assert conditions[2].edits == [create_steer(1, 0.5)]


def test_a_dict_axis_is_labelled_by_its_keys():
    (condition,) = sx.sweep(create_steer, name="up", prompts=["a"], block={"low": [0, 1]})
    assert (condition.name, condition.prompts) == ("up:block=low", ["a"])
    assert (condition.labels, condition.edits) == ({"block": "low"}, [create_steer([0, 1])])


def test_a_list_value_is_labelled_as_text_and_edits_may_be_several():
    (condition,) = sx.sweep(lambda block: [create_steer(block), create_steer(3)], block=[range(2)])
    assert (condition.labels, len(condition.edits)) == ({"block": "[0,1]"}, 2)


@pytest.mark.parametrize("grid", [{}, {"block": []}, {"block": 3}, {"block": "all"}])
def test_a_grid_with_no_list_of_values_is_refused(grid):
    with pytest.raises(sx.InvalidSpec, match=r"^sweep"):
        sx.sweep(create_steer, **grid)


def test_the_rows_of_a_matrix_stay_arrays_and_are_labelled_by_position():
    rows = np.random.default_rng(0).normal(size=(2, 576))
    conditions = sx.sweep(lambda a: sx.Steer(layers=1, vector=sx.Values(values=a * 2)), a=rows)
    assert [(c.name, c.labels) for c in conditions] == [("a=0", {"a": 0}), ("a=1", {"a": 1})]
    assert conditions[1].edits[0].vector.values == (rows[1] * 2).tolist()


def test_long_text_is_still_its_own_label():
    (condition,) = sx.sweep(lambda text: create_steer(1), text=["a" * 200])
    assert condition.labels == {"text": "a" * 200}
