"""Bad input is refused by field, before any compute, and the lab remains usable."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import stereotax as sx
from tests.tiny import CONTEXT, LAYERS, WIDTH
from tests.worker.specs import ITALY, JAPAN, LONG, knockout, make_vector, patch, steer

EDIT, MEASURE, PROMPT = "conditions[1].edits[0]", "measures[0]", "prompts[1]"
NAN, INFINITY = float("nan"), float("inf")


def with_edit(edit, **fields):
    return {"conditions": {"clean": [], "edited": [edit]}, **fields}


def with_steer_vector(vector, **fields):
    return with_edit(steer(vector=vector), **fields)


def with_lesion(**fields):
    return with_edit({"kind": "lesion", **fields})


def with_measure(kind, *others, **fields):
    return {"measures": [{"kind": kind, **fields}, *others]}


def with_prompt(**prompt):
    return {"prompts": [ITALY, prompt]}


def make_activation(prompts, **fields):
    return {"kind": "activation", "prompts": prompts, **fields}


def make_sum(name):
    return {"kind": "sum", "terms": [{"vector": name}]}


# name -> (overrides of a valid experiment, the error's field path, text in its explanation)
CASES = {
    "layer past the end": (with_edit(steer(layers=4)), f"{EDIT}.layers", "0 to 3"),
    "layer before the start": (with_edit(steer(layers=[0, -5])), f"{EDIT}.layers", "-5"),
    "layer range too long": (with_edit(steer(layers={"stop": 9})), f"{EDIT}.layers", "9"),
    "no layers": (with_edit(steer(layers={"start": 2, "stop": 2})), f"{EDIT}.layers", "none"),
    "later layer of embed": (with_edit(steer(site="embed")), f"{EDIT}.layers", "embed"),
    "lens layer": (with_measure("lens", layers=4), f"{MEASURE}.layers", "0 to 3"),
    "steered head": (with_edit(steer(site="heads", heads=[4])), f"{EDIT}.heads", "0 to 3"),
    "knocked-out head": (with_edit(knockout(heads=[4])), f"{EDIT}.heads", "0 to 3"),
    "lesioned head": (with_lesion(heads=[[0, 4]]), f"{EDIT}.heads", "0 to 3"),
    "lesioned layer": (with_lesion(heads=[[4, 0]]), f"{EDIT}.heads", "0 to 3"),
    "lesioned neuron": (with_lesion(neurons=[[0, 48]]), f"{EDIT}.neurons", "0 to 47"),
    "position past the end": (with_edit(steer(positions=5)), f"{EDIT}.positions", "italy"),
    "position before the start": (with_edit(patch(positions=[0, -6])), f"{EDIT}.positions", "-6"),
    "position range": (with_edit(steer(positions={"stop": 6})), f"{EDIT}.positions", "6"),
    "measured position": (with_measure("kl", positions=5), f"{MEASURE}.positions", "5"),
    "attended position": (with_measure("attention", keys=5), f"{MEASURE}.keys", "5"),
    "unknown span": (with_edit(knockout(keys="entiti")), f"{EDIT}.keys", "entity"),
    "span of one prompt only": (
        with_edit(knockout(), **with_prompt(id="bare", text="The cat")),
        f"{EDIT}.keys",
        "bare",
    ),
    "span not in the text": (
        with_prompt(text="The cat", spans={"pet": "dog"}),
        f"{PROMPT}.spans.pet",
        "dog",
    ),
    "ambiguous span": (
        with_prompt(text="The cat and the cat", spans={"pet": "cat"}),
        f"{PROMPT}.spans.pet",
        "cat",
    ),
    "span only in the template": (
        with_prompt(messages=[{"role": "user", "content": "Hi"}], spans={"who": "assistant"}),
        f"{PROMPT}.spans.who",
        "assistant",
    ),
    "span in two messages": (
        with_prompt(messages=[{"role": "user", "content": "a cat"}] * 2, spans={"pet": "cat"}),
        f"{PROMPT}.spans.pet",
        "cat",
    ),
    "span of no message": (
        with_prompt(messages=[{"role": "user", "content": "Hi"}], spans={"it": {"message": 1}}),
        f"{PROMPT}.spans.it",
        "1",
    ),
    "characters past the end": (
        with_prompt(text="The cat", spans={"pet": [4, 8]}),
        f"{PROMPT}.spans.pet",
        "7",
    ),
    "no characters": (with_prompt(text="The cat", spans={"it": [5, 5]}), f"{PROMPT}.spans.it", "5"),
    "tokens past the end": (
        with_prompt(token_ids=[5, 6], spans={"it": {"tokens": [1, 3]}}),
        f"{PROMPT}.spans.it",
        "2",
    ),
    "token id too large": (with_prompt(token_ids=[5, 9999]), f"{PROMPT}.token_ids", "9999"),
    "negative token id": (with_prompt(token_ids=[-1, 5]), f"{PROMPT}.token_ids", "-1"),
    "answer's token id": (
        with_prompt(text="The", answers={"it": [9999]}),
        f"{PROMPT}.answers.it",
        "9999",
    ),
    "tracked token id": (with_measure("lens", tokens=[9999]), f"{MEASURE}.tokens", "9999"),
    "direction's token id": (
        with_steer_vector({"kind": "token", "token": 9999}),
        f"{EDIT}.vector.token",
        "9999",
    ),
    "donor's token id": (
        with_steer_vector(make_activation([{"token_ids": [9999]}], position=0)),
        f"{EDIT}.vector.prompts[0].token_ids",
        "9999",
    ),
    "tracked word of several tokens": (
        with_measure("lens", tokens="catdog"),
        f"{MEASURE}.tokens",
        " cat",
    ),
    "direction of several tokens": (
        with_steer_vector({"kind": "token", "token": "catdog"}),
        f"{EDIT}.vector.token",
        " cat",
    ),
    "prompt past the context": (with_prompt(text=" cat" * (CONTEXT + 1)), PROMPT, str(CONTEXT)),
    "answer past the context": (
        with_prompt(text=" cat" * (CONTEXT - 1), answers={"it": "cat cat cat"}),
        MEASURE,
        'prompt "1"',
    ),
    "generation past the context": (
        with_measure("generate", max_new_tokens=CONTEXT),
        f"{MEASURE}.max_new_tokens",
        str(CONTEXT),
    ),
    "BOS that the model lacks": (with_prompt(text="The", bos="always"), f"{PROMPT}.bos", ""),
    "chat without a template": (
        {"family": "gpt_neox", **with_prompt(messages=[{"role": "user", "content": "Hi"}])},
        f"{PROMPT}.messages",
        "template",
    ),
    "two sources": (with_prompt(text="The", token_ids=[5]), PROMPT, "exactly one"),
    "empty text": (with_prompt(text=""), f"{PROMPT}.text", ""),
    "repeated prompt id": ({"prompts": [ITALY, ITALY]}, f"{PROMPT}.id", "italy"),
    "label named like a column": (
        with_prompt(text="The", labels={"logprob": 1}),
        f"{PROMPT}.labels",
        "logprob",
    ),
    "vector too short": (with_steer_vector(make_vector(width=31)), f"{EDIT}.vector", "32"),
    "vector of one number": (with_steer_vector(make_vector(width=1)), f"{EDIT}.vector", "32"),
    "vector of another site": (with_edit(steer(site="neurons")), f"{EDIT}.vector", "48"),
    "token direction at a wider site": (
        with_edit(steer(site="heads", vector={"kind": "token", "token": "cat"})),
        f"{EDIT}.vector",
        "heads",
    ),
    "values lack a layer": (
        with_steer_vector({"kind": "values", "values": {0: [1.0] * WIDTH}}),
        f"{EDIT}.vector",
        "1",
    ),
    "from_layer lacks a layer": (
        with_steer_vector({**make_vector(), "from_layer": {0: 2}}),
        f"{EDIT}.vector.from_layer",
        "1",
    ),
    "from_layer past the end": (
        with_steer_vector(make_activation("japan", position=0, from_layer=4)),
        f"{EDIT}.vector.from_layer",
        "0 to 3",
    ),
    "unknown vector": (
        with_steer_vector("doner", vectors={"donor": make_vector()}),
        f"{EDIT}.vector",
        "donor",
    ),
    "cycle": (
        with_steer_vector("a", vectors={"a": make_sum("b"), "b": make_sum("a")}),
        "vectors.",
        "b",
    ),
    "cycle through a variable": (
        with_steer_vector(
            "a", vectors={"a": make_sum({"var": "v"})}, prompts=[{**ITALY, "vars": {"v": "a"}}]
        ),
        "",
        "a",
    ),
    "missing variable": (with_steer_vector({"var": "push"}), f"{EDIT}.vector", "push"),
    "unknown donor": (
        with_steer_vector(make_activation("japn", position=0)),
        f"{EDIT}.vector.prompts",
        "japan",
    ),
    "donor's position": (
        with_steer_vector(make_activation("japan", position=5)),
        f"{EDIT}.vector.position",
        "5",
    ),
    "donor's generated positions": (
        with_steer_vector(make_activation("japan", position="generated")),
        f"{EDIT}.vector.position",
        "prompt",
    ),
    "unequal matched counts": (
        with_edit(patch(positions="prompt", vector=make_activation("long")), prompts=[ITALY, LONG]),
        f"{EDIT}.vector",
        "5",
    ),
    "matched generated positions": (
        with_edit(patch(positions="generated", vector=make_activation("japan"))),
        EDIT,
        "generated",
    ),
    "unknown artifact": (
        with_steer_vector({"kind": "stored", "artifact": "0" * 64, "key": "v"}),
        f"{EDIT}.vector.artifact",
        "",
    ),
    "strength not a number": (with_edit(steer(strength=NAN)), f"{EDIT}.strength", "finite"),
    "infinite value": (
        with_steer_vector({"kind": "values", "values": [INFINITY] * WIDTH}),
        f"{EDIT}.vector.values",
        "finite",
    ),
    "unknown field": (with_measure("lens", topk=3), f"{MEASURE}.topk", "top_k"),
    "unknown kind": (with_edit({"kind": "stear"}), f"{EDIT}.kind", "steer"),
    "unknown site": (with_edit(steer(site="residual")), f"{EDIT}.site", "resid"),
    "steered neurons of experts": (
        with_edit(steer(site="neurons"), family="qwen3_moe"),
        f"{EDIT}.site",
        "neurons",
    ),
    "lesioned neurons of experts": (
        {**with_lesion(neurons=[[0, 0]]), "family": "qwen3_moe"},
        f"{EDIT}.neurons",
        "Qwen3-MoE",
    ),
    "captured neurons of experts": (
        {**with_measure("capture", site="neurons"), "family": "qwen3_moe"},
        f"{MEASURE}.site",
        "neurons",
    ),
    "knockout of no edge": (with_edit(knockout(keys="last", queries=1)), EDIT, ""),
    "generated without a continuation": (
        with_measure("lens", positions="generated"),
        f"{MEASURE}.continuation",
        "generate",
    ),
    "continuation that is not read": (
        with_measure("kl", continuation="source"),
        MEASURE,
        "generated",
    ),
    "unknown continuation": (
        with_measure("kl", positions="all", continuation="sorce"),
        f"{MEASURE}.continuation",
        "source",
    ),
    "continuation of one prompt only": (
        {
            **with_measure("kl", positions="all", continuation="source"),
            **with_prompt(text="The cat"),
        },
        f"{MEASURE}.continuation",
        "source",
    ),
    "no answers at all": ({"prompts": ["The cat"]}, MEASURE, "answers"),
    "loss of one token": ({**with_measure("loss"), **with_prompt(token_ids=[5])}, "", "token"),
    "repeated table": (with_measure("loss", {"kind": "loss"}), "measures[1]", "name"),
    "edit above what is read": (
        with_edit(steer(layers=3), **with_measure("lens", layers=2)),
        "conditions",
        "reach",
    ),
    "edit after what is read": (
        with_edit(steer(positions="last"), **with_measure("kl", positions="entity")),
        "conditions",
        "reach",
    ),
    "edit that no later layer carries": (
        with_edit(steer(layers=-1, positions="entity")),
        "conditions",
        "reach",
    ),
    "edit of a generation that never runs": (
        with_edit(steer(positions="generated"), **with_measure("loss")),
        f"{EDIT}.positions",
        "generate",
    ),
}
VALID = {"family": "qwen3", "prompts": [ITALY, JAPAN], "measures": [{"kind": "answers"}]}


@pytest.fixture
def get_error_message(run, run_and_compare):
    """Returns an invalid experiment's error. No module may run, and the lab must stay usable."""

    def get_error_message(overrides):
        spec, called_modules = {**VALID, **overrides}, []
        run(**{**VALID, "family": spec["family"]})  # Loading a model runs it once.
        hook = torch.nn.modules.module.register_module_forward_pre_hook
        with (
            hook(lambda module, _: called_modules.append(module)),
            pytest.raises(sx.InvalidSpec) as raised,
        ):
            run(**spec)
        assert not called_modules
        run_and_compare(spec["family"], [ITALY], [{"kind": "loss"}])
        return str(raised.value)

    return get_error_message


