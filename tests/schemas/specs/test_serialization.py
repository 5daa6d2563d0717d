"""The fast JSON paths give the same request as full validation."""

import json

import pytest

import stereotax as sx
from stereotax_schemas.specs.serialization import (
    dump_compact_json,
    dump_stored_json,
    load_stored_json,
)
from stereotax_worker.service.spec_loader import load_spec
from stereotax_worker.tensor_ops.resumable import run_to_completion
from tests.server.specs import make_full_spec

PLAIN_PROMPTS = [
    "The cat",
    {"token_ids": [1, 2], "id": 7, "answers": {"a": [3], "b": "x"}, "join": "exact"},
    {"text": "é", "bos": "never", "labels": {"a": 1.0, "b": 1, "c": True, "d": None, "e": 1e-300}},
]
NESTED_PROMPTS = [
    {"text": "The cat", "spans": {"a": "cat", "b": [0, 3], "c": {"tokens": [0, 1]}}},
    {"messages": [{"role": "user", "content": "Hi"}], "thinking": True},
    {
        "messages": [
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "f", "arguments": {"a": None}}}],
            },
            {"role": "tool", "content": "1"},
        ],
        "tools": [{"name": "f"}],
        "template_kwargs": {"a": [1, 1.0]},
    },
    {"text": "The cat", "vars": {"vector": {"kind": "random"}, "donor": {"text": "A dog"}}},
]


def make_experiment(prompts):
    return sx.Experiment(model="m", prompts=prompts, measures=[sx.Loss()])


@pytest.mark.parametrize("prompts", [PLAIN_PROMPTS, PLAIN_PROMPTS + NESTED_PROMPTS])
def test_a_request_round_trips_through_both_paths_with_its_types(prompts):
    experiment = make_experiment(prompts)
    stored = sx.Experiment.parse_json(dump_compact_json(experiment)).model_dump_json()
    assert stored == experiment.model_dump_json()
    restored = load_stored_json(sx.Experiment, stored.encode())
    assert (restored, repr(restored)) == (experiment, repr(experiment))


def test_only_fields_with_their_default_in_every_prompt_are_omitted():
    experiment = make_experiment(["The cat", "A dog"])
    experiment.prompts[1].labels["added"] = "later"
    assert json.loads(dump_compact_json(experiment))["prompts"] == [
        {"text": "The cat", "labels": {}},
        {"text": "A dog", "labels": {"added": "later"}},
    ]


def test_a_stored_prompt_that_lacks_a_newer_field_gets_its_default():
    experiment = make_experiment(PLAIN_PROMPTS)
    stored = experiment.model_dump_json(exclude={"prompts": {"__all__": {"thinking"}}})
    assert load_stored_json(sx.Experiment, stored.encode()) == experiment


def test_a_stored_spec_opens_although_it_would_be_refused_as_ambiguous():
    vector = {"kind": "activation", "prompts": ["0"], "position": "last", "condition": None}
    edit = {"kind": "ablate", "site": "mlp_out", "layers": 1, "vectors": [vector]}
    stored = {
        "model": "m",
        "prompts": [{"messages": [{"role": "developer", "content": ""}], "thinking": False}],
        "conditions": [{"name": "ablated", "edits": [edit]}],
        "measures": [{"kind": "loss"}],
    }
    restored = load_stored_json(sx.Experiment, json.dumps(stored).encode())
    assert restored.conditions[0].edits[0].vectors[0].site is None
    assert restored.prompts[0].messages[0] == sx.Message(role="developer", content="")


def test_a_spec_that_is_parsed_in_batches_is_unchanged(monkeypatch):
    monkeypatch.setattr("stereotax_worker.service.spec_loader._MIN_BATCHED_BYTES", 0)
    monkeypatch.setattr("stereotax_worker.service.spec_loader._BATCH_SIZE", 1)
    spec = make_full_spec("model")
    experiment = sx.Experiment.parse(spec | {"prompts": [*spec["prompts"], "plain"], "seed": 3})
    stored = experiment.model_dump_json().encode()
    monkeypatch.setattr("stereotax_schemas.specs.serialization._BATCH_SIZE", 2)
    assert dump_stored_json(experiment) == stored
    assert run_to_completion(load_spec(sx.Experiment, stored)) == experiment
    assert len(list(load_spec(sx.Experiment, stored))) == 3 + 2 + 5
