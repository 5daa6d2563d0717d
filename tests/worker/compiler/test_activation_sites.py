"""An activation vector is read at its `site`, wherever it is used."""

import numpy as np
import pytest

import stereotax as sx
from tests.tiny import LAYERS
from tests.worker.specs import ITALY, JAPAN, ablate, get_states, make_vector, patch, steer, swap

DONOR = {"kind": "activation", "prompts": "japan", "position": "last"}
WRITING_SITES = ("embed", "attn_out", "mlp_out")
CAPTURE = {"kind": "capture", "positions": "all"}


def get_site_fields(site):
    return {"site": site, "layers": None if site == "embed" else "all"}


def test_ablating_a_residual_direction_from_every_writer_removes_it_from_the_stream(run):
    direction = {**DONOR, "site": "resid", "from_layer": 2}
    edits = [ablate(vectors=[direction], **get_site_fields(site)) for site in WRITING_SITES]
    result = run("llama", [ITALY, JAPAN], [CAPTURE], {"clean": [], "ablated": edits})
    expected_direction = get_states(result, prompt="japan", condition="clean", layer=2)[-1]
    unit = expected_direction / np.linalg.norm(expected_direction)
    assert np.abs(get_states(result, condition="clean") @ unit).max() > 1
    np.testing.assert_allclose(get_states(result, condition="ablated") @ unit, 0, atol=1e-4)


@pytest.mark.parametrize("site", ["embed", "mlp_out"])
def test_a_patch_from_another_site_also_acts_where_the_prompts_agree(site, run):
    """Position 1 precedes the first difference, where a patch from the same site is skipped."""
    vector = {"kind": "activation", "prompts": "japan", "site": site}
    conditions = {"clean": [], "patched": [patch(layers=LAYERS - 1, positions=1, vector=vector)]}
    measures = [{"kind": "capture", "positions": 1}]
    measures.append({**measures[0], "name": "source", "site": site})
    result = run("llama", [ITALY, JAPAN], measures, conditions)
    actual = get_states(result, prompt="italy", condition="patched")[-1]
    expected = get_states(result, "source", prompt="japan", condition="clean")[-1]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("site", WRITING_SITES)
@pytest.mark.parametrize(
    "edit",
    [
        steer(vector={"kind": "sum", "terms": [{"vector": make_vector()}, {"vector": "donor"}]}),
        ablate(vectors=["donor"]),
        swap(target={"kind": "random", "like": "donor", "per": "prompt"}),
    ],
    ids=lambda edit: edit["kind"],
)
def test_a_direction_without_a_site_is_ambiguous_where_the_stream_is_written(site, edit, run):
    arguments = "llama", [ITALY, JAPAN], [CAPTURE], {"edited": [edit | get_site_fields(site)]}
    with pytest.raises(sx.InvalidSpec, match=rf'^vectors\.donor\.site: .*ambiguous.*"{site}"'):
        run(*arguments, vectors={"donor": DONOR})
    assert len(run(*arguments, vectors={"donor": {**DONOR, "site": site}})["capture"])


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (steer(vector={**DONOR, "site": "neurons"}), "has width 48.*width 32"),
        (steer(vector={**DONOR, "site": "embed", "from_layer": 2}), "no layer 2"),
        (
            patch(site="embed", layers=None, vector={**DONOR, "from_layer": 2}),
            'set site to "resid"',
        ),
    ],
)
def test_a_site_that_has_no_fitting_value_is_refused(edit, error, run):
    with pytest.raises(sx.InvalidSpec, match=rf"vector\.site: .*{error}"):
        run("llama", [ITALY, JAPAN], [CAPTURE], {"edited": [edit]})
