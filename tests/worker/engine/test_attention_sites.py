"""The sites q, k and v, and donors that run under a condition."""

import numpy as np
import pytest

from tests.tiny import HEADS, LAYERS
from tests.worker.specs import ITALY, JAPAN, get_states, patch, select_rows, steer, swap

RANDOM = {"kind": "random"}
EVERY_HEAD = {"kind": "capture", "site": "heads", "layers": 1, "positions": "all"}
LOGITS = {"kind": "lens", "layers": -1, "top_k": 0, "tokens": ["Rome", "Tokyo"]}


def make_activation(prompts, **fields):
    return {"kind": "activation", "prompts": prompts, **fields}


@pytest.mark.parametrize(
    ("family", "group_heads"),
    [("qwen3", [2, 3]), ("gemma2", [2, 3]), ("gpt2", [1]), ("gpt_neox", [1])],
)
def test_keys_and_values_reach_later_positions_of_their_group_and_queries_do_not(
    family, group_heads, run
):
    edits = {site: [steer(site=site, heads=[1], positions=2, vector=RANDOM)] for site in "qkv"}
    result = run(family, [ITALY], [EVERY_HEAD], {"clean": [], **edits})
    clean = get_states(result, condition="clean")
    for site in "qkv":
        change = np.abs(get_states(result, condition=site) - clean).reshape(len(clean), HEADS, -1)
        expected = np.zeros(change.shape[:2], bool)
        expected[(2, 1) if site == "q" else (slice(2, None), group_heads)] = True
        np.testing.assert_array_equal(change.max(axis=2) > 1e-5, expected, site)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_path_patching_through_every_path_is_the_senders_patch_and_through_none_is_clean(
    family, run
):
    all_layers = {"layers": "all", "positions": "prompt"}
    sender = patch(
        site="heads", layers=0, heads=[1], positions="prompt", vector=make_activation("japan")
    )
    sender_state = make_activation("self", condition="sender")
    later_layers = {"layers": {"start": 1}, "positions": "prompt"}
    conditions = {
        "clean": [],
        "sender": [sender],
        "frozen": [patch(site="heads", vector=make_activation("self"), **later_layers), sender],
        "every path": [
            *(patch(site=site, vector=sender_state, **all_layers) for site in "qkv"),
            patch(site="heads", layers=0, positions="prompt", vector=sender_state),
        ],
        "backwards": [patch(site="k", layers=0, positions="prompt", vector=sender_state)],
        **{
            f"next {source}": [
                patch(
                    site="v", positions="prompt", vector=make_activation("self", condition=source)
                )
            ]
            for source in ("sender", "frozen")
        },
    }
    result = run(family, [ITALY, JAPAN], [LOGITS], conditions)
    logits = {
        name: select_rows(result, "lens", condition=name).logit.to_numpy() for name in conditions
    }
    assert np.abs(logits["sender"] - logits["clean"]).max() > 0.01
    assert np.abs(logits["next frozen"] - logits["clean"]).max() > 0.001
    np.testing.assert_allclose(logits["every path"], logits["sender"], atol=1e-5)
    np.testing.assert_allclose(logits["backwards"], logits["clean"], atol=1e-5)
    np.testing.assert_allclose(logits["next frozen"], logits["next sender"], atol=1e-5)


def test_a_probe_follows_an_edited_donor_position_by_position(run):
    own_state = make_activation("self", condition="frozen")
    probe = {
        "kind": "probe",
        "site": "k",
        "layers": 3,
        "positions": "prompt",
        "vectors": [own_state],
    }
    result = run("gpt2", [ITALY, JAPAN], [probe], {"clean": [], "frozen": [swap(layers="all")]})
    np.testing.assert_allclose(
        select_rows(result, "probe", condition="frozen").cosine, 1, atol=1e-6
    )
    assert select_rows(result, "probe", condition="clean").cosine.min() < 0.99


def test_an_edit_may_reach_a_measure_only_through_its_donor(run_and_compare):
    measure = {**LOGITS, "vector": make_activation("italy", condition="steered", position="last")}
    result = run_and_compare("qwen3", [ITALY], [measure], {"steered": [steer(layers=LAYERS - 1)]})
    assert len(result["lens"]) == 2
