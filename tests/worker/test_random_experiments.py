import random

import pytest
import torch

from tests.reference.model import PlainModel
from tests.tiny import FAMILIES, INSPECTED_TYPES
from tests.worker.comparison import (
    ABSOLUTE,
    SCALED,
    TOLERANCE,
    assert_matches,
    find_worst_errors,
    get_tables,
)
from tests.worker.random_experiments import RandomExperiment

REAL_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "EleutherAI/pythia-70m",
)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        # Half as many as asked, rounded up: with its donors and controls, a draw here is large.
        metafunc.parametrize("seed", range((metafunc.config.getoption("--seeds") + 1) // 2))
    if "inspected_seed" in metafunc.fixturenames:
        metafunc.parametrize(
            "inspected_seed", range((metafunc.config.getoption("--seeds") + 5) // 6)
        )


@pytest.mark.parametrize("kernels", ["torch", "onednn"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_models_match_the_reference(
    family, kernels, seed, create_lab, reference_model, record_property
):
    rng = random.Random(f"{family} lab {seed}")
    budget = rng.choice([1, None, *(int(10 ** rng.uniform(3.5, 7)) for _ in range(4))])
    lab = create_lab(memory_budget=budget, kernels=kernels)
    model = reference_model(family)
    drawn = RandomExperiment(model, f"{family} {seed}", lab.upload)

    actual = get_tables(lab.run(drawn.spec, progress=False))

    record_property("errors", assert_matches(actual, drawn.expected(actual)))


@pytest.mark.parametrize("model_type", INSPECTED_TYPES)
def test_inspected_types_match_the_reference(model_type, inspected_seed, lab, reference_model):
    drawn = RandomExperiment(
        reference_model(model_type), f"{model_type} {inspected_seed}", lab.upload
    )
    actual = get_tables(lab.run(drawn.spec, progress=False))
    assert_matches(actual, drawn.expected(actual))


@pytest.mark.real_weights
@pytest.mark.parametrize("kernels", ["torch", "onednn"])
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models_match_within_their_own_rounding(name, kernels, create_lab, record_property):
    """The yardstick is how far the model's own float32 forward pass lies from its float64 one."""
    labs = [create_lab(memory_budget=budget, kernels=kernels) for budget in (None, 20_000_000)]
    exact = PlainModel(name)
    drawn, _ = (RandomExperiment(exact, name, lab.upload, light=True) for lab in labs)
    expected = drawn.expected()
    rounded = drawn.expected(model=PlainModel(name, torch.float32))
    rounding = find_worst_errors(rounded, expected, tie=0.1)
    record_property("rounding", rounding)
    # A column of few rows can round well by luck, so each gets at least its source's allowance.
    sources = dict.fromkeys(ABSOLUTE, "logit") | dict.fromkeys(SCALED, "value")
    sources["dot"] = max(("value", "state_norm"), key=rounding.get)  # it may read another site
    limits = {
        column: max(TOLERANCE, 4 * rounding[column][0], 4 * rounding[source][0])
        for column, source in sources.items()
        if column in rounding
    }

    for lab in labs:
        actual = get_tables(lab.run(drawn.spec, progress=False))
        record_property("errors", assert_matches(actual, expected, limits))
