"""Sweeps in which each prompt has its own donor, whose states are fetched once for all cells."""

import pytest

TEXTS = (
    "the red cat ran to",
    "the blue dog ran to",
    "a cat has four legs",
    "one two red blue cat dog",
)
PROMPTS = [
    {
        "id": str(i),
        "text": text,
        "spans": {"span": {"tokens": [1 + i % 2, 3 + i % 2]}},
        "vars": {"donor": str(3 - i)},
    }
    for i, text in enumerate(TEXTS)
]
DONOR = {"kind": "activation", "prompts": [{"var": "donor"}]}
SELECTORS = (0, 2, -1, "span", [1, "last"])


def make_sweep(kind="patch", vector=DONOR, layers=(0, 2, [1, 3]), **fields):
    return {
        f"{layer} {positions} {fields}": [
            {"kind": kind, "layers": layer, "positions": positions, "vector": vector, **fields}
        ]
        for layer in layers
        for positions in SELECTORS
    }


@pytest.mark.parametrize("budget", [None, 3_000_000])
@pytest.mark.parametrize(
    "conditions",
    [
        make_sweep(),
        make_sweep("steer", strength=0.5),
        make_sweep(vector=DONOR | {"position": "last"}),
        make_sweep(vector=DONOR | {"from_layer": 1}),
        make_sweep(site="heads", heads=[1], layers=[1])
        | make_sweep(site="heads", heads=[0, 3], layers=[2]),
        make_sweep("steer", site="v", heads=[1]),
    ],
)
def test_a_patching_sweep_matches_the_reference(conditions, budget, run_and_compare, create_lab):
    lab = create_lab(memory_budget=budget)
    run_and_compare("llama", PROMPTS, [{"kind": "kl"}], conditions, lab=lab)
