"""Vectors that cancel to zero, and random vectors that must not coincide."""

import numpy as np
import pytest

import stereotax as sx
from tests.worker.specs import ITALY, patch, steer

CAT, DOG = ({"kind": "token", "token": word} for word in ("cat", "dog"))
EDIT_SIZE = [{"kind": "edit_size"}]


def make_mean_activation(*names):
    return {
        "kind": "activation",
        "prompts": [{"text": f"The capital of {name} is"} for name in names],
    }


CANCELS_ON_THE_PREFIX = {
    "kind": "sum",
    "terms": [
        {"vector": make_mean_activation("Italy", "Japan", "Rome")},
        {"weight": -1, "vector": make_mean_activation("Tokyo", "cat")},
    ],
}
PROJECTED_TO_ZERO = {"kind": "project", "vector": CAT, "onto": [CAT, DOG], "keep": "rest"}


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("vector", [CANCELS_ON_THE_PREFIX, PROJECTED_TO_ZERO])
def test_the_rounding_error_of_a_cancelled_vector_is_not_normalized(
    vector, budget, run, create_lab
):
    edit = steer(positions=[0, 1, 2], vector=vector, scale="relative")
    with pytest.raises(sx.InvalidSpec, match="is zero at layer 1"):
        run("llama", [ITALY], EDIT_SIZE, {"edited": [edit]}, lab=create_lab("bfloat16", budget))


def test_projecting_out_a_cancelled_vector_changes_nothing(run):
    own_state = {"kind": "activation", "prompts": "self"}
    rest = {"kind": "project", "vector": own_state, "onto": CANCELS_ON_THE_PREFIX, "keep": "rest"}
    result = run("llama", [ITALY], EDIT_SIZE, {"edited": [patch(positions=[0, 1, 2], vector=rest)]})
    assert result["edit_size"].delta_norm.max() < 1e-4


def test_unseeded_draws_inside_other_vectors_differ(run):
    random = {"kind": "random"}
    named = {
        name: {"kind": "project", "vector": random, "onto": CAT, "keep": "rest"} for name in "ab"
    }
    named["c"] = {"kind": "sum", "terms": [{"vector": random}, {"vector": random, "weight": -1}]}
    conditions = {name: [patch(vector=name)] for name in named}
    result = run("llama", [ITALY], [{"kind": "capture", "layers": 1}], conditions, vectors=named)
    a, b, c = result.array()
    assert min(np.linalg.norm(a - b), np.linalg.norm(c)) > 1