@pytest.mark.parametrize(("overrides", "field", "expected_text"), CASES.values(), ids=CASES)
def test_bad_input_is_refused_by_field(overrides, field, expected_text, get_error_message):
    path, _, explanation = get_error_message(overrides).partition(": ")
    assert path.startswith(field)
    assert expected_text in explanation


@pytest.mark.parametrize(
    ("array", "key", "expected_text"),
    [
        (np.ones(WIDTH), "other", "push"),
        (np.ones(WIDTH + 1), "push", str(WIDTH)),
        (np.ones((LAYERS + 1, WIDTH)), "push", str(LAYERS)),
        (np.ones((LAYERS, 2, WIDTH)), "push", "2"),
    ],
    ids=["key", "width", "layers", "dimensions"],
)
def test_a_stored_vector_of_the_wrong_name_or_shape_is_refused(
    array, key, expected_text, lab, get_error_message
):
    artifact = lab.upload({"push": array.astype(np.float32)})
    message = get_error_message(
        with_steer_vector({"kind": "stored", "artifact": artifact, "key": key})
    )
    assert message.startswith(f"{EDIT}.vector")
    assert expected_text in message.partition(": ")[2]


def test_a_condition_that_names_an_unknown_prompt_is_refused(lab, tiny_model):
    conditions = [{"name": "some", "prompts": ["itly"]}]
    spec = {"prompts": [ITALY], "conditions": conditions, "measures": [{"kind": "loss"}]}
    with pytest.raises(sx.InvalidSpec, match=r"^conditions\[0\]\.prompts.*italy"):
        lab.run({"model": tiny_model("qwen3"), **spec}, progress=False)


