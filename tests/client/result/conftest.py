"""A small experiment, for the tests of results and of their figures."""

import pytest

import stereotax as sx

SPECIAL_TEXT = "<img src=x> $a$ \\b\n"
PROMPTS = [
    {"id": id, "text": text, "spans": {"it": "cat"}, "answers": {"source": "red", "target": "blue"}}
    for id, text in (("=one", "the cat ran to the city"), (SPECIAL_TEXT, "a red cat has four legs"))
]
CLEAN, NOISE = sx.Condition(name="clean"), sx.Random(seed=1)


@pytest.fixture(scope="module")
def lab():
    with sx.local() as lab:
        yield lab


@pytest.fixture
def run(lab, tiny_model):
    def run(conditions=(), measures=({"kind": "answers"},), prompts=PROMPTS, **fields):
        spec = {"prompts": prompts, "conditions": [CLEAN, *conditions], "measures": measures}
        return lab.run({"model": tiny_model("llama"), **spec, **fields}, progress=False)

    return run
