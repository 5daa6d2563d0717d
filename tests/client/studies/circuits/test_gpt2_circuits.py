"""Two circuits of GPT-2 whose heads are published."""

import pytest

import stereotax as sx
from stereotax_data.pairs import read_traced

pytestmark = pytest.mark.real_weights

GPT2 = "openai-community/gpt2"
NAME_MOVERS, NEGATIVE_MOVERS = {"L9H9", "L9H6", "L10H0"}, {"L10H7", "L11H10"}
S_INHIBITION = {"L7H3", "L7H9", "L8H6", "L8H10"}


@pytest.fixture(scope="module")
def lab():
    """A separate lab, so that the model is unloaded after this module."""
    with sx.local(device="cpu") as lab:
        yield lab


def test_a_lesion_of_the_induction_heads_collapses_copying_and_its_controls_do_not(lab):
    study = sx.studies.induction(lab, GPT2, quick=True, progress=False)

    assert set(study.summary["numbers"]["heads"]) == {"L5H1", "L5H5", "L6H9", "L7H2", "L7H10"}
    kept = study.tables["lesions"].set_index("set")["kept"]
    assert kept["targeted"] < 0.5 and kept.drop("targeted").min() > 0.85
    assert study.summary["numbers"]["anchored_sizes"] == [5] and study.summary["interpretable"]


def test_tracing_recovers_the_indirect_object_circuit(lab):
    paths = [(5, 5), (8, 6), (9, 6), (9, 9), (10, 0)]
    pairs = read_traced()[:4]
    study = sx.studies.trace(lab, GPT2, data=pairs, sites=["resid"], paths=paths, progress=False)

    heads = study.tables["heads"].set_index("name")["effect"]
    induction_and_duplicate_token = {"L5H5", "L6H9", "L3H0"}
    assert set(heads.nlargest(12).index) > S_INHIBITION | induction_and_duplicate_token | {"L9H9"}
    assert set(heads.nsmallest(2).index) == NEGATIVE_MOVERS
    effects = study.tables["paths"].set_index(["sender", "receiver", "input"])["effect"]
    direct = effects.xs("logits", level="receiver").droplevel("input")
    assert set(direct.index[direct > 0.05]) == NAME_MOVERS
    assert effects["L5H5"].idxmax() == ("L8H6", "v")
    assert effects["L8H6"].idxmax() == ("L9H9", "q")
