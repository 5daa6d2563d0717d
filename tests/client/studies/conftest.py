"""A lab and a tiny model that the studies' tests share."""

from dataclasses import replace

import pytest

import stereotax as sx


@pytest.fixture(scope="session")
def lab():
    with sx.local(device="cpu") as lab:
        yield lab


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny random Llama with a chat template, deep enough for bands.

    Of its 8 layers, early is 0–2, the workspace 3–6 (middle 5, half 4–5) and late 7.
    """
    from tests import chat_templates, tiny

    family_spec = tiny.FAMILY_SPECS["llama"]
    deeper = replace(
        family_spec,
        config=family_spec.config | {"num_hidden_layers": 8},
        chat_template=chat_templates.PLAIN,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.FAMILY_SPECS, "llama", deeper)
        return tiny.save_tiny_model("llama", tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="session")
def lens(lab, model):
    """A lens of `model`, of layers 0–6."""
    texts = ["The cat sat on the mat in Rome and the dog ran to the river " * 3, "one two " * 20]
    return lab.fit_lens(model, texts, max_tokens=24, progress=False)


@pytest.fixture
def reloaded(tmp_path):
    """`reloaded(study)` saves it, which draws every figure, and checks that it loads the same."""

    def save_and_load(study):
        study.save(tmp_path / study.name)
        again = sx.studies.load(tmp_path / study.name)
        assert again.summary == study.summary
        return again

    return save_and_load
