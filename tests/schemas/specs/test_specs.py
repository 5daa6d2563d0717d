"""Constructing, copying and parsing specs in Python."""

import re
from pathlib import Path

import numpy as np
import pytest

import stereotax as sx

STEER = sx.Steer(layers=1, vector="v")
BASE_FIELDS = {"model": "m", "prompts": ["a"], "measures": [{"kind": "loss"}]}


@pytest.mark.parametrize(
    ("update", "message"), [({"layer": 3}, 'did you mean "layers"'), ({"scale": "Raw"}, "scale: ")]
)
def test_model_copy_validates_its_updates(update, message):
    assert STEER.model_copy(update={"layers": range(2)}).layers == [0, 1]
    with pytest.raises(sx.InvalidSpec, match=message):
        STEER.model_copy(update=update)


def test_parse_validates_items_appended_to_an_experiment():
    experiment = sx.Experiment(**BASE_FIELDS)
    experiment.prompts.append("b")
    assert sx.Experiment.parse(experiment).prompts[1].text == "b"


def test_unambiguous_shorthands_are_accepted():
    assert sx.Experiment(
        **BASE_FIELDS | {"model": Path("m"), "prompts": [sx.Passage(text="a")]}
    ) == (sx.Experiment(**BASE_FIELDS))
    assert sx.KnockoutWindow(layers=0, keys=0, heads=2).heads == [2]
    assert sx.LesionSet(reference="one text").reference == ["one text"]
    assert sx.Capture(reduce="none").reduce is None
    assert sx.Activation(prompts=[{"text": "a", "vars": {"x": 1}}]).prompts[0].text == "a"


@pytest.mark.parametrize(
    ("create_spec", "message"),
    [
        (lambda: sx.Values(values=np.ones((4, 8))), "give {layer: list}"),
        (lambda: sx.Prompt(messages=[{"role": "Assistant", "content": "a"}]), r"\[0\].role"),
        (lambda: sx.Prompt(text="a", answers={"n": ["42"]}), "answers.n: a list holds token ids"),
        (lambda: sx.Prompt(text="a", remarks="b"), 'choose from "text", "messages"'),
        (lambda: sx.Experiment.parse_json('{"seed": 1, "seed": 2}'), '"seed" is given twice'),
    ],
)
def test_an_invalid_field_raises_an_error_with_its_cause(create_spec, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        create_spec()


@pytest.mark.parametrize(
    ("create_spec", "spec_class"),
    [
        (lambda field: sx.Generate(**field), sx.Generate),
        (lambda field: sx.Loss(**field), sx.Loss),
        (lambda field: sx.Experiment(**BASE_FIELDS, **field), sx.Experiment),
        (lambda field: sx.Prompt(messages=[{"role": "user", "content": "a", **field}]), sx.Message),
        (
            lambda field: sx.Prompt(text="a", spans={"text": {"tokens": [0, 1], **field}}),
            sx.TokenSpan,
        ),
        (
            lambda field: sx.Experiment(**BASE_FIELDS | {"measures": [{"kind": "kl", **field}]}),
            sx.KL,
        ),
        (lambda field: sx.Steer(layers=1, vector={"kind": "random", **field}), sx.Random),
        (lambda field: sx.Activation(prompts=[{"text": "a", **field}]), sx.Passage),
    ],
)
@pytest.mark.parametrize("name", ["topk", "layer", "strengths", "prompt", "zzz"])
def test_an_unknown_field_suggests_only_fields_of_its_class(create_spec, spec_class, name):
    with pytest.raises(sx.InvalidSpec, match=f"{name}: unknown field") as error:
        create_spec({name: 1})
    suggestions = set(re.findall(r'"(\w+)"', str(error.value)))
    assert suggestions and suggestions <= spec_class.model_fields.keys()
