"""Model types without a row in the registry are inspected, and refused with a reason or served."""

import numpy as np
import pytest
import torch
from transformers.models.olmo2.modeling_olmo2 import Olmo2Attention

import stereotax as sx
from tests.model_survey import survey_type
from tests.tiny import INSPECTED_TYPES
from tests.worker.checkpoint_files import copy_checkpoint

MISSING_SITES = {
    "mixtral": ("neurons",),
    "gpt_oss": ("neurons",),
    "deepseek_v3": ("q", "k", "v", "neurons"),
}


@pytest.mark.parametrize("model_type", INSPECTED_TYPES)
def test_bfloat16_has_the_same_sites_and_nearly_the_same_logits(model_type, tiny_model, device):
    name, logits = tiny_model(model_type), []
    measures = [sx.LensReadout(layers=0, top_k=0, tokens=list(range(50))), sx.Generate()]
    for dtype in ("float32", "bfloat16"):
        with sx.local(device, dtype, compile=False) as lab:
            assert lab.model(name).missing_sites == MISSING_SITES.get(model_type, ())
            table = lab.run(sx.Experiment(model=name, prompts=["The"], measures=measures))["lens"]
            logits.append(table.sort_values("token_id").logit.to_numpy())
    assert np.linalg.norm(logits[0] - logits[1]) < 0.1 * np.linalg.norm(logits[0])


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("diffllama", "layer 0 calls attention 2 times"),
        ("jetmoe", "layer 0 mixes or counts positions outside attention"),
        ("ministral3", "its blocks depend on the position ids"),
        ("nanochat", "embed of layer 0 differs"),
    ],
)
def test_an_unsupported_type_is_refused_with_the_reason(model_type, reason, lab, tiny_model):
    with pytest.raises(sx.InvalidSpec, match=reason):
        lab.model(tiny_model(model_type))


@pytest.mark.parametrize(("model_type", "layer_type"), [("qwen3_next", "linear"), ("lfm2", "conv")])
def test_a_hybrid_is_refused_before_its_weights_are_read(
    model_type, layer_type, lab, tiny_model, tmp_path
):
    directory = copy_checkpoint(tiny_model(model_type), tmp_path)
    (directory / "model.safetensors").unlink()
    with pytest.raises(sx.InvalidSpec, match=f'layers of the type "{layer_type}'):
        lab.model(str(directory))


def test_an_effect_of_the_row_index_is_refused_although_short_texts_hide_it(
    tiny_model, monkeypatch, device
):
    forward = Olmo2Attention.forward

    def scale_late_rows(self, hidden_states, *arguments, **options):
        is_late = torch.arange(hidden_states.shape[1], device=hidden_states.device) > 8192
        return forward(self, hidden_states * (1 + is_late[:, None]), *arguments, **options)

    monkeypatch.setattr(Olmo2Attention, "forward", scale_late_rows)
    with pytest.raises(sx.InvalidSpec, match="with the operator arange"):
        sx.local(device).model(tiny_model("olmo2"))


def test_the_survey_holds_a_served_type_against_its_own_forward_pass(tmp_path):
    assert survey_type("cohere2", tmp_path) == ("served", "")