def test_an_unknown_model_or_architecture_is_refused_by_name(lab, tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model("gpt2"), tmp_path / "other")
    config = transformers.BloomConfig(vocab_size=400, hidden_size=8, n_layer=1, n_head=1)
    transformers.BloomForCausalLM(config).save_pretrained(directory)
    for model, name in ((directory, "bloom"), (tmp_path / "absent", "absent")):
        spec = {"model": str(model), "prompts": [ITALY], "measures": [{"kind": "loss"}]}
        with pytest.raises(sx.InvalidSpec, match=f"^model: .*{name}"):
            lab.run(spec, progress=False)


@pytest.mark.parametrize(
    "measure",
    [
        {"kind": "answers"},
        {"kind": "generate"},
        {"kind": "generate", "temperature": 1.0},
        {"kind": "lens"},
        {"kind": "loss"},
        {"kind": "kl"},
        {"kind": "attention", "keys": 0},
        {"kind": "edit_size"},
        {"kind": "capture"},
    ],
    ids=lambda measure: measure["kind"],
)
def test_a_cell_that_overflows_fails_the_job_by_name(measure, run, create_lab):
    lab = create_lab("float16")
    conditions = {"mild": [steer()], "overflowing": [steer(strength=1e6)]}
    with pytest.raises(sx.JobFailed, match=r"(?s)(?=.*italy)(?=.*overflowing)"):
        run("qwen3", [ITALY], [measure], conditions, lab=lab)
    assert len(run("qwen3", [ITALY], [measure], {"mild": [steer()]}, lab=lab)[measure["kind"]])
