"""Unembedding directions, and the model's final normalization."""

from collections.abc import Sequence

import numpy as np

from stereotax.studies.bench import Bench
from stereotax.studies.factors import FloatArray
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.experiment import Prompt
from stereotax_schemas.specs.measures import Capture, LensReadout
from stereotax_schemas.specs.vectors import TokenDirection, Values, Var


def normalize_states(states: FloatArray, model: ModelInfo) -> FloatArray:
    """Apply the final norm to `states` [..., width], without its gain, bias and ε."""
    if model.centred:
        states = states - states.mean(axis=-1, keepdims=True)
    return np.asarray(states / np.sqrt(np.mean(states**2, axis=-1, keepdims=True)))


def fetch_token_directions(
    bench: Bench, tokens: Sequence[int], lens: str = "logit", gain: bool = True
) -> FloatArray:
    """Return the directions [tokens, width] at the last layer.

    There `lens` makes a difference only if it permutes the tokens.
    """
    if not tokens:
        return np.zeros((0, bench.info.width))
    direction = TokenDirection(token=Var(var="token"), lens=lens, gain=gain)
    result = bench.run(
        prompts=[Prompt(text="The", vars={"token": token}) for token in tokens],
        measures=[Capture(layers=-1, vector=direction)],
    )
    return np.asarray(result.array(), np.float64)


def compute_logit_directions(bench: Bench, vectors: FloatArray) -> FloatArray:
    """Return W·(g ⊙ v) as [vectors, vocabulary], up to a positive factor and before any soft cap.

    `vectors` are linear combinations of normalized states. The logits of the zero vector, which are
    the norm's bias, are subtracted.
    """
    rows = [np.zeros(bench.info.width), *vectors]
    token_ids = list(range(bench.info.vocab_size))
    table = bench.run(
        prompts=[Prompt(text="The", vars={"read": f"v{index}"}) for index in range(len(rows))],
        vectors={f"v{index}": Values(values=row.tolist()) for index, row in enumerate(rows)},
        measures=[
            LensReadout(layers=0, vector=Var(var="read"), top_k=0, tokens=token_ids, soft_cap=False)
        ],
    )["lens"]
    logits = np.zeros((len(rows), len(token_ids)))
    logits[table["prompt"].astype(int), table["token_id"]] = table["logit"]
    return np.asarray(logits[1:] - logits[0])
