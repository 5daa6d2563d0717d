"""Experiments for the tiny models."""

from tests.server.harness import MARKED_TOKEN
from tests.tiny import WIDTH


def make_small_spec(model, text="The capital of Italy is", **changes):
    return {"model": model, "prompts": [text], "measures": [{"kind": "loss"}], **changes}


def make_marked_spec(model):
    """It contains `MARKED_TOKEN`, so triggers an injected fault."""
    return make_small_spec(model, {"token_ids": [5, MARKED_TOKEN, 6]})


SLOW_FLOPS = 2e7
"""At this speed, `make_sweep_spec` has a few dozen slices."""


def make_sweep_spec(model):
    """240 cells, of which those of the middle prompt contain `MARKED_TOKEN`."""
    prompts = [{"token_ids": [10 + index] * 20} for index in range(24)]
    prompts[12]["token_ids"][-2] = MARKED_TOKEN
    edit = {"kind": "steer", "layers": 0, "vector": {"kind": "random"}}
    conditions = [{"name": str(n), "edits": [edit | {"strength": n / 10}]} for n in range(1, 11)]
    return make_small_spec(model, prompts=prompts, conditions=conditions)


def make_steered_spec(model, vector, **edit):
    edits = [{"kind": "steer", "layers": 1, "vector": vector, **edit}]
    return make_small_spec(model, conditions=[{"name": "steered", "edits": edits}])


def make_full_spec(model):
    """All five core specs and every measure."""
    prompts = [
        {
            "id": country.lower(),
            "text": f"The capital of {country} is",
            "spans": {"entity": country},
            "answers": {"source": source, "target": target},
            "labels": {"relation": "capital", "near": country == "Italy"},
        }
        for country, source, target in [("Italy", "Rome", "Tokyo"), ("Japan", "Tokyo", "Rome")]
    ]
    edits = {
        "steered": {"kind": "steer", "layers": 1, "vector": "ramp"},
        "patched": {"kind": "patch", "layers": [2], "vector": "donor"},
        "lesioned": {"kind": "lesion", "heads": [[1, 2]], "fill": "zero"},
        "cut": {"kind": "knockout", "layers": {"start": 1, "stop": 3}, "keys": "entity"},
    }
    return {
        "model": model,
        "prompts": prompts,
        "vectors": {
            "donor": {"kind": "activation", "prompts": ["japan"], "position": "last"},
            "ramp": {"kind": "values", "values": [i / WIDTH for i in range(WIDTH)]},
        },
        "conditions": [
            {"name": "clean"},
            *({"name": name, "edits": [edit]} for name, edit in edits.items()),
        ],
        "measures": [
            {"kind": "answers"},
            {"kind": "lens", "top_k": 2, "tokens": ["Rome"]},
            {"kind": "generate", "max_new_tokens": 4},
            {"kind": "loss"},
            {"kind": "kl"},
            {"kind": "attention", "keys": "entity"},
            {"kind": "edit_size"},
            {"kind": "capture", "layers": [0, 3]},
        ],
    }
